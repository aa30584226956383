//! Compares files before and after, in the form that an approver reads.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use super::database::{self, Description};
use super::listing;
use super::reading::{CONTENTS, fingerprint, is_directory};
use crate::gate::secrets::{HIDDEN, Redacted, Redactor};
use crate::guest::{FileEntry, FileKind, Found};
use crate::model::units::Size;
use crate::model::{DirectoryChanges, FileChange, FileChangeKind, FileChanges, text};

/// How many rows each kind of change may take, so that edits never crowd out deletions.
const ROWS_OF_EACH_KIND: usize = 250;
/// Databases that lost rows are listed whatever else changed, up to this many.
const MOST_DATABASES: usize = 50;
const MOST_LOSSES: usize = 50;
const LONGEST_PATH: usize = 1000;
const LONGEST_DIFF: usize = 32 << 10;
const ALL_DIFFS: usize = 256 << 10;
const DIFF_PATIENCE: Duration = Duration::from_millis(200);

/// A path before and after.
#[derive(Debug, Clone)]
pub struct Pair {
    pub path: String,
    pub before: Option<Found>,
    pub after: Option<Found>,
    /// Whether what is in a directory counts as part of it.
    pub with_entries: bool,
}

impl Pair {
    pub fn new(path: String, before: Option<Found>, after: Option<Found>) -> Self {
        Self { path, before, after, with_entries: false }
    }

    pub fn differs(&self) -> bool {
        fingerprint(self.before.as_ref(), self.with_entries)
            != fingerprint(self.after.as_ref(), self.with_entries)
    }

    fn kind(&self) -> FileChangeKind {
        match (&self.before, &self.after) {
            (None, _) => FileChangeKind::Added,
            (Some(_), Some(_)) => FileChangeKind::Modified,
            (Some(_), None) => FileChangeKind::Deleted,
        }
    }

    fn shown_path(&self) -> String {
        let latest = self.after.as_ref().or(self.before.as_ref());
        let path = latest.map_or(&self.path, |found| &found.entry.path).trim_end_matches('/');
        if latest.is_some_and(is_directory) { format!("{path}/") } else { path.into() }
    }

    fn permissions(&self) -> Option<String> {
        let after = &self.after.as_ref()?.entry;
        let Some(Found { entry: before, .. }) = &self.before else {
            let runs_as_its_owner = after.kind == FileKind::File && after.mode & 0o6000 != 0;
            return if runs_as_its_owner { Some(format!("new, with mode {:o}", after.mode)) } else { None };
        };
        let owner = |entry: &FileEntry| format!("{}:{}", entry.owner.0, entry.owner.1);
        let mut parts = Vec::new();
        if before.mode != after.mode {
            parts.push(format!("mode {:o} to {:o}", before.mode, after.mode));
        }
        if before.owner != after.owner {
            parts.push(format!("owner {} to {}", owner(before), owner(after)));
        }
        if parts.is_empty() { None } else { Some(parts.join(", ")) }
    }

    fn losses(&self) -> Vec<String> {
        let Some(before) = self.before.as_ref().and_then(as_database) else { return Vec::new() };
        match &self.after {
            // It has grown too large to read, which its diff says.
            Some(Found { content: None, .. }) => Vec::new(),
            after => before.losses(&after.as_ref().and_then(as_database).unwrap_or_default()),
        }
    }

    fn detail(&self) -> String {
        let (Some(before), Some(after)) = (&self.before, &self.after) else {
            return self.after.as_ref().or(self.before.as_ref()).map(what_it_is).unwrap_or_default();
        };
        let was = what_it_is(before);
        let is = what_it_is(after);
        let mut parts = Vec::new();
        if before.entry.path != after.entry.path {
            parts.push(format!("in place of {}", before.entry.path));
        }
        if was != is {
            parts.push(format!("{was} to {is}"));
        } else if after.entry.kind == FileKind::File && before.digest != after.digest {
            parts.push(format!("{is}, with other content"));
        }
        parts.extend(self.permissions());
        parts.join(", ")
    }
}

fn what_it_is(Found { entry, .. }: &Found) -> String {
    match entry.kind {
        FileKind::File => Size(entry.size).to_string(),
        FileKind::Directory => "a directory".into(),
        FileKind::Symlink => format!("a link to {}", entry.target.as_deref().unwrap_or_default()),
        FileKind::Fifo | FileKind::Other => "a special file".into(),
    }
}

fn as_database(found: &Found) -> Option<Description> {
    database::describe(found.content.as_ref()?)
}

/// One side of a diff.
enum Lines {
    Text(String),
    NotText,
    NotRead,
}

/// A file as lines if it is text or a database, and a directory as its names.
fn lines_of(found: Option<&Found>) -> Lines {
    let Some(found) = found else { return Lines::Text(String::new()) };
    match &found.content {
        None if found.entry.kind == FileKind::File && found.entry.size > 0 => Lines::NotRead,
        None => Lines::Text(String::new()),
        Some(names) if is_directory(found) => Lines::Text(String::from_utf8_lossy(names).replace('\0', "\n")),
        Some(content) if !content.contains(&0) => Lines::Text(String::from_utf8_lossy(content).into_owned()),
        Some(_) => match as_database(found) {
            Some(database) if database.lines.len() as u64 <= CONTENTS.content => Lines::Text(database.lines),
            Some(_) => Lines::NotRead,
            None => Lines::NotText,
        },
    }
}

