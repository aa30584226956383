//! From a request to a recorded action: limits, rating, repeated keys and merging.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use crate::gate::Gate;
use crate::gate::policy::classify::Verdict;
use crate::gate::policy::file::InForce;
use crate::gate::records::ledger::Ledger;
use crate::gate::records::machine::{Input, Now, note};
use crate::gate::records::record::{Job, Record, Terms, Work};
use crate::gate::secrets::patterns::Redactor;
use crate::guest::Find;
use crate::host;
use crate::host::digest::Digest;
use crate::model::config::Config;
use crate::model::retention::Moment;
use crate::model::units::Size;
use crate::model::*;

const LONGEST_REASON: usize = 4 << 10;
const LONGEST_PROMPT: usize = 64 << 10;
const LONGEST_KEY: usize = 256;
const LONGEST_PATH: usize = 4 << 10;
const MOST_SOURCES: usize = 64;
const MOST_SCRIPTS: usize = 64;
const POLICY_REFUSED: &str =
    "the policy file is refused, so the policy before it rated this; torpor classify names the line";
const MINUTE: Duration = Duration::from_secs(60);

/// For each VM that asked lately: when its allowance for the minute will be whole again.
#[derive(Default)]
pub struct Rates(HashMap<VmId, Moment>);

impl Rates {
    fn admit(&mut self, vm: &VmId, per_minute: u32, now: Moment) -> bool {
        self.0.retain(|_, whole_at| *whole_at > now);
        let whole_at = self.0.get(vm).copied().unwrap_or(now) + MINUTE / per_minute.max(1);
        let is_admitted = whole_at.since(now) <= MINUTE;
        if is_admitted {
            self.0.insert(vm.clone(), whole_at);
        }
        is_admitted
    }
}

fn check_length(what: &str, text: Option<&String>, limit: usize) -> Result<()> {
    match text.map(String::len).filter(|length| *length > limit) {
        Some(length) => {
            Err(Error::invalid(format!("{what} has {length} bytes, and the limit is {}", Size(limit as u64))))
        }
        None => Ok(()),
    }
}

/// Why a person decided as they did, fit to be stored.
pub fn checked_reason(reason: Option<String>) -> Result<Option<String>> {
    check_length("the reason", reason.as_ref(), LONGEST_REASON)?;
    Ok(reason.map(|reason| Redactor::default().hide(&reason)))
}

fn check(request: &ActRequest) -> Result<()> {
    check_length("the reason", request.reason.as_ref(), LONGEST_REASON)?;
    check_length("the prompt", request.prompt.as_ref(), LONGEST_PROMPT)?;
    check_length("the key", request.key.as_ref(), LONGEST_KEY)?;
    check_length("the directory", request.cwd.as_ref(), LONGEST_PATH)?;
    request.sources.iter().try_for_each(|source| check_length("a source", Some(source), LONGEST_PATH))?;
    let is_blank = |text: &Option<String>| text.as_ref().is_some_and(|it| it.trim().is_empty());
    Err(Error::invalid(match request {
        ActRequest { sources, .. } if sources.len() > MOST_SOURCES => {
            format!("it names {} sources, and the limit is {MOST_SOURCES}", sources.len())
        }
        ActRequest { restore_workspace: Some(_), command, .. } if !command.is_empty() => {
            "it asks for both a command and a workspace restore".into()
        }
        ActRequest { key, .. } if is_blank(key) => "the key is empty".into(),
        ActRequest { compensate, .. } if is_blank(compensate) => "the compensating command is empty".into(),
        ActRequest { cwd: Some(cwd), .. } if cwd.is_empty() || cwd.contains('\0') => {
            "the directory is empty or holds a NUL character".into()
        }
        ActRequest { timeout: Some(span), .. } if span.0.is_zero() => "the timeout is zero".into(),
        _ => return Ok(()),
    }))
}

