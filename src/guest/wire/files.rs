//! What the host and `torpor-guest files` say over that command's stdin and stdout: JSON lines, some of
//! which are followed by bytes. A failure is a line on stderr, and ends the command.

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub const LARGEST_PIECE: usize = 64 << 10;
/// The longest reply that holds a list of paths, in bytes.
pub const LONGEST_LIST: usize = 16 << 20;
/// The limit on observed programs and other code together.
pub const MOST_OBSERVED_CODE: usize = 10_000;
pub const MOST_OBSERVED_DATA: usize = 1000;
/// The capability of an agent that answers `Observe` and `Observed`.
pub const CAN_OBSERVE: &str = "observe";
/// The capability of an agent that answers `Changes`.
pub const HAS_JOURNAL: &str = "journal";
/// The capability of an agent that takes `PutSparse`.
pub const PUTS_SPARSE: &str = "sparse";
pub const SQLITE_MAGIC: &[u8] = b"SQLite format 3\0";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileRequest {
    /// Answers with an `Entry` for the directory and everything under it, parents first, and then `Done`.
    /// Their paths, and the paths of later changes, are relative to this directory.
    List(String),
    /// Like `List`, but only for what may have changed since the listing that was named `since`. If the
    /// agent does not know that name, it answers with the root as `Replaced`, and everything in it.
    Changes {
        root: String,
        since: Option<String>,
        /// The name of this listing, which takes the place of the last. Without one, the last stays known.
        next: Option<String>,
    },
    /// Answers for each path with `Absent`, or with an `Entry`, its `Piece`s and `Read`.
    Read {
        paths: Vec<(String, Find)>,
        want: Want,
        /// Allows `Hole`s among the pieces.
        #[serde(default)]
        sparse: bool,
    },
    /// Remembers the state of every writable file, and answers `Done`.
    Mark,
    /// Answers `Touched`, with what changed since `Mark`.
    Compare {
        limit: usize,
    },
    /// Answers `Done`, and then watches what other processes run and read until the next request arrives.
    Observe,
    /// Answers `Observed`, with what the last `Observe` saw.
    Observed,
    /// For a regular file, `size` bytes follow. This request and the next three get no answer.
    Put(FileEntry),
    /// Only the bytes of these ranges follow, and the rest of the regular file is holes.
    PutSparse {
        entry: FileEntry,
        data: Vec<Range<u64>>,
    },
    Link {
        path: String,
        original: String,
    },
    Remove(String),
    /// Answers `Done` once all changes so far are made.
    Flush,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileReply {
    Done,
    Absent,
    Entry(FileEntry),
    /// This many bytes of content follow. A directory's content is its entries' names, each ended by a NUL.
    Piece(usize),
    /// This many zeros come next in the content, and are not sent.
    Hole(u64),
    /// At and under this path there is only what the entries after this say.
    Replaced(String),
    /// Ends a file's content, and carries its BLAKE3 digest if that was wanted.
    Read(Option<String>),
    /// The paths that may have changed since the mark. Those that existed at the mark come first.
    Touched {
        paths: Vec<String>,
        more: u64,
    },
    Observed(Observed),
    /// The kernel lacks what the request needs, for this reason.
    Unsupported(String),
}

/// The regular files that processes used, by absolute and resolved path, in the order of their first use.
/// Each is in one list only, and a file that was only written is in none.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Observed {
    /// What was executed, including interpreters and scripts with a `#!` line.
    pub programs: Vec<String>,
    /// Other code: what was sourced or imported, and shared libraries.
    pub code: Vec<String>,
    /// What was only read.
    pub data: Vec<String>,
    /// How many data files are not listed.
    pub more_data: u64,
    /// Whether events were lost, or code past the limit.
    pub is_incomplete: bool,
}

/// How a requested path leads to a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Find {
    Exact,
    /// Symbolic links are followed.
    Followed,
    /// The name is looked up on `PATH`, as a shell finds a program.
    Program,
}

/// What a read returns besides each file's entry.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Want {
    pub digest: bool,
    /// A file's content is sent if it is no larger than this.
    pub content: u64,
    /// The same limit for a SQLite database.
    pub database: u64,
    /// The limit on the content of all files together.
    pub total: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    #[default]
    File,
    Directory,
    Symlink,
    Fifo,
    /// A socket or a device.
    Other,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct FileEntry {
    /// A byte that is not UTF-8 is the character U+10FF00 plus that byte, here and in `target`.
    pub path: String,
    pub kind: FileKind,
    pub mode: u32,
    pub owner: (u32, u32),
    /// Seconds and nanoseconds.
    pub modified: (i64, i64),
    /// Zero unless it is a regular file.
    pub size: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// Set where a file has several names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inode: Option<u64>,
    /// A value that changes whenever the file does. It is absent if the file changed too recently to tell.
    pub stamp: Option<String>,
}