/// Describes changes one after another, within the room that all of their diffs have.
struct Describer<'a> {
    redactor: &'a Redactor,
    room: usize,
    hidden_bytes: u64,
}

impl Describer<'_> {
    fn short_text(&mut self, text: &str) -> String {
        let redacted = self.redactor.text(text);
        self.hidden_bytes += redacted.hidden_bytes();
        text::shorten(redacted.as_str(), LONGEST_PATH).into_owned()
    }

    fn describe(&mut self, pair: &Pair) -> FileChange {
        let mut losses = pair.losses();
        if losses.len() > MOST_LOSSES {
            let more = losses.split_off(MOST_LOSSES).len();
            losses.push(format!("rows of {more} more tables"));
        }
        let mut change = FileChange {
            path: self.short_text(&pair.shown_path()),
            change: pair.kind(),
            detail: self.short_text(&pair.detail()),
            diff: None,
            missing: None,
            losses: losses.iter().map(|loss| self.short_text(loss)).collect(),
            permissions: pair.permissions(),
            unpredicted: false,
        };
        let has_directory = pair.before.iter().chain(&pair.after).any(is_directory);
        let digests =
            [&pair.before, &pair.after].map(|side| side.as_ref().and_then(|found| found.digest.as_ref()));
        let has_same_content = digests[0].is_some() && digests[0] == digests[1];
        if !has_same_content && (pair.with_entries || !has_directory) {
            self.add_diff(pair, &mut change);
        }
        change
    }

    fn add_diff(&mut self, pair: &Pair, change: &mut FileChange) {
        match (lines_of(pair.before.as_ref()), lines_of(pair.after.as_ref())) {
            _ if pair.path.ends_with("-wal") && pair.after.is_some() => {
                change.missing =
                    Some("a database's write-ahead log is not read, and may hold lost rows".into());
            }
            (Lines::NotRead, _) | (_, Lines::NotRead) => {
                change.missing = Some("its content is too large to compare, or one of too many".into());
            }
            (Lines::Text(before), Lines::Text(after)) if before != after => {
                self.add_text_diff(&before, &after, change);
            }
            _ => {}
        }
    }

    fn add_text_diff(&mut self, before: &str, after: &str, change: &mut FileChange) {
        if self.room == 0 {
            change.missing = Some("there was no room left for its diff".into());
            return;
        }
        let [before, after] = [before, after].map(|text| self.redactor.text(text));
        let diff =
            similar::TextDiff::configure().timeout(DIFF_PATIENCE).diff_lines(before.as_str(), after.as_str());
        let mut diff = diff.unified_diff().context_radius(2).to_string();
        if diff.is_empty() || diff.contains(HIDDEN) {
            self.hidden_bytes += before.hidden_bytes().max(after.hidden_bytes());
        }
        if diff.is_empty() {
            change.detail += ", only in what is redacted";
            return;
        }
        if diff.len() > LONGEST_DIFF {
            let rest = diff.split_off(diff.floor_char_boundary(LONGEST_DIFF));
            change.missing = Some(format!("{} more of its diff is not shown", Size(rest.len() as u64)));
        }
        self.room = self.room.saturating_sub(diff.len());
        change.diff = Some(diff);
    }
}

/// Entries that a directory lost unseen, as when one from the base image is deleted and made anew.
fn hidden_deletions(pairs: &[Pair]) -> Vec<Pair> {
    let known: HashSet<&str> = pairs.iter().map(|pair| pair.path.as_str()).collect();
    let names = |found: &Option<Found>| -> Option<BTreeSet<String>> {
        let content = found.as_ref().filter(|found| is_directory(found))?.content.as_ref()?;
        Some(String::from_utf8_lossy(content).split_terminator('\0').map(String::from).collect())
    };
    let mut deletions = Vec::new();
    for pair in pairs.iter().filter(|pair| !pair.with_entries) {
        let (Some(before), Some(after)) = (names(&pair.before), names(&pair.after)) else { continue };
        for name in before.difference(&after) {
            let path = format!("{}/{name}", pair.path.trim_end_matches('/'));
            if !known.contains(path.as_str()) {
                let entry = FileEntry { path: path.clone(), kind: FileKind::Other, ..FileEntry::default() };
                deletions.push(Pair::new(path, Some(Found { entry, ..Found::default() }), None));
            }
        }
    }
    deletions
}

