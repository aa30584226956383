//! The tools that ask the gate. Clients time out, so none waits for a person, or for long.

use std::time::Duration;

use rmcp::model::CallToolResult;
use schemars::JsonSchema;
use serde::Deserialize;

use super::tools::Extent;
use super::{Call, Effect, Session, digest};
use crate::model::units::Span;
use crate::model::*;

const USUAL_WAIT: u64 = 20;
/// Many clients give up after a minute.
const LONGEST_WAIT: u64 = 50;
/// Installing a package changes more paths than a model has use for.
const MOST_CHANGES_NAMED: usize = 200;
const OF_ACTION: &[&str] = &[
    "id",
    "vm",
    "state",
    "risk",
    "risk_reason",
    "exit_code",
    "stdout",
    "stderr",
    "detail",
    "snapshot",
    "expires_at",
    "runs_at",
    "decided_by",
    "warnings",
    "amended_to",
];

impl Session {
    pub(super) async fn act(
        &self,
        vm: &str,
        request: &ActRequest,
        wait: Option<u64>,
    ) -> Result<CallToolResult> {
        let action = self.client.act_until(&self.vm(vm)?, request, Until::Recorded).await?;
        if action.approvals_needed > 0 {
            return outcome(&action);
        }
        outcome(&self.follow(&action.id, Until::Settled, wait.unwrap_or(USUAL_WAIT)).await?)
    }

    async fn follow(&self, id: &ActionId, until: Until, seconds: u64) -> Result<Action> {
        let wait = Duration::from_secs(seconds.min(LONGEST_WAIT));
        match tokio::time::timeout(wait, self.client.action_until(id, until)).await {
            Ok(action) => action,
            Err(_) => self.client.action(id).await,
        }
    }
}

fn describe(action: &Action) -> Result<serde_json::Value> {
    let mut described = digest(action, OF_ACTION)?;
    if let Some(changes) = &action.changes {
        let files = changes.files.iter().map(|file| format!("{} {}", file.change, file.path));
        let sums = changes
            .directories
            .iter()
            .map(|sum| format!("{} {} paths under {}", sum.change, sum.count, sum.path));
        let mut changed: Vec<String> = sums.chain(files).collect();
        if changed.len() > MOST_CHANGES_NAMED {
            let more = changed.split_off(MOST_CHANGES_NAMED).len();
            changed.push(format!("and {more} more"));
        }
        described["changed_files"] = changed.into();
    }
    if action.output_redacted && action.output_hidden_bytes > 0 {
        described["output_redacted"] = true.into();
    }
    let notes: Vec<&str> = action.approvals.iter().filter_map(|approval| approval.note.as_deref()).collect();
    if !notes.is_empty() {
        described["approval_notes"] = notes.into();
    }
    if let Some(new) = &action.amended_to {
        described["next"] =
            format!("A person has edited it, and it will never run. Follow {new} with action_status.").into();
    }
    if action.amends.is_some() {
        described["command"] = action.command.clone().into();
    }
    if action.dropped_bytes > 0 {
        described["dropped_bytes"] = action.dropped_bytes.into();
    }
    if let Some(evidence) = &action.evidence {
        described["dry_run"] = evidence.dry_run.summary.clone().into();
    }
    if !action.state.has_ended() {
        let standing = match action.state {
            ActionState::Preparing | ActionState::Pending if action.approvals_needed > 0 => {
                format!(
                    "It has not run. A person must approve it, after reading `torpor action {}`.",
                    action.id
                )
            }
            _ => "It has not ended.".into(),
        };
        described["next"] = format!("{standing} Follow it with action_status; do not send it again.").into();
    }
    Ok(described)
}

fn outcome(action: &Action) -> Result<CallToolResult> {
    let has_failed = action.state.has_ended() && action.state != ActionState::Succeeded;
    describe(action).map(if has_failed {
        CallToolResult::structured_error
    } else {
        CallToolResult::structured
    })
}

fn action_id(id: &str) -> Result<ActionId> {
    ActionId::parse(id).ok_or_else(|| Error::not_found(format!("there is no action {}", text::quote(id))))
}

