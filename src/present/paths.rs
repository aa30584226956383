//! Says how many paths there are, and names the few that an approver most needs to see.

use std::collections::{BTreeMap, BTreeSet};

use super::{count, total};
use crate::model::{DirectoryChanges, FileChange, FileChangeKind};

const WORKSPACE: &str = "/workspace/";
const LONGEST_PATH: usize = 60;
/// How many names a line holds.
const MOST_NAMES: usize = 6;
/// Paths of one weight are summed by directory until they need no more names than this.
const NAMES_OF_A_WEIGHT: usize = 3;

const DATABASE_ENDINGS: &[&str] = &[".db", ".sqlite", ".sqlite3", ".duckdb", ".rdb", ".mdb"];
const DISPOSABLE_ENDINGS: &[&str] = &[".log", ".tmp", ".pyc", ".o", "~"];
const DISPOSABLE_DIRECTORIES: &[&str] =
    &["log", "logs", "tmp", "cache", ".cache", "__pycache__", ".pytest_cache", "node_modules"];

/// How much a path tells an approver, the most first. It is a guess from the name, so it only orders
/// paths and never leaves one out of a count.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Weight {
    Database,
    WholeDirectory,
    Ordinary,
    Disposable,
}

/// One changed path, or the sum of several under a directory.
#[derive(Debug, Clone)]
pub struct Entry<'a> {
    pub path: &'a str,
    pub change: FileChangeKind,
    /// Set if it stands for this many files under `path`.
    pub sum: Option<u64>,
    /// Shown in brackets if the path is named by itself.
    pub remark: Option<String>,
}

impl<'a> Entry<'a> {
    pub fn of_path(path: &'a str) -> Self {
        Self { path, change: FileChangeKind::Modified, sum: None, remark: None }
    }

    pub fn of_file(file: &'a FileChange) -> Self {
        Self { path: &file.path, change: file.change, sum: None, remark: None }
    }

    pub fn of_directory(directory: &'a DirectoryChanges) -> Self {
        Self { path: &directory.path, change: directory.change, sum: Some(directory.count), remark: None }
    }

    /// Adds whether it was added, modified or deleted, for a line that mixes them.
    pub fn with_change(self) -> Self {
        Self { remark: Some(self.change.to_string()), ..self }
    }

    pub fn size(&self) -> u64 {
        self.sum.unwrap_or(1)
    }

    fn is_directory(&self) -> bool {
        self.sum.is_none() && self.path.ends_with('/')
    }

    fn is_deleted_directory(&self) -> bool {
        self.is_directory() && self.change == FileChangeKind::Deleted
    }

    fn directory(&self) -> &'a str {
        if self.sum.is_some() { self.path } else { directory_of(self.path) }
    }

    pub fn weight(&self) -> Weight {
        let ends_with_any = |endings: &[&str]| endings.iter().any(|ending| self.path.ends_with(ending));
        if ends_with_any(DATABASE_ENDINGS) {
            Weight::Database
        } else if ends_with_any(DISPOSABLE_ENDINGS)
            || self.path.split('/').any(|part| DISPOSABLE_DIRECTORIES.contains(&part))
        {
            Weight::Disposable
        } else if self.is_deleted_directory() {
            Weight::WholeDirectory
        } else {
            Weight::Ordinary
        }
    }
}

pub fn is_in_workspace(path: &str) -> bool {
    path.starts_with(WORKSPACE) || path == WORKSPACE.trim_end_matches('/')
}

/// The directory that holds a file or a directory, with its last slash. It is empty for a bare name.
pub fn directory_of(path: &str) -> &str {
    path.trim_end_matches('/').rfind('/').map_or("", |slash| &path[..=slash])
}

/// The directory at the top of the workspace, or of the root, under which a directory lies.
fn top_directory(directory: &str) -> &str {
    let root = if directory.starts_with(WORKSPACE) { WORKSPACE } else { "/" };
    let slash = directory.strip_prefix(root).and_then(|rest| rest.find('/'));
    slash.map_or(directory, |slash| &directory[..=root.len() + slash])
}

/// A path in at most `most` characters. It is relative if it is in the workspace, and it keeps its end.
pub fn short_path(path: &str, most: usize) -> String {
    let path = path.strip_prefix(WORKSPACE).filter(|rest| !rest.is_empty()).unwrap_or(path);
    match path.chars().count().checked_sub(most) {
        None | Some(0) => path.to_owned(),
        Some(surplus) => std::iter::once('…').chain(path.chars().skip(surplus + 1)).collect(),
    }
}

pub fn name(path: &str) -> String {
    short_path(path, LONGEST_PATH)
}