/// Every change is listed, or summed by directory. `more` paths were touched and could not be looked at.
pub fn compare(pairs: &[Pair], more: u64, redactor: &Redactor) -> FileChanges {
    // With paths left over, a name that is not among the pairs says nothing.
    let deletions = if more == 0 { hidden_deletions(pairs) } else { Vec::new() };
    let mut listed = Vec::new();
    let mut others = Vec::new();
    for pair in pairs.iter().chain(&deletions).filter(|pair| pair.differs()) {
        if listed.len() < MOST_DATABASES && !pair.losses().is_empty() {
            listed.push(pair);
        } else {
            others.push(pair);
        }
    }

    let mut describer = Describer { redactor, room: ALL_DIFFS, hidden_bytes: 0 };
    let mut directories = Vec::new();
    // Diffs run out of room in this order. What is overwritten says more than what is lost whole or added.
    for change in [FileChangeKind::Modified, FileChangeKind::Deleted, FileChangeKind::Added] {
        let alike: Vec<&Pair> = others.iter().copied().filter(|pair| pair.kind() == change).collect();
        let paths: Vec<String> = alike.iter().map(|pair| pair.shown_path()).collect();
        let arranged = listing::arrange(&Vec::from_iter(paths.iter().map(String::as_str)), ROWS_OF_EACH_KIND);
        listed.extend(arranged.listed.iter().map(|&index| alike[index]));
        for (directory, members) in arranged.summed {
            directories.push(DirectoryChanges {
                path: describer.short_text(&directory),
                change,
                count: members.len() as u64,
                permissions: members.iter().filter(|&&index| alike[index].permissions().is_some()).count()
                    as u64,
                unpredicted: false,
            });
        }
    }
    let mut files: Vec<FileChange> = listed.into_iter().map(|pair| describer.describe(pair)).collect();
    files.sort_by(|a, b| a.path.cmp(&b.path));
    files.dedup_by(|a, b| a == b);
    FileChanges {
        files,
        unlisted: more + directories.iter().map(|directory| directory.count).sum::<u64>(),
        incomplete: (more > 0).then(|| format!("{more} more paths were touched, and not looked at")),
        directories,
        within: None,
        hidden_bytes: describer.hidden_bytes,
        only_predicted: Vec::new(),
    }
}

pub fn unknown_changes(why: Redacted) -> FileChanges {
    FileChanges { incomplete: Some(why.into()), ..FileChanges::default() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::digest::Digest;

    fn pair(path: &str, kind: FileKind, [before, after]: [Option<&str>; 2]) -> Pair {
        let found = |content: &str| Found {
            entry: FileEntry { path: path.into(), kind, size: content.len() as u64, ..FileEntry::default() },
            digest: Some(Digest::of(content.as_bytes()).into()),
            content: Some(content.into()),
        };
        Pair::new(path.into(), before.map(found), after.map(found))
    }

    #[test]
    fn only_real_changes_are_listed_and_no_secret_is() {
        let pairs = [
            pair("/same", FileKind::File, [Some("a\n"), Some("a\n")]),
            pair("/notes", FileKind::File, [Some("a\nb\n"), Some("a\nc\n")]),
            pair("/env", FileKind::File, [Some("TOKEN=hunter2\n"), Some("TOKEN=hunter3\n")]),
            pair("/etc", FileKind::Directory, [Some("kept\0lost\0"), Some("kept\0")]),
            pair("/blob", FileKind::File, [None, Some("\0\x01")]),
        ];
        let changes = compare(&pairs, 0, &Redactor::default());
        let listed = Vec::from_iter(
            changes.files.iter().map(|file| (file.path.as_str(), file.change.as_str(), file.diff.as_deref())),
        );
        let notes = ("/notes", "modified", Some("@@ -1,2 +1,2 @@\n a\n-b\n+c\n"));
        assert_eq!(
            listed,
            [("/blob", "added", None), ("/env", "modified", None), ("/etc/lost", "deleted", None), notes]
        );
        assert!(changes.files[1].detail.ends_with("only in what is redacted"));
        assert_eq!(changes.hidden_bytes, 7);
    }

    #[test]
    fn a_deletion_is_listed_however_much_else_changed() {
        let edited = |number| pair(&format!("/w/src/{number}"), FileKind::File, [Some("a\n"), Some("b\n")]);
        let deleted = |number| pair(&format!("/w/logs/{number}"), FileKind::File, [Some("a\n"), None]);
        let mut pairs = Vec::from_iter((0..1000).map(edited).chain((0..1000).map(deleted)));
        pairs.push(pair("/w/vault", FileKind::Directory, [Some(""), None]));
        let changes = compare(&pairs, 0, &Redactor::default());
        assert_eq!(Vec::from_iter(changes.files.iter().map(|file| file.path.as_str())), ["/w/vault/"]);
        let summed =
            changes.directories.iter().map(|sum| (sum.path.as_str(), sum.change.as_str(), sum.count));
        assert_eq!(Vec::from_iter(summed), [("/w/src/", "modified", 1000), ("/w/logs/", "deleted", 1000)]);
        assert_eq!(changes.unlisted, 2000);
    }

    #[test]
    fn a_diff_that_is_cut_says_so() {
        let long = "a line\n".repeat(10_000);
        let changes = compare(&[pair("/long", FileKind::File, [None, Some(&long)])], 0, &Redactor::default());
        assert!(changes.files[0].missing.as_ref().is_some_and(|why| why.ends_with("is not shown")));
    }
}