/// Run a shell line in a VM, through the risk gate. One that reads or changes local files runs at once. A riskier
/// one returns its id at once and waits for a person. A line runs in bash if the image has it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Run {
    /// NAME, NAMESPACE/NAME or an id.
    vm: String,
    command: String,
    /// Usually /workspace by default.
    cwd: Option<String>,
    /// Text for the command to read.
    stdin: Option<String>,
    /// Why you want it. An approver reads this.
    reason: Option<String>,
    /// What you were asked to do, for the record.
    prompt: Option<String>,
    /// What you read that led to this, for the record.
    #[serde(default)]
    sources: Vec<String>,
    /// A shell line that undoes it. One that deletes records or infrastructure, moves money or sends messages needs this.
    compensate: Option<String>,
    /// Raises its tier. Nothing lowers it.
    risk: Option<Risk>,
    /// Makes a retry safe: a repeated key returns the first action.
    key: Option<String>,
    /// Kill it after this long.
    timeout: Option<Span>,
    /// How long to wait for its end before returning its id: 20 by default, and 50 at most.
    wait_seconds: Option<u64>,
}

impl Call for Run {
    const NAME: &str = "run";
    const EFFECT: Effect = Effect::Changes;

    async fn call(self, session: Session) -> Result<CallToolResult> {
        let Self {
            vm,
            command,
            cwd,
            stdin,
            reason,
            prompt,
            sources,
            compensate,
            risk,
            key,
            timeout,
            wait_seconds,
        } = self;
        let request = ActRequest {
            command: vec![command],
            cwd,
            stdin: stdin.map(|text| Content::of(text.as_bytes())).transpose()?,
            reason,
            prompt,
            sources,
            compensate,
            risk,
            key,
            timeout,
            ..ActRequest::default()
        };
        session.act(&vm, &request, wait_seconds).await
    }
}

/// Put /workspace back exactly as a snapshot has it, leaving processes alone. What it overwrites is saved first, in
/// the snapshot that the result names.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RestoreSnapshot {
    /// NAME, NAMESPACE/NAME or an id.
    vm: String,
    /// By default the last one that create_snapshot took at this depth.
    snapshot: Option<SnapshotId>,
    /// By default workspace. Only an operator may restore a full snapshot, which rolls back memory and the whole disk.
    #[serde(default)]
    depth: Extent,
    /// Why you want it.
    reason: Option<String>,
}

impl Call for RestoreSnapshot {
    const NAME: &str = "restore_snapshot";
    const EFFECT: Effect = Effect::Changes;

    async fn call(self, session: Session) -> Result<CallToolResult> {
        let vm = session.vm(&self.vm)?;
        let depth = if self.depth == Extent::Full { Depth::Full } else { Depth::Workspace };
        let snapshot = match self.snapshot {
            Some(id) => id,
            None => {
                let snapshots = session.client.snapshots(Some(&vm)).await?;
                let last =
                    snapshots.into_iter().rfind(|taken| taken.depth == depth && taken.cause == Cause::Manual);
                let none = || {
                    Error::not_found(format!("no {depth} snapshot of {vm} was taken")).hint("list_snapshots")
                };
                last.ok_or_else(none)?.id
            }
        };
        if depth == Depth::Full {
            let restore = session.client.restore(&vm, &RestoreRequest { snapshot: Some(snapshot) }).await?;
            return digest(&restore, &["name", "latency_ms", "checks"]).map(CallToolResult::structured);
        }
        let request =
            ActRequest { restore_workspace: Some(snapshot), reason: self.reason, ..ActRequest::default() };
        session.act(&self.vm, &request, None).await
    }
}

/// Tell how an action stands, with the end of what it has printed so far.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ActionStatus {
    /// The action's id.
    id: String,
    /// How long to wait for its end: 0 by default, and 50 at most.
    #[serde(default)]
    wait_seconds: u64,
}

impl Call for ActionStatus {
    const NAME: &str = "action_status";
    const EFFECT: Effect = Effect::Reads;

    async fn call(self, session: Session) -> Result<CallToolResult> {
        let action = session.follow(&action_id(&self.id)?, Until::Ended, self.wait_seconds).await?;
        describe(&action).map(CallToolResult::structured)
    }
}

/// Withdraw an action, or stop it if it runs.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CancelAction {
    /// The action's id.
    id: String,
    reason: Option<String>,
}

impl Call for CancelAction {
    const NAME: &str = "cancel_action";
    const EFFECT: Effect = Effect::Changes;

    async fn call(self, session: Session) -> Result<CallToolResult> {
        let action =
            session.client.cancel(&action_id(&self.id)?, &DenyRequest { reason: self.reason }).await?;
        describe(&action).map(CallToolResult::structured)
    }
}