fn work_of(request: &ActRequest) -> Work {
    request
        .restore_workspace
        .clone()
        .map_or_else(|| Work::Command(request.command.clone()), Work::RestoreWorkspace)
}

fn job(work: Work, verdict: &Verdict, request: &ActRequest, is_approved: bool) -> Result<Job> {
    if is_approved && verdict.scripts.len() > MOST_SCRIPTS {
        let count = verdict.scripts.len();
        return Err(Error::invalid(format!("it names {count} scripts, and the limit is {MOST_SCRIPTS}")));
    }
    let mut scripts = Vec::from_iter(verdict.scripts.iter().map(|path| (path.clone(), Find::Followed)));
    // A program that is found on the PATH may be a script too.
    if let Work::Command(words) = &work
        && let Some(program) = words.first().and_then(|it| it.split_whitespace().next())
        && program.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+".contains(c))
    {
        scripts.push((program.into(), Find::Program));
    }
    let allowance = Allowance { egress: verdict.egress.clone(), credentials: verdict.credentials.clone() };
    Ok(Job {
        work,
        cwd: request.cwd.clone(),
        timeout: request.timeout.map(|span| span.0),
        preview: verdict.preview.clone(),
        scripts,
        allowance: if is_approved { allowance } else { Allowance::default() },
        bindings: Vec::new(),
    })
}

/// Who asks for what, and where.
pub struct Asked {
    pub request: ActRequest,
    pub by: String,
    pub vm_id: VmId,
    pub name: FullName,
    pub lineage: Vec<VmId>,
}

/// Rates a request and makes its record. It blocks.
pub fn draft(asked: Asked, rules: &InForce, config: &Config, now: Now) -> Result<Record> {
    let Asked { request, by, vm_id, name: FullName { namespace, name }, lineage } = asked;
    let work = work_of(&request);
    let verdict = rules.verdict(&namespace, &work.words())?;
    let undo = request.compensate.clone().map(|line| -> Result<(Work, Verdict)> {
        let command = vec![line];
        let verdict = rules.verdict(&namespace, &command).context("the compensating command is refused")?;
        Ok((Work::Command(command), verdict))
    });
    let undo = undo.transpose()?;

    let (mut risk, mut risk_reason) = (verdict.risk, verdict.reason.clone());
    if request.restore_workspace.is_some() && risk < Risk::Medium {
        (risk, risk_reason) = (Risk::Medium, "a workspace restore changes files".into());
    }
    // Or a harmless command would carry any other past the gate, as its compensation.
    if let Some((_, undo)) = undo.as_ref().filter(|(_, undo)| undo.risk.min(Risk::High) > risk) {
        (risk, risk_reason) = (undo.risk.min(Risk::High), format!("in its compensation, {}", undo.reason));
    }
    if let Some(raised) = request.risk.filter(|raised| *raised > risk) {
        (risk, risk_reason) = (raised, format!("its caller raised it from {risk}: {risk_reason}"));
    }
    if risk == Risk::Critical && undo.is_none() {
        let why = format!("it is critical, and so needs a compensating command: {risk_reason}");
        return Err(Error::conflict(why).hint("--compensate CMD, with the command that undoes it"));
    }
    let terms = rules.policy.terms(&namespace, risk);
    let approvals_needed =
        terms.approvers.max(verdict.approvers).max(undo.as_ref().map_or(0, |it| it.1.approvers));
    let job = job(work, &verdict, &request, approvals_needed > 0)?;
    let undo =
        undo.map(|(work, verdict)| self::job(work, &verdict, &request, approvals_needed > 0)).transpose()?;

    let redactor = Redactor::knowing(std::iter::once(&job).chain(&undo).map(|it| it.work.line()));
    let hide = |text: &Option<String>| text.as_ref().map(|text| redactor.hide(text));
    let action = Action {
        id: ActionId::from_random(host::random()),
        vm: name,
        vm_id,
        namespace,
        risk,
        risk_reason: redactor.hide(&risk_reason),
        state: ActionState::Preparing,
        command: job.work.line(),
        cwd: request.cwd.clone(),
        hidden_bytes: 0,
        user: None,
        input_bytes: None,
        amends: None,
        amended_to: None,
        output_redacted: true,
        output_hidden_bytes: 0,
        exit_code: None,
        reason: hide(&request.reason),
        prompt: hide(&request.prompt),
        sources: request.sources.iter().map(|source| redactor.hide(source)).collect(),
        key: hide(&request.key),
        requested_by: by,
        also_requested_by: Vec::new(),
        created_at: now.date,
        expires_at: None,
        revision: 0,
        approvals_needed,
        approvals: Vec::new(),
        decided_by: None,
        delay_seconds: terms.delay.as_secs(),
        runs_at: None,
        started_at: None,
        ended_at: None,
        detail: None,
        snapshot: None,
        evidence: None,
        earlier: Vec::new(),
        allowance: job.allowance.clone(),
        compensation: undo.as_ref().map(compensation),
        stdout: String::new(),
        stderr: String::new(),
        dropped_bytes: 0,
        changes: None,
        evidence_kept_until: None,
        kept_until: None,
        // The fault itself quotes the file, which is not for every namespace to read.
        warnings: Vec::from_iter(rules.fault.is_some().then(|| POLICY_REFUSED.into())),
    };
    let (maximum, gate) = (config.retention.maximum.0, &config.gate);
    let (keep_evidence, keep_record) = match risk {
        Risk::Low | Risk::Medium => (gate.journal.0, gate.journal.0),
        Risk::High => (maximum, maximum),
        Risk::Critical => (maximum, gate.critical_records.0.max(maximum.saturating_mul(2))),
    };
    let (self_approval, delay, approval_timeout) = (terms.self_approval, terms.delay, terms.approval_timeout);
    Ok(Record {
        action,
        likeness: job.work.likeness(),
        job: Some(job),
        undo,
        terms: Terms { self_approval, delay, approval_timeout, keep_evidence, keep_record },
        deadline: Some(now.moment + approval_timeout),
        forget_at: None,
        launch: None,
        launches: 0,
        snapshots: Vec::new(),
        key: request.key.map(|key| Digest::of(key.as_bytes())),
        lineage,
    })
}

