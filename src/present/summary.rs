//! Sums up changed files in a few lines, with the worst kind of change first.

use super::paths::{self, Entry, is_in_workspace};
use super::{Item, Tone, count, first_few, total};
use crate::model::{FileChange, FileChangeKind, FileChanges, text};

const MOST_LOSSES_NAMED: usize = 3;
const LONGEST_REMARK: usize = 80;

/// Deletions, rows and tables lost, permission changes, changes outside `/workspace`, and then ordinary
/// edits. It is never empty.
pub fn summary(changes: &FileChanges) -> Vec<Item> {
    let all = entries(changes);
    let deleted = all.iter().filter(|entry| entry.change == FileChangeKind::Deleted).cloned();
    let outside = all.iter().filter(|entry| !is_in_workspace(entry.path)).cloned().map(Entry::with_change);
    let mut items = Vec::new();
    items.extend(line("deleted", Tone::Danger, deleted.collect()));
    items.extend(losses(changes));
    items.extend(line("permissions", Tone::Warning, permission_changes(changes)));
    items.extend(line("outside", Tone::Warning, outside.collect()));
    items.extend(ordinary_edits(changes));
    if let unknown @ 1.. = unaccounted(changes) {
        let text = format!("{}, which may include deletions", count(unknown, "more file"));
        items.push(Item::new("unlisted", text, Tone::Warning));
    }
    if items.is_empty() {
        items.push(match &changes.incomplete {
            Some(_) => Item::new("changes", "unknown", Tone::Warning),
            None => Item::plain("changes", "no file"),
        });
    }
    let scope =
        changes.within.as_ref().map(|directory| format!("only files under {}", paths::name(directory)));
    items.extend(scope.map(|scope| Item::plain("compared", scope)));
    items
}

/// Every change, whether it is listed by itself or summed by directory.
pub fn entries(changes: &FileChanges) -> Vec<Entry<'_>> {
    changes
        .files
        .iter()
        .map(Entry::of_file)
        .chain(changes.directories.iter().map(Entry::of_directory))
        .collect()
}

/// How many changed files are neither listed nor summed by directory.
pub fn unaccounted(changes: &FileChanges) -> u64 {
    changes.unlisted.saturating_sub(total(changes.directories.iter().map(|directory| directory.count)))
}

/// How a file's mode or owner changed. Version 0.1.0 recorded that only as a part of the detail.
pub fn permissions_of(file: &FileChange) -> Option<String> {
    if file.permissions.is_some() || file.change != FileChangeKind::Modified {
        return file.permissions.clone();
    }
    let parts =
        file.detail.split(", ").filter(|part| part.starts_with("mode ") || part.starts_with("owner "));
    Some(Vec::from_iter(parts).join(", ")).filter(|joined| !joined.is_empty())
}

fn line(label: &'static str, tone: Tone, entries: Vec<Entry>) -> Option<Item> {
    (!entries.is_empty()).then(|| Item::new(label, paths::describe(&entries), tone))
}

fn losses(changes: &FileChanges) -> Option<Item> {
    let databases = Vec::from_iter(changes.files.iter().filter(|file| !file.losses.is_empty()));
    let describe = |file: &&FileChange| {
        let losses = file.losses.iter().map(|loss| text::shorten(loss, LONGEST_REMARK).into_owned());
        format!("{} loses {}", paths::name(&file.path), first_few(losses, MOST_LOSSES_NAMED, "; "))
    };
    let named = first_few(databases.iter().map(describe), MOST_LOSSES_NAMED, "; ");
    let text = match databases.len() {
        0 => return None,
        1 => named,
        several => format!("{several} databases: {named}"),
    };
    Some(Item::new("data lost", text, Tone::Danger))
}

fn permission_changes(changes: &FileChanges) -> Vec<Entry<'_>> {
    let mut entries = Vec::new();
    for file in &changes.files {
        if let Some(how) = permissions_of(file) {
            let remark = Some(text::shorten(&how, LONGEST_REMARK).into_owned());
            entries.push(Entry { remark, ..Entry::of_file(file) });
        }
    }
    for directory in changes.directories.iter().filter(|directory| directory.permissions > 0) {
        entries.push(Entry { sum: Some(directory.permissions), ..Entry::of_directory(directory) });
    }
    entries
}

/// What no earlier line has counted.
fn ordinary_edits(changes: &FileChanges) -> Option<Item> {
    let files = changes.files.iter().filter(|file| file.losses.is_empty() && permissions_of(file).is_none());
    let sums = changes.directories.iter().map(|directory| Entry {
        sum: Some(directory.count.saturating_sub(directory.permissions)),
        ..Entry::of_directory(directory)
    });
    let mut entries = Vec::from_iter(files.map(Entry::of_file).chain(sums));
    entries.retain(|entry| {
        entry.change != FileChangeKind::Deleted && is_in_workspace(entry.path) && entry.size() > 0
    });
    let mut amounts = Vec::new();
    for change in [FileChangeKind::Modified, FileChangeKind::Added] {
        if let amount @ 1.. = total(entries.iter().filter(|entry| entry.change == change).map(Entry::size)) {
            amounts.push(format!("{amount} {change}"));
        }
    }
    (!entries.is_empty()).then(|| Item::plain("edits", paths::with_names(&amounts.join(", "), &entries)))
}
