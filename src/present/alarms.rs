//! What should make an approver stop and look. Each kind of alarm takes one line, however many there are.

use super::documents::{missing_from, scripts_of};
use super::paths::{self, Entry};
use super::{Item, Time, Tone, boundary, count, first_few, summary, total};
use crate::model::units::Size;
use crate::model::{Action, ActionState, FileChanges, FullName, Script, ScriptKind, text};

const LONGEST_SENTENCE: usize = 300;
const MOST_NAMED: usize = 3;
/// Where an image's packages put compiled code.
const SYSTEM_DIRECTORIES: &[&str] = &["/bin/", "/sbin/", "/usr/", "/lib/", "/lib32/", "/lib64/"];

/// The worst first.
pub fn alarms(action: &Action) -> Vec<Item> {
    let alarms = [
        unpredicted(action),
        drift(action),
        ran_before(action),
        hidden(action),
        not_shown(action),
        compiled(action),
        sentences("unobserved", unobserved(action)),
        sentences("warning", &action.warnings),
        only_predicted(action),
    ];
    alarms.into_iter().flatten().collect()
}

/// The sentences for which the alarms had no room, each in full.
pub fn remainder(action: &Action) -> Vec<Item> {
    let mut items = Vec::new();
    for (label, all) in [("unobserved", unobserved(action)), ("warning", &action.warnings[..])] {
        let first_is_whole = all.first().is_some_and(|first| first.chars().count() <= LONGEST_SENTENCE);
        let rest = all.iter().skip(usize::from(first_is_whole));
        items.extend(rest.map(|sentence| Item::new(label, sentence, Tone::Warning)));
    }
    items
}

/// Why an action that has been pending before waits again.
pub fn why_again(action: &Action) -> Option<&str> {
    let waits_for_approval = matches!(action.state, ActionState::Preparing | ActionState::Pending);
    if waits_for_approval { action.detail.as_deref() } else { None }
}

fn unobserved(action: &Action) -> &[String] {
    action.evidence.as_ref().map_or(&[], |evidence| &evidence.unobserved)
}

/// The changes of the real run, of the dry run, and of the VM since the evidence before.
fn all_changes(action: &Action) -> impl Iterator<Item = &FileChanges> {
    let evidence = action.evidence.iter();
    action
        .changes
        .iter()
        .chain(evidence.flat_map(|evidence| [&evidence.dry_run.changes].into_iter().chain(&evidence.drift)))
}

fn sentences(label: &'static str, all: &[String]) -> Option<Item> {
    let first = text::shorten(all.first()?, LONGEST_SENTENCE);
    let text = if all.len() == 1 { first.into_owned() } else { format!("1 of {}: {first}", all.len()) };
    Some(Item::new(label, text, Tone::Warning))
}

fn unpredicted(action: &Action) -> Option<Item> {
    let changes = action.changes.as_ref()?;
    let files = changes.files.iter().filter(|file| file.unpredicted).map(Entry::of_file);
    let sums = changes.directories.iter().filter(|directory| directory.unpredicted).map(Entry::of_directory);
    let entries = Vec::from_iter(files.chain(sums).map(Entry::with_change));
    (!entries.is_empty()).then(|| Item::new("unpredicted", paths::describe(&entries), Tone::Danger))
}

fn only_predicted(action: &Action) -> Option<Item> {
    let paths = &action.changes.as_ref()?.only_predicted;
    if paths.is_empty() {
        return None;
    }
    let entries = Vec::from_iter(paths.iter().map(|path| Entry::of_path(path)));
    let text = format!("only the dry run changed {}", paths::describe(&entries));
    Some(Item::new("not changed", text, Tone::Warning))
}

fn drift(action: &Action) -> Option<Item> {
    let drift = action.evidence.as_ref().and_then(|evidence| evidence.drift.as_ref());
    let entries = drift.map(summary::entries).unwrap_or_default();
    let why = why_again(action).map(|why| text::shorten(why, LONGEST_SENTENCE));
    let (label, text) = match (why, drift) {
        (None, None) => return None,
        (Some(why), _) if entries.is_empty() => ("asked again", why.into_owned()),
        (Some(why), _) => ("asked again", format!("{why}; drift in {}", paths::describe(&entries))),
        (None, Some(_)) if entries.is_empty() => ("drifted", "since it was last approved".to_owned()),
        (None, Some(_)) => ("drifted", format!("since it was last approved: {}", paths::describe(&entries))),
    };
    Some(Item::new(label, text, Tone::Danger))
}

