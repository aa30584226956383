//! Compares files before and after, in the form that an approver reads.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

use crate::fleet::{WORKSPACE, Workspace, is_untouched, list_workspace};
use crate::gate::evidence::database;
use crate::gate::records::record::Binding;
use crate::gate::secrets::patterns::Redactor;
use crate::guest::{FileEntry, FileKind, Find, Found, Guest, Want};
use crate::host::digest::Digest;
use crate::model::units::Size;
use crate::model::{FileChange, FileChangeKind, FileChanges, Result, text};

/// Paths that are compared, and paths that are listed.
pub const MOST_COMPARED: usize = 2000;
const MOST_LISTED: usize = 200;
const LONGEST_PATH: usize = 1000;
const LONGEST_DIFF: usize = 32 << 10;
const ALL_DIFFS: usize = 256 << 10;
const DIFF_PATIENCE: Duration = Duration::from_millis(200);

pub const DIGESTS: Want = Want { digest: true, content: 0, database: 0, total: 0 };
pub const CONTENTS: Want = Want { digest: true, content: 256 << 10, database: 16 << 20, total: 32 << 20 };

/// A path before and after.
pub struct Pair {
    pub path: String,
    pub before: Option<Found>,
    pub after: Option<Found>,
    /// Whether what is in a directory counts as part of it.
    pub with_entries: bool,
}

/// Times are left out: a file that was only touched is the same file.
pub fn fingerprint(found: Option<&Found>, with_entries: bool) -> Option<String> {
    let Found { entry: FileEntry { path, kind, mode, owner, target, .. }, digest, .. } = found?;
    let digest = digest.as_ref().filter(|_| with_entries || *kind != FileKind::Directory);
    let all = serde_json::to_vec(&(path, kind, mode, owner, target, digest)).unwrap_or_default();
    Some(format!("{:.32}", Digest::of(&all)))
}

pub fn bind((path, find): (String, Find), found: Option<&Found>, with_entries: bool) -> Binding {
    Binding { path, find, fingerprint: fingerprint(found, with_entries), with_entries }
}

pub fn paths_of(bindings: &[Binding]) -> Vec<(String, Find)> {
    bindings.iter().map(|it| (it.path.clone(), it.find)).collect()
}

impl Pair {
    pub fn differs(&self) -> bool {
        let [before, after] =
            [&self.before, &self.after].map(|it| fingerprint(it.as_ref(), self.with_entries));
        before != after
    }

    fn describe(&self, redactor: &Redactor, with_diff: bool) -> FileChange {
        let latest = self.after.as_ref().or(self.before.as_ref());
        let path = latest.map_or(&self.path, |it| &it.entry.path).trim_end_matches('/');
        let slash = if latest.is_some_and(|it| it.entry.kind == FileKind::Directory) { "/" } else { "" };
        let (change, mut detail) = match (&self.before, &self.after) {
            (Some(before), Some(after)) => (FileChangeKind::Modified, difference(before, after)),
            (None, after) => (FileChangeKind::Added, after.as_ref().map(summary).unwrap_or_default()),
            (Some(before), None) => (FileChangeKind::Deleted, summary(before)),
        };
        let readable = |found: &Option<Found>| found.as_ref().map_or(Some(String::new()), readable);
        let texts = with_diff.then(|| readable(&self.before).zip(readable(&self.after))).flatten();
        let diff = texts.filter(|(before, after)| before != after).and_then(|(before, after)| {
            let diff = unified(&redactor.hide(&before), &redactor.hide(&after));
            if diff.is_empty() {
                detail += ", only in what is redacted";
            }
            Some(diff).filter(|diff| !diff.is_empty())
        });
        let shown = |text: &str| text::shorten(&redactor.hide(text), LONGEST_PATH).into_owned();
        FileChange {
            path: shown(path) + slash,
            change,
            detail: shown(&detail),
            diff,
            missing: None,
            losses: Vec::new(),
            permissions: None,
            unpredicted: false,
        }
    }
}

