//! What a person is told of the terms on which a runner has a VM.

use crate::model::{OnTimeout, RunnerTerms, Timestamp};

/// `when` words a time as its layout does.
pub fn runner_terms(terms: &RunnerTerms, when: impl FnOnce(Timestamp) -> String) -> Vec<String> {
    let then = if terms.on_timeout == OnTimeout::Kill { "removed" } else { "paused" };
    let state = match (&terms.snapshot, terms.ends_at) {
        (Some(snapshot), _) => format!("a snapshot of {}, to make sandboxes from", snapshot.of),
        (None, _) if terms.is_paused => "paused for its client".into(),
        (None, Some(at)) => format!("{then} at its time-out, {}", when(at)),
        (None, None) => "it has no time-out".into(),
    };
    let mut lines = vec![state];
    lines.extend(
        terms.snapshot.iter().flat_map(|snapshot| &snapshot.name).map(|name| format!("named {name}")),
    );
    if terms.egress.denies_all || !terms.egress.deny.is_empty() {
        lines.push("its client has narrowed its egress".into());
    }
    lines.extend(terms.metadata.iter().map(|(key, value)| format!("{key}={value}")));
    lines
}
