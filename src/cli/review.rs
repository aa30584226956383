//! Lays out what `present` says about an action, and says where the action stands and how it ended.

use super::output;
use super::table::Fields;
use crate::model::*;
use crate::present::{self, Brief, DocumentKind, Group, Item, Time, Tone};

/// A longer command is cut short where it would push the alarms off the screen.
const COMMAND_START: usize = 120;
/// How many libraries, compiled files or data files are named.
const MOST_NAMED: usize = 20;

pub fn summary(action: &Action) -> String {
    let summary = format!("{} on {} is {}", action.id, action.vm_name(), action.state);
    match &action.amended_to {
        Some(new) => format!("{summary}: it was amended, and {new} takes its place"),
        None => summary,
    }
}

/// What it waits for, and the commands that move it on.
pub fn standing(action: &Action) -> String {
    let Action { id, risk, .. } = action;
    let left = |until: Option<Timestamp>| output::or_absent(until.map(output::time_left));
    match action.state {
        ActionState::Pending => {
            let again =
                action.detail.as_ref().map(|why| format!("{id} did not run: {}\n", text::escape(why)));
            let wanted = match (action.approvals_needed, action.approvals.len()) {
                (1, _) => "approval".into(),
                (needed, given) => format!("approval {} of {needed}", given + 1),
            };
            let how = if action.connection.is_some() {
                " [--for DURATION | --always]"
            } else {
                ", which shows its evidence first"
            };
            format!(
                "{}{id} is {risk} risk: it waits for {wanted}, and expires in {}\n  \
                 torpor approve {id}{how}\n  \
                 torpor deny {id}",
                again.unwrap_or_default(),
                left(action.expires_at)
            )
        }
        ActionState::Delayed => {
            format!("{id} runs in {}\n  torpor cancel {id} stops it", left(action.runs_at))
        }
        ActionState::Running if action.valid_until.is_some() => {
            let what = match &action.connection {
                Some(asked) if action.started_at.is_some() => format!("{} is allowed for", asked.to),
                _ => "its client has gone, and passes once if it asks again within".into(),
            };
            format!("{what} {}\n  torpor cancel {id} takes that back", left(action.valid_until))
        }
        ActionState::Running => format!("{}\n  torpor cancel {id} stops it", summary(action)),
        _ if action.can_be_compensated() => format!("to undo it: torpor compensate {id}"),
        _ => summary(action),
    }
}

/// Why an action that has ended did not succeed.
pub fn failure(action: &Action) -> Error {
    let id = &action.id;
    let vm = action.vm_name();
    let by = action.decided_by.as_ref().map(|who| format!(" by {who}")).unwrap_or_default();
    let why = action.detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
    if let Some(new) = &action.amended_to {
        return Error::failed(format!("{id} was amended{by}, and {new} takes its place{why}"))
            .safe("the original command did not run, and never will")
            .hint(format!("torpor action {new} --wait"));
    }
    let what = match (action.state, action.exit_code) {
        (ActionState::Denied | ActionState::Cancelled, _) => format!("was {}{by}", action.state),
        (ActionState::Expired, _) => "expired".into(),
        (ActionState::Unknown, _) => "has an unknown outcome".into(),
        (ActionState::Failed, Some(status)) => format!("failed with status {status}"),
        (ActionState::Failed, None) => "failed".into(),
        (state, _) => format!("is {state}"),
    };
    let error = Error::failed(format!("{id} {what}{why}"));
    match &action.snapshot {
        _ if action.started_at.is_none() && action.is_at_boundary() => error.safe("nothing was sent"),
        _ if action.started_at.is_none() => error.safe("the command did not run"),
        Some(before) if action.state != ActionState::Compensated => {
            error.safe(format!("{before} holds what {vm} had before")).hint(format!("torpor action {id}"))
        }
        _ => error,
    }
}

/// What a decision turns on. It comes last before a question, so that long evidence cannot hide it.
pub fn recap(action: &Action) -> String {
    let brief = present::brief(action);
    let mut fields = Fields::default();
    // A terminal keeps the end of what was printed in view, so here the commands come first.
    add_items(&mut fields, [&brief.command]);
    add_items(&mut fields, &brief.terms);
    fields.add("risk", format!("{}: {}", action.risk, action.risk_reason));
    add_alarms_and_effects(&mut fields, &brief);
    fields.render()
}

