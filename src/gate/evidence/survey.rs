//! Finds what a command changed: anywhere in a guest, or in its workspace since a checkpoint.

use tokio::task::block_in_place;

use super::bindings::is_torpors_own;
use super::changes::{Pair, compare};
use super::reading::{CONTENTS, ENTRIES, exactly, read_files};
use crate::fleet::{ChangedPath, Fleet};
use crate::gate::secrets::Redactor;
use crate::guest::{FileEntry, FileKind, FileRequest, Files, Found, Guest};
use crate::model::WORKSPACE;
use crate::model::{Context, FileChanges, Result, SnapshotId, VmId};

/// These limit how many touched paths are looked at, and how many of those have their content compared.
const MOST_TOUCHED: usize = 50_000;
const MOST_COMPARED: usize = 2000;
const DATABASE_ENDINGS: [&str; 3] = [".db", ".sqlite", ".sqlite3"];

/// Watches all the writable files of a guest, from before a command until after it.
pub struct Survey {
    pub files: Files,
}

/// The paths that a command touched, as it left them. The first of them have their content.
pub struct Touched {
    paths: Vec<String>,
    after: Vec<Option<Found>>,
    pub more: u64,
}

impl Survey {
    pub async fn start(guest: &Guest, cwd: Option<String>) -> Result<Self> {
        let mut files = guest.files(cwd).await?;
        files.ask(&FileRequest::Mark).await.context("cannot watch its files")?;
        Ok(Self { files })
    }

    pub async fn touched(&mut self) -> Result<Touched> {
        let (mut paths, more) = self.files.touched(MOST_TOUCHED).await?;
        paths.retain(|path| !is_torpors_own(path));
        paths.sort_by_key(|path| !is_database(path));
        let after = read_in_order(&mut self.files, &paths).await?;
        Ok(Touched { paths, after, more })
    }

    /// What has changed in a VM since `before`, a full snapshot of it that is as old as this survey.
    pub async fn changes(
        mut self,
        fleet: &Fleet,
        vm: &VmId,
        before: &SnapshotId,
        redactor: &Redactor,
    ) -> Result<FileChanges> {
        let touched = self.touched().await?;
        drop(self);
        if touched.paths.is_empty() {
            return Ok(compare(&[], touched.more, redactor));
        }
        let more = touched.more;
        let sealed = fleet.fork_sealed(&vm.clone().into(), Some(before.clone())).await?;
        let pairs = touched.pairs(&mut sealed.guest.files(Some("/".into())).await?).await;
        sealed.fork.purge().await;
        pairs.map(|pairs| block_in_place(|| compare(&pairs, more, redactor)))
    }
}

impl Touched {
    /// `before` reads the guest as it was before the command.
    pub async fn pairs(self, before: &mut Files) -> Result<Vec<Pair>> {
        let before = read_in_order(before, &self.paths).await?;
        let sides = self.paths.into_iter().zip(before).zip(self.after);
        Ok(sides.map(|((path, before), after)| Pair::new(path, before, after)).collect())
    }
}

/// The pairs whose content was compared.
pub fn compared(pairs: &[Pair]) -> &[Pair] {
    &pairs[..pairs.len().min(MOST_COMPARED)]
}

fn is_database(path: &str) -> bool {
    DATABASE_ENDINGS.iter().any(|ending| path.ends_with(ending))
}

async fn read_in_order(files: &mut Files, paths: &[String]) -> Result<Vec<Option<Found>>> {
    let (first, rest) = paths.split_at(paths.len().min(MOST_COMPARED));
    let mut found = read_files(files, &exactly(first), CONTENTS).await?;
    found.extend(read_files(files, &exactly(rest), ENTRIES).await?);
    Ok(found)
}

/// How a guest's workspace differs from a checkpoint of it.
pub async fn workspace_changes(
    fleet: &Fleet,
    vm: &VmId,
    checkpoint: &SnapshotId,
    guest: &Guest,
    redactor: &Redactor,
) -> Result<FileChanges> {
    let mut files = guest.files(Some("/".into())).await?;
    let changes = fleet.workspace_changes(vm, checkpoint, &mut files).await?;
    let mut changed: Vec<&ChangedPath> = changes.paths.iter().collect();
    changed.sort_by_key(|changed| (!is_database(&changed.path), changed.before.is_none()));
    let first: Vec<String> = changed.iter().take(MOST_COMPARED).map(|changed| changed.path.clone()).collect();
    let mut read = read_files(&mut files, &exactly(&first), CONTENTS).await?.into_iter();

    let mut room = CONTENTS.total;
    let mut pairs = Vec::new();
    for ChangedPath { path, before, after } in changed {
        let unread = |entry: &FileEntry| Found {
            entry: FileEntry { path: path.clone(), ..entry.clone() },
            ..Found::default()
        };
        let Some(read_after) = read.next() else {
            let before = before.as_ref().map(|listed| unread(&listed.entry));
            pairs.push(Pair::new(path.clone(), before, after.as_ref().map(unread)));
            continue;
        };
        let before = before.as_ref().map(|listed| {
            let is_shown =
                is_database(path) || read_after.as_ref().is_some_and(|found| found.content.is_some());
            let limit = if is_shown { CONTENTS.database } else { CONTENTS.content };
            let mut found = Found { digest: listed.digest.map(String::from), ..unread(&listed.entry) };
            if listed.entry.kind == FileKind::File && listed.entry.size <= limit.min(room) {
                room -= listed.entry.size;
                found.content = changes.content(listed).ok();
            }
            found
        });
        pairs.push(Pair::new(path.clone(), before, read_after));
    }
    Ok(FileChanges { within: Some(WORKSPACE.into()), ..block_in_place(|| compare(&pairs, 0, redactor)) })
}
