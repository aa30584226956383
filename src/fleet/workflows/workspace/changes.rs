//! How a guest's workspace differs from a snapshot of it.

use std::sync::Arc;

use super::index::Report;
use super::listing::Listed;
use super::recent::Base;
use crate::guest::FileEntry;
use crate::model::Result;
use crate::model::WORKSPACE;
use crate::store::{Chunks, Tree};

pub struct WorkspaceChanges {
    /// Every path that may differ, in order, except the workspace's root. A deleted directory is here with
    /// all that was in it.
    pub paths: Vec<ChangedPath>,
    chunks: Arc<Chunks>,
    files: Tree,
}

/// Sockets and devices count as absent.
#[derive(Debug, Clone, PartialEq)]
pub struct ChangedPath {
    /// The absolute path, which both entries have too.
    pub path: String,
    pub before: Option<Listed>,
    pub after: Option<FileEntry>,
}

impl WorkspaceChanges {
    pub(super) fn new(chunks: Arc<Chunks>, base: &Base, report: Report) -> Self {
        let mut paths = Vec::new();
        for (name, after) in base.index.differences(report) {
            if name.is_empty() {
                continue;
            }
            let path = format!("{WORKSPACE}/{name}");
            let absolute = |entry: FileEntry| FileEntry { path: path.clone(), ..entry };
            let before = base.index.get(&name).cloned();
            let before = before.map(|listed| Listed { entry: absolute(listed.entry), ..listed });
            let after = after.map(absolute);
            paths.push(ChangedPath { path, before, after });
        }
        Self { paths, chunks, files: base.files.clone() }
    }

    /// A file's content as the snapshot has it.
    pub fn content(&self, before: &Listed) -> Result<Vec<u8>> {
        let place = before.offset..before.offset + before.entry.size;
        tokio::task::block_in_place(|| self.chunks.read_range(&self.files, place))
    }
}