fn summary(Found { entry, .. }: &Found) -> String {
    match entry.kind {
        FileKind::File => Size(entry.size).to_string(),
        FileKind::Directory => "a directory".into(),
        FileKind::Symlink => format!("a link to {}", entry.target.as_deref().unwrap_or_default()),
        FileKind::Fifo | FileKind::Other => "a special file".into(),
    }
}

fn difference(before: &Found, after: &Found) -> String {
    let (was, is, [then, now]) = (&before.entry, &after.entry, [before, after].map(summary));
    let owner = |entry: &FileEntry| format!("{}:{}", entry.owner.0, entry.owner.1);
    let is_rewritten = then == now && was.kind == FileKind::File && before.digest != after.digest;
    let parts = [
        (was.path != is.path).then(|| format!("in place of {}", was.path)),
        (then != now).then(|| format!("{then} to {now}")),
        is_rewritten.then(|| format!("{now}, with other content")),
        (was.mode != is.mode).then(|| format!("mode {:o} to {:o}", was.mode, is.mode)),
        (was.owner != is.owner).then(|| format!("owner {} to {}", owner(was), owner(is))),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

/// A file as lines, if it is text or a database, and a directory as its names.
pub fn readable(found: &Found) -> Option<String> {
    let content = found.content.as_ref()?;
    match found.entry.kind {
        FileKind::Directory => Some(String::from_utf8_lossy(content).replace('\0', "\n")),
        _ if !content.contains(&0) => Some(String::from_utf8_lossy(content).into_owned()),
        _ => database::describe(content)
            .map(|lines| text::shorten(&lines, CONTENTS.content as usize).into_owned()),
    }
}

fn unified(before: &str, after: &str) -> String {
    let diff = similar::TextDiff::configure().timeout(DIFF_PATIENCE).diff_lines(before, after);
    let mut diff = diff.unified_diff().context_radius(2).to_string();
    if diff.len() > LONGEST_DIFF {
        let rest = Size((diff.len() - LONGEST_DIFF) as u64);
        diff.truncate(diff.floor_char_boundary(LONGEST_DIFF));
        diff += &format!("\n\\ {rest} more of this diff is not shown\n");
    }
    diff
}

/// Entries that a directory lost unseen, as when one from the base image is deleted and made anew.
fn hidden_deletions(pairs: &[Pair]) -> Vec<FileChange> {
    let compared: HashSet<&str> = pairs.iter().map(|pair| pair.path.as_str()).collect();
    let names = |found: &Option<Found>| -> Option<BTreeSet<String>> {
        let found = found.as_ref().filter(|it| it.entry.kind == FileKind::Directory)?;
        Some(
            String::from_utf8_lossy(found.content.as_ref()?)
                .split_terminator('\0')
                .map(String::from)
                .collect(),
        )
    };
    let lost = pairs.iter().filter(|pair| !pair.with_entries).filter_map(|pair| {
        let (before, after) = (names(&pair.before)?, names(&pair.after)?);
        let path = |name| format!("{}/{name}", pair.path.trim_end_matches('/'));
        Some(Vec::from_iter(before.difference(&after).take(MOST_COMPARED).map(path)))
    });
    let deleted = |path| FileChange {
        path,
        change: FileChangeKind::Deleted,
        detail: String::new(),
        diff: None,
        missing: None,
        losses: Vec::new(),
        permissions: None,
        unpredicted: false,
    };
    lost.flatten().filter(|path| !compared.contains(path.as_str())).take(MOST_COMPARED).map(deleted).collect()
}

/// `more` paths were touched and not compared.
pub fn compare(pairs: &[Pair], more: u64, redactor: &Redactor) -> FileChanges {
    let mut changed = Vec::from_iter(pairs.iter().filter(|pair| pair.differs()));
    // What is overwritten or lost matters more than what is added.
    changed.sort_by_key(|pair| pair.before.is_none());
    let (mut files, mut room) = (BTreeMap::new(), ALL_DIFFS);
    let mut unlisted = more + changed.len().saturating_sub(MOST_LISTED) as u64;
    for pair in changed.into_iter().take(MOST_LISTED) {
        let is_directory = |it: &Found| it.entry.kind == FileKind::Directory;
        let shows_lines = pair.with_entries || !pair.before.iter().chain(&pair.after).any(is_directory);
        let change = pair.describe(redactor, room > 0 && shows_lines);
        room = room.saturating_sub(change.diff.as_ref().map_or(0, String::len));
        files.insert(change.path.clone(), change);
    }
    for change in if more == 0 { hidden_deletions(pairs) } else { Vec::new() } {
        let path = text::shorten(&redactor.hide(&change.path), LONGEST_PATH).into_owned();
        match files.len() < MOST_LISTED {
            true => drop(files.insert(path.clone(), FileChange { path, ..change })),
            false => unlisted += 1,
        }
    }
    FileChanges { files: files.into_values().collect(), unlisted, ..FileChanges::default() }
}

pub fn unknown(why: impl std::fmt::Display) -> FileChanges {
    FileChanges {
        incomplete: Some(crate::gate::secrets::patterns::redact(&why.to_string()).into_owned()),
        ..FileChanges::default()
    }
}

/// How a guest's workspace differs from a snapshot of it.
pub async fn since(checkpoint: &Workspace, guest: &Guest, redactor: &Redactor) -> Result<FileChanges> {
    let mut files = guest.files(Some("/".into())).await?;
    let present = list_workspace(&mut files).await?;
    let was: HashMap<&str, _> = checkpoint.listing.iter().map(|it| (it.entry.path.as_str(), it)).collect();
    let is: HashMap<&str, _> = present.iter().map(|it| (it.path.as_str(), it)).collect();
    let known = checkpoint.listing.iter().map(|it| &it.entry);
    let known = known.filter(|was| !is.get(was.path.as_str()).is_some_and(|is| is_untouched(was, is)));
    let new = present.iter().filter(|it| it.kind != FileKind::Other && !was.contains_key(it.path.as_str()));
    let mut touched = known.chain(new).map(|it| it.path.as_str()).filter(|path| !path.is_empty());
    let names = Vec::from_iter(touched.by_ref().take(MOST_COMPARED));
    let more = touched.count() as u64;

    let paths = Vec::from_iter(names.iter().map(|name| (format!("{WORKSPACE}/{name}"), Find::Exact)));
    let (after, mut room) = (files.read(&paths, CONTENTS).await?, CONTENTS.total);
    let mut pairs = Vec::new();
    for ((name, (path, _)), after) in names.iter().zip(paths).zip(after) {
        let before = was.get(name).map(|listed| {
            let is_shown = after.as_ref().is_some_and(|it| it.content.is_some());
            let limit = if is_shown { CONTENTS.database } else { CONTENTS.content }.min(room);
            let fits = listed.entry.kind == FileKind::File && listed.entry.size <= limit;
            room -= if fits { listed.entry.size } else { 0 };
            let content = fits.then(|| checkpoint.content(listed).ok()).flatten();
            let entry = FileEntry { path: path.clone(), ..listed.entry.clone() };
            Found { entry, digest: listed.digest.map(String::from), content }
        });
        pairs.push(Pair { path, before, after, with_entries: false });
    }
    Ok(tokio::task::block_in_place(|| compare(&pairs, more, redactor)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair(path: &str, kind: FileKind, [before, after]: [Option<&str>; 2]) -> Pair {
        let found = |content: &str| Found {
            entry: FileEntry { path: path.into(), kind, size: content.len() as u64, ..FileEntry::default() },
            digest: Some(Digest::of(content.as_bytes()).into()),
            content: Some(content.into()),
        };
        Pair { path: path.into(), before: before.map(found), after: after.map(found), with_entries: false }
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
            changes.files.iter().map(|it| (it.path.as_str(), it.change.as_str(), it.diff.as_deref())),
        );
        let notes = ("/notes", "modified", Some("@@ -1,2 +1,2 @@\n a\n-b\n+c\n"));
        assert_eq!(
            listed,
            [("/blob", "added", None), ("/env", "modified", None), ("/etc/lost", "deleted", None), notes]
        );
        assert!(changes.files[1].detail.ends_with("only in what is redacted"));
    }
}