/// Every line has a label or is indented past them, so no text from a guest can pass for a field.
pub fn details(action: &Action) -> String {
    let brief = present::brief(action);
    let mut fields = Fields::default();
    add_items(&mut fields, &present::identity(action));
    let start = text::shorten(&brief.command.text, COMMAND_START);
    fields.add(brief.command.label, &start);
    if !brief.alarms.is_empty() || !brief.effects.is_empty() {
        add_alarms_and_effects(fields.add("", ""), &brief);
    }
    fields.add("", "");
    if start != brief.command.text {
        add_items(&mut fields, [&brief.command]);
    }
    add_items(&mut fields, brief.terms.iter().chain(&brief.context));
    for section in present::history(action) {
        fields.add("", "").add(section.title, "");
        for item in &section.items {
            fields.each(&format!("  {}", item.label), item_lines(item));
        }
    }
    for group in present::documents(action) {
        fields.add("", "").each(group.title, group_lines(&action.id, &group));
    }
    Vec::from_iter(fields.render().lines().map(str::trim_end)).join("\n")
}

fn add_alarms_and_effects(fields: &mut Fields, brief: &Brief) {
    for alarm in &brief.alarms {
        fields.each(&format!("! {}", alarm.label), [worded(alarm)]);
    }
    for effect in &brief.effects {
        fields.add(effect.label, worded(effect));
    }
}

fn add_items<'a>(fields: &mut Fields, items: impl IntoIterator<Item = &'a Item>) {
    for item in items {
        fields.each(item.label, item_lines(item));
    }
}

fn worded(item: &Item) -> String {
    item.text_with_time(|time| match time {
        Time::Age(at) => format!("{} ago", output::age(at)),
        Time::Date(at) => output::moment(at),
    })
}

/// A command stays on one line, where its line ends and tabs are spelt out.
fn item_lines(item: &Item) -> Vec<String> {
    if item.tone == Tone::Command { vec![worded(item)] } else { lines(&worded(item)).collect() }
}

fn group_lines(id: &ActionId, group: &Group) -> Vec<String> {
    let most = if group.is_background { MOST_NAMED } else { usize::MAX };
    let mut shown = Vec::new();
    for document in group.documents.iter().take(most) {
        shown.push(document.heading());
        shown.extend(document.warnings.iter().map(|warning| format!("! {warning}")));
        shown.extend(lines(document.text).map(|line| format!("  {line}")));
    }
    if let more @ 1.. = group.documents.len().saturating_sub(most) {
        shown.push(format!("and {more} more, which --json lists"));
    }
    shown.extend(group.missing.iter().map(|missing| format!("! {missing}")));
    if group.documents.iter().any(|document| document.kind == DocumentKind::Library) {
        shown.push(format!("to read one: torpor action {id} --script PATH"));
    }
    shown
}

fn lines(text: &str) -> impl Iterator<Item = String> {
    text.lines().map(|line| line.replace('\t', "    "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::present::fixtures::{alarming, evidence_of, script, surprising, tidy};

    #[test]
    fn the_details_open_with_the_alarms_and_then_the_summary() {
        let details = details(&alarming());
        let opening = Vec::from_iter(details.lines().take(20)).join("\n");
        let places =
            ["! ran before", "! warning", "data/customers.db", "40 modified"].map(|text| opening.find(text));
        assert!(places[0].is_some() && places.is_sorted(), "{opening}");
    }

    #[test]
    fn the_details_hold_the_whole_command_the_scripts_and_the_diffs() {
        let action = alarming();
        let details = details(&action);
        for text in [
            &action.command,
            "rm -f data/*.db",
            "modified /workspace/app.db",
            "+LIMIT = 39",
            "act-000000000007",
        ] {
            assert!(details.contains(text), "{text} is not in\n{details}");
        }
    }

    #[test]
    fn the_recap_ends_with_the_alarms_and_the_summary() {
        let recap = recap(&alarming());
        let ending = Vec::from_iter(recap.lines().rev().take(13)).join("\n");
        assert!(ending.contains("! asked again") && ending.contains("all of vault/"), "{recap}");
    }

    #[test]
    fn only_a_few_libraries_are_named_with_the_way_to_read_one() {
        let mut action = tidy();
        let library = |number| script(&format!("/usr/lib/m{number}.py"), ScriptKind::Library, None);
        evidence_of(&mut action).scripts = (0..500).map(library).collect();
        let details = details(&action);
        assert_eq!(details.matches("/usr/lib/m").count(), MOST_NAMED);
        assert!(details.contains("torpor action act-000000000001 --script PATH"), "{details}");
    }

    #[test]
    fn stored_output_says_that_it_is_redacted() {
        assert!(details(&surprising()).contains("stdout (stored form, redacted)"));
    }

    #[test]
    fn the_requester_of_an_amended_action_is_told_the_new_id() {
        let amended_to = Some(ActionId::parse("act-000000000002").unwrap());
        let action = Action { state: ActionState::Cancelled, amended_to, ..tidy() };
        for told in [failure(&action).message, summary(&action), details(&action)] {
            assert!(told.contains("act-000000000002 takes its place"), "{told}");
        }
    }
}
