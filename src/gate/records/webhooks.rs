//! What webhook receivers are told of an action's step.

use serde_json::json;

use crate::fleet::Message;
use crate::gate::records::record::{Record, Work, redacted};
use crate::model::ActionState::*;
use crate::model::{Depth, Topic, text};

/// A pager shows no more, and `review` leads to the rest.
const LONGEST_TEXT: usize = 1000;

pub fn news(before: &Record, after: &Record) -> Option<Message> {
    let restored = before.job.as_ref().and_then(|job| match &job.work {
        Work::RestoreWorkspace(snapshot) => Some(snapshot),
        Work::Command(_) => None,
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
    let action = redacted(&after.action);
    let shown = |text: &String| text::escape(&text::shorten(text, LONGEST_TEXT)).into_owned();
    let mut data = match topic {
        Topic::SnapshotRestored => json!({ "snapshot": restored, "depth": Depth::Workspace }),
        _ => json!({
            "risk": action.risk,
            "state": action.state,
            "revision": action.revision,
            "command": shown(&action.command),
            "reason": action.reason.as_ref().map(shown),
            "requested_by": action.requested_by,
            "dry_run": action.evidence.as_ref().map(|it| shown(&it.dry_run.summary)),
            "detail": action.detail.as_ref().map(shown),
            "deadline": action.expires_at,
            "review": format!("torpor action {}", action.id),
            "decision": decision,
            "decided_by": action.decided_by,
            "runs_at": action.runs_at,
        }),
    };
    (data["action"], data["namespace"]) = (json!(action.id), json!(action.namespace));
    (data["vm"], data["vm_id"]) = (json!(action.vm), json!(action.vm_id));
    let occasion = format!("{} {} {}", action.id, action.revision, action.state);
    Some(Message { topic, namespace: action.namespace, occasion, data })
}