fn compensation(undo: &Job) -> Compensation {
    Compensation {
        command: undo.work.line(),
        state: UndoState::Ready,
        allowance: undo.allowance.clone(),
        requested_by: None,
        exit_code: None,
        ended_at: None,
        detail: None,
        stdout: String::new(),
        stderr: String::new(),
    }
}

impl Record {
    /// Two keys are the caller's word that it means two actions.
    fn can_absorb(&self, new: &Self) -> bool {
        let gist = |job: &Option<Job>| job.as_ref().map(|it| (it.work.clone(), it.cwd.clone(), it.timeout));
        let terms = |it: &Action| (it.vm_id.clone(), it.risk, it.approvals_needed);
        new.action.approvals_needed > 0
            && self.action.is_waiting()
            && terms(&self.action) == terms(&new.action)
            && (self.key.is_none() || new.key.is_none())
            && (gist(&self.job), gist(&self.undo)) == (gist(&new.job), gist(&new.undo))
    }
}

impl Gate {
    /// Records an action and returns at once. The action goes on by itself.
    pub async fn submit(self: &Arc<Self>, vm: &VmRef, request: ActRequest, by: String) -> Result<Action> {
        let vm = self.fleet.vm(vm)?;
        let submitted = self.try_submit(&vm, request, by).await;
        submitted.map_err(|error| {
            error.context(format!("cannot act on {}", vm.full_name())).safe("nothing was run")
        })
    }

