//! A rollback undoes only what is inside a VM. This says which actions it may leave standing.

use crate::model::{Action, Risk, Timestamp, text};

const NAMED: usize = 10;
const COMMAND_SHOWN: usize = 80;

/// A line for each of these actions that ran at or after `since`, the riskiest first. Commands are quoted
/// as they are given, so pass redacted actions if the lines will be stored or sent.
pub fn not_undone<'a>(actions: impl IntoIterator<Item = &'a Action>, since: Timestamp) -> Vec<String> {
    let ran_since =
        |action: &&Action| action.started_at.is_some() && action.ended_at.is_none_or(|at| at >= since);
    let mut actions =
        Vec::from_iter(actions.into_iter().filter(ran_since).filter(|action| action.risk > Risk::Low));
    actions.sort_by_key(|action| std::cmp::Reverse(action.risk));
    let mut lines = Vec::from_iter(actions.iter().take(NAMED).map(|action| describe(action)));
    if let more @ 1.. = actions.len().saturating_sub(NAMED) {
        lines.push(format!("{more} more ran: torpor actions"));
    }
    lines
}

fn describe(action: &Action) -> String {
    let Action { id, risk, state, command, .. } = action;
    let undo = if action.can_be_compensated() {
        format!(" (to undo it: torpor compensate {id})")
    } else {
        String::new()
    };
    let command = text::shorten(command, COMMAND_SHOWN);
    format!("{id} ({risk}, {state}) ran since then, and is not run again: {}{undo}", text::escape(&command))
}
