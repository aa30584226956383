//! What the host and `torpor-guest paths` say to each other: one request in its argument, and JSON lines back.
//!
//! The tool runs as root. What it creates belongs to the request's user, whose home a relative path starts in.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub struct PathRequest {
    /// By default, the user that a job gets.
    pub user: Option<String>,
    pub operation: PathOperation,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PathOperation {
    /// This and the next two answer with an `Entry`.
    Stat(String),
    MakeDirectory(String),
    Move {
        from: String,
        to: String,
    },
    Remove(String),
    /// Answers with an `Entry` for each file, in the order of their names and with a directory before its files.
    List {
        path: String,
        depth: u32,
    },
    /// Answers with an `Entry`, and then the file's bytes in place of `Done`.
    Read(String),
    /// Answers `Ready`, copies its stdin to the file, and answers with an `Entry`.
    Write {
        path: String,
        metadata: BTreeMap<String, String>,
    },
    /// Answers `Ready`, and then with an `Event` for each change until its stdin ends.
    Watch(Watch),
    /// Leaves a process behind that collects the changes, under this id.
    StartWatcher {
        id: u64,
        watch: Watch,
    },
    /// Answers with the `Event`s that a watcher has collected since it was last asked.
    WatcherEvents(u64),
    StopWatcher(u64),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Watch {
    pub path: String,
    pub is_recursive: bool,
    /// Whether an event comes with the entry of its file, if that still exists.
    pub with_entries: bool,
}

/// The last line is `Done` or `Failed`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PathReply {
    Ready,
    Entry(PathEntry),
    Event(PathEvent),
    Done,
    Failed { fault: PathFault, message: String },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PathFault {
    NotFound,
    AlreadyExists,
    Invalid,
    NoSpace,
    Other,
}

/// A link is described by what it leads to, if that exists.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PathEntry {
    /// It is absolute.
    pub path: String,
    pub is_directory: bool,
    pub size: u64,
    /// The permission bits.
    pub mode: u32,
    pub owner: String,
    pub group: String,
    pub modified_unix_ms: u64,
    /// Where a link leads, as an absolute path.
    pub target: Option<String>,
    /// Its extended attributes under `user.e2b.`, without that prefix.
    pub metadata: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PathEvent {
    /// The path below the watched directory.
    pub name: String,
    pub change: PathChange,
    pub entry: Option<PathEntry>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PathChange {
    Created,
    Written,
    Removed,
    RenamedAway,
    AttributesChanged,
}
