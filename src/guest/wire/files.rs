//! What the host and `torpor-guest files` say over that command's stdin and stdout: JSON lines, some of
//! which are followed by bytes. A failure is a line on stderr, and ends the command.

use serde::{Deserialize, Serialize};

pub const LARGEST_PIECE: usize = 64 << 10;
pub const SQLITE_MAGIC: &[u8] = b"SQLite format 3\0";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileRequest {
    /// An `Entry` for the directory and all under it, parents first, and then `Done`. Their paths, and
    /// those of later changes, are relative to it.
    List(String),
    /// For each path `Absent`, or an `Entry`, its `Piece`s and `Read`.
    Read {
        paths: Vec<(String, Find)>,
        want: Want,
    },
    /// Remembers the state of every writable file, and answers `Done`.
    Mark,
    /// Answers `Touched`.
    Compare {
        limit: usize,
    },
    /// Followed by `size` bytes for a file. Changes get no answer.
    Put(FileEntry),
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
    /// So many bytes follow. A directory's content is its entries' names, each ended by a NUL.
    Piece(usize),
    /// With the content's BLAKE3 digest, if that was wanted.
    Read(Option<String>),
    /// Paths that may differ since the mark, those that are known to have existed first.
    Touched {
        paths: Vec<String>,
        more: u64,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Find {
    Exact,
    /// Through a symbolic link.
    Followed,
    /// As a shell finds a program.
    Program,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Want {
    pub digest: bool,
    /// The content of a file up to this size, and of a SQLite database up to the next.
    pub content: u64,
    pub database: u64,
    /// No more content than this in all.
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
    /// Of a regular file.
    pub size: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// Set where a file has several names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inode: Option<u64>,
    /// While it stays the same, so has the file. Absent for one that changed too lately to tell.
    pub stamp: Option<String>,
}
