//! What webhook receivers are told of an action's step.

use serde_json::json;

use super::record::{Audience, Record};
use crate::fleet::Message;
use crate::gate::subject::Work;
use crate::model::ActionState::*;
use crate::model::{Depth, Topic, text};
use crate::present::{self, Item};

/// A pager shows no more, and `review` leads to the rest.
const LONGEST_TEXT: usize = 1000;

pub fn message_for(before: &Record, after: &Record) -> Option<Message> {
    let restored = before.job.as_ref().and_then(|job| match &job.subject.work {
        Work::RestoreWorkspace(snapshot) => Some(snapshot),
        _ => None,
    });
    let (topic, decision) = match (before.action.state, after.action.state) {
        (Preparing | Running, Pending) => (Topic::ApprovalNeeded, None),
        (Pending, Delayed | Running) => (Topic::ApprovalDecided, Some("approved")),
        // Whoever was called for it, or told that it would run, hears that it will not.
        (Preparing | Pending | Delayed | Running, state @ (Denied | Cancelled | Expired))
            if after.action.revision > 0 =>
        {
            (Topic::ApprovalDecided, Some(state.as_str()))
        }
        (Running, Succeeded) if restored.is_some() => (Topic::SnapshotRestored, None),
        _ => return None,
    };
    let action = after.view(Audience::Anyone);
    let evidence = action.evidence.as_ref();
    let mut data = match topic {
        Topic::SnapshotRestored => json!({ "snapshot": restored, "depth": Depth::Workspace }),
        _ => json!({
            "risk": action.risk,
            "state": action.state,
            "revision": action.revision,
            "command": shown(&action.command),
            "command_cut_characters": action.command.chars().count().saturating_sub(LONGEST_TEXT),
            "cwd": action.cwd.as_deref().map(shown),
            "reason": action.reason.as_deref().map(shown),
            "requested_by": action.requested_by,
            "alarms": lines(present::alarms(&action)),
            "summary": lines(evidence.map(|evidence| present::summary(&evidence.dry_run.changes)).unwrap_or_default()),
            "body": action.request.as_ref().map(|request| shown(&request.body)),
            "dry_run": evidence.map(|evidence| shown(&evidence.dry_run.summary)),
            "detail": action.detail.as_deref().map(shown),
            "deadline": action.expires_at,
            "review": format!("torpor action {}", action.id),
            "decision": decision,
            "decided_by": action.decided_by,
            "amended_to": action.amended_to,
            "runs_at": action.runs_at,
        }),
    };
    data["action"] = json!(action.id);
    data["namespace"] = json!(action.namespace);
    data["vm"] = json!(action.vm);
    data["vm_id"] = json!(action.vm_id);
    let occasion = format!("{} {} {}", action.id, action.revision, action.state);
    Some(Message { topic, namespace: action.namespace, occasion, data })
}

fn shown(raw: &str) -> String {
    text::escape(&text::shorten(raw, LONGEST_TEXT)).into_owned()
}

fn lines(items: Vec<Item>) -> Vec<String> {
    items.iter().map(|item| shown(&format!("{}: {}", item.label, item.text))).collect()
}