    async fn try_submit(self: &Arc<Self>, vm: &Vm, request: ActRequest, by: String) -> Result<Action> {
        check(&request)?;
        self.check_rate(vm)?;
        let key = request.key.as_ref().map(|it| Digest::of(it.as_bytes()));
        if let Some(first) = self.first_with_key(&vm.id, key, || work_of(&request).likeness())? {
            return Ok(first);
        }
        self.fleet.check_can_act(&vm.id)?;
        if let Some(id) = &request.restore_workspace {
            self.fleet.check_workspace(&vm.id, id)?;
        }
        let (gate, lineage) = (self.clone(), self.fleet.lineage(&vm.id));
        let asked = Asked { request, by, vm_id: vm.id.clone(), name: vm.full_name(), lineage };
        // On one blocking task, which ends even if the caller goes away.
        host::blocking(move || {
            let record = draft(asked, &gate.rules(), &gate.fleet.settings().config, gate.now())?;
            gate.admit(&mut gate.ledger.lock(), record)
        })
        .await
    }

    fn admit(self: &Arc<Self>, ledger: &mut Ledger, record: Record) -> Result<Action> {
        let action = &record.action;
        if let Some(first) = self.first_with_key(&action.vm_id, record.key, || record.likeness)? {
            return Ok(first);
        }
        if let Some(id) =
            ledger.open.values().find(|it| it.can_absorb(&record)).map(|it| it.action.id.clone())
        {
            let merge =
                Input::Merge { by: action.requested_by.clone(), key: record.key.zip(action.key.clone()) };
            return Ok(self.apply_in(ledger, &id, merge)?.action);
        }
        // Counted apart, so that a queue of approvals does not keep an agent from reading.
        let is_alike = |it: &&Record| {
            it.action.vm_id == action.vm_id
                && (it.action.approvals_needed > 0) == (action.approvals_needed > 0)
        };
        let limit = self.fleet.settings().config.gate.open_actions;
        if ledger.open.values().filter(is_alike).count() >= limit {
            return Err(Error::exhausted(format!("it has {limit} open actions, which is the limit"))
                .hint("torpor actions, and answer or cancel some; or a higher gate.open_actions"));
        }
        let requested = note(AuditEvent::Requested, Some(action.requested_by.clone()), action.reason.clone());
        self.commit(ledger, &record, requested, None)?;
        self.publish(action);
        tokio::spawn(self.clone().drive(action.id.clone()));
        Ok(record.action)
    }

    fn first_with_key(
        &self,
        vm: &VmId,
        key: Option<Digest>,
        likeness: impl Fn() -> Digest,
    ) -> Result<Option<Action>> {
        let Some(key) = key else { return Ok(None) };
        let Some(mut first) = self.fleet.store.catalog.action_with_key::<Record>(vm, key)? else {
            return Ok(None);
        };
        if first.likeness != likeness() {
            let warning = format!(
                "the key belongs to {}, which has another command; this one is not run",
                first.action.id
            );
            first.action.warnings.push(warning);
        }
        Ok(Some(first.action))
    }

    pub(in crate::gate) fn check_rate(&self, vm: &Vm) -> Result<()> {
        let limit = self.fleet.settings().config.gate.requests_per_minute;
        match self.rates.lock().admit(&vm.id, limit, self.fleet.moment()) {
            true => Ok(()),
            false => Err(Error::exhausted(format!("it is past its limit of {limit} requests a minute"))
                .hint("the same again later, or a higher gate.requests_per_minute")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vm_gets_its_minutes_worth_at_once_and_then_its_rate_and_spends_nobody_elses() {
        let (mut rates, start) = (Rates::default(), Moment::default());
        let [busy, quiet] = [1, 2].map(|byte| VmId::from_random([byte; 8]));
        let mut admitted = |vm, seconds| {
            (0..100).filter(|_| rates.admit(vm, 30, start + Duration::from_secs(seconds))).count()
        };
        assert_eq!(
            [admitted(&busy, 0), admitted(&quiet, 0), admitted(&busy, 10), admitted(&busy, 999)],
            [30, 30, 5, 30]
        );
    }
}