/// Such as `203 files, 1 directory: data/app.db, all of vault/, 200 in logs/`.
pub fn describe(entries: &[Entry]) -> String {
    let directories = entries.iter().filter(|entry| entry.is_directory()).count();
    let files = total(entries.iter().filter(|entry| !entry.is_directory()).map(Entry::size));
    let noun = if directories == 1 { "directory" } else { "directories" };
    let amount = match (files, directories) {
        (_, 0) => count(files, "file"),
        (0, _) => format!("{directories} {noun}"),
        _ => format!("{}, {directories} {noun}", count(files, "file")),
    };
    with_names(&amount, entries)
}

/// An amount that the caller has worded, followed by the most telling names.
pub fn with_names(amount: &str, entries: &[Entry]) -> String {
    let clusters = clusters(entries);
    if let [Cluster { shape: Shape::Within(directory), .. }] = &clusters[..] {
        return format!("{amount} in {}", name(directory));
    }
    let mut names = Vec::from_iter(clusters.iter().take(MOST_NAMES).map(Cluster::name));
    let named = total(clusters.iter().take(MOST_NAMES).map(|cluster| cluster.size));
    let others = total(entries.iter().map(Entry::size)).saturating_sub(named);
    if others > 0 {
        names.push(format!("and {others} more"));
    }
    format!("{amount}: {}", names.join(", "))
}

/// Paths that share one name in a line.
struct Cluster<'a> {
    shape: Shape<'a>,
    weight: Weight,
    size: u64,
}

enum Shape<'a> {
    Single(&'a Entry<'a>),
    /// A deleted directory, with what it held.
    Whole(&'a Entry<'a>),
    Within(&'a str),
}

impl Cluster<'_> {
    fn name(&self) -> String {
        let remark = |entry: &Entry| entry.remark.as_ref().map(|remark| format!(" ({remark})"));
        match self.shape {
            Shape::Single(entry) => name(entry.path) + &remark(entry).unwrap_or_default(),
            Shape::Whole(entry) => {
                format!("all of {}{}", name(entry.path), remark(entry).unwrap_or_default())
            }
            Shape::Within(directory) => format!("{} in {}", self.size, name(directory)),
        }
    }
}

/// The most telling first.
fn clusters<'a>(entries: &'a [Entry<'a>]) -> Vec<Cluster<'a>> {
    let deleted: BTreeSet<&str> =
        entries.iter().filter(|entry| entry.is_deleted_directory()).map(|entry| entry.path).collect();
    let outermost_deleted = |path: &'a str| {
        path.match_indices('/').map(|(slash, _)| &path[..=slash]).find(|prefix| deleted.contains(prefix))
    };
    let mut wholes: BTreeMap<&str, Vec<&Entry>> = BTreeMap::new();
    let mut by_weight: BTreeMap<Weight, Vec<&Entry>> = BTreeMap::new();
    for entry in entries {
        match (entry.weight(), outermost_deleted(entry.path)) {
            // A database is named even if its directory goes with it.
            (weight @ Weight::Database, _) | (weight, None) => {
                by_weight.entry(weight).or_default().push(entry)
            }
            (_, Some(directory)) => wholes.entry(directory).or_default().push(entry),
        }
    }
    let mut clusters = Vec::new();
    for (directory, members) in wholes {
        let size = total(members.iter().map(|member| member.size()));
        let own = members.into_iter().find(|member| member.is_directory() && member.path == directory);
        clusters.extend(own.map(|entry| Cluster {
            shape: Shape::Whole(entry),
            weight: entry.weight(),
            size,
        }));
    }
    for (weight, members) in by_weight {
        let mut summed = sum_by_directory(weight, &members);
        if weight == Weight::Database {
            // Many databases must leave room for a directory that is deleted with them.
            summed.truncate(NAMES_OF_A_WEIGHT);
        }
        clusters.extend(summed);
    }
    clusters.sort_by_key(|cluster| cluster.weight);
    clusters
}

/// Names each path if they are few, or else their directories, or else the directories at the top.
fn sum_by_directory<'a>(weight: Weight, entries: &[&'a Entry<'a>]) -> Vec<Cluster<'a>> {
    let levels: [fn(&Entry<'a>) -> &'a str; 3] =
        [|entry| entry.path, |entry| entry.directory(), |entry| top_directory(entry.directory())];
    let mut groups: BTreeMap<&str, Vec<&Entry>> = BTreeMap::new();
    for key in levels {
        groups.clear();
        for &entry in entries {
            groups.entry(key(entry)).or_default().push(entry);
        }
        if groups.len() <= NAMES_OF_A_WEIGHT {
            break;
        }
    }
    let mut clusters = Vec::new();
    for (directory, members) in groups {
        let shape = match members[..] {
            [entry] if entry.sum.is_none() => Shape::Single(entry),
            [entry] => Shape::Within(entry.path),
            _ => Shape::Within(directory),
        };
        clusters.push(Cluster { shape, weight, size: total(members.iter().map(|member| member.size())) });
    }
    // The odd one out tells more than the bulk.
    clusters.sort_by_key(|cluster| cluster.size);
    clusters
}