fn ran_before(action: &Action) -> Option<Item> {
    let last = action.earlier.last()?;
    let vm = FullName { namespace: action.namespace.clone(), name: last.vm.clone() };
    let text = format!("{}, last on {vm} ({})", text::count(action.earlier.len(), "time"), last.state);
    Some(Item::new("ran before", text, Tone::Warning).at(Time::Age(last.started_at)))
}

fn hidden(action: &Action) -> Option<Item> {
    let dry_run = action.evidence.as_ref().map(|evidence| &evidence.dry_run);
    let places = [
        ("the command", action.hidden_bytes),
        ("the request", action.request.as_ref().map_or(0, |request| request.hidden_bytes)),
        ("scripts", total(scripts_of(action).iter().map(|script| script.hidden_bytes))),
        ("paths and diffs", total(all_changes(action).map(|changes| changes.hidden_bytes))),
        ("the dry run's output", dry_run.map_or(0, |dry_run| dry_run.hidden_bytes)),
        ("the output", action.output_hidden_bytes),
    ];
    let parts = places.iter().filter(|(_, bytes)| *bytes > 0);
    let parts = Vec::from_iter(parts.map(|(place, bytes)| format!("{} of {place}", count(*bytes, "byte"))));
    (!parts.is_empty()).then(|| Item::new("redacted", parts.join(", "), Tone::Warning))
}

fn not_shown(action: &Action) -> Option<Item> {
    let mut parts = Vec::new();
    if let Some(request) = &action.request {
        if boundary::is_cut_short(request) {
            parts.push("a part of the body, which its review has".to_owned());
        }
        parts.extend(request.missing.iter().map(|why| format!("of the body: {why}")));
    }
    let scripts = Vec::from_iter(scripts_of(action).iter().filter(|script| missing_from(script).is_some()));
    if !scripts.is_empty() {
        parts.push(format!("text of {} ({})", text::count(scripts.len(), "script"), names(&scripts)));
    }
    let files = all_changes(action).flat_map(|changes| &changes.files);
    if let diffs @ 1.. = files.filter(|file| file.missing.is_some()).count() {
        parts.push(format!("lines of {}", text::count(diffs, "diff")));
    }
    if let unlisted @ 1.. = total(all_changes(action).map(summary::unaccounted)) {
        parts.push(count(unlisted, "changed file"));
    }
    let dropped_by_dry_run = action.evidence.as_ref().map_or(0, |evidence| evidence.dry_run.dropped_bytes);
    for (what, bytes) in [("the dry run's output", dropped_by_dry_run), ("the output", action.dropped_bytes)]
    {
        if bytes > 0 {
            parts.push(format!("the first {} of {what}", Size(bytes)));
        }
    }
    for why in all_changes(action).filter_map(|changes| changes.incomplete.as_ref()) {
        parts.push(format!("other files may have changed: {}", text::shorten(why, LONGEST_SENTENCE)));
    }
    (!parts.is_empty()).then(|| Item::new("not shown", parts.join("; "), Tone::Warning))
}

fn compiled(action: &Action) -> Option<Item> {
    let is_foreign = |script: &&Script| {
        script.kind == ScriptKind::Binary
            && !SYSTEM_DIRECTORIES.iter().any(|directory| script.path.starts_with(directory))
    };
    let programs = Vec::from_iter(scripts_of(action).iter().filter(is_foreign));
    if programs.is_empty() {
        return None;
    }
    let amount = text::count(programs.len(), "program");
    let text = format!("{amount} outside the system directories: {}", names(&programs));
    Some(Item::new("compiled", text, Tone::Warning))
}

fn names(scripts: &[&Script]) -> String {
    first_few(scripts.iter().map(|script| paths::name(&script.path)), MOST_NAMED, ", ")
}
