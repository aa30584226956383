//! Puts an action's input where its command reads it in the guest, and takes it away again.

use bytes::Bytes;

use crate::gate::subject::INPUT_DIRECTORY;
use crate::guest::{FileEntry, FileKind, FileRequest, Files, Guest};
use crate::model::{ActionId, Context, Result};

const SENT_AT_ONCE: usize = 1 << 20;

pub async fn upload_input(guest: &Guest, action: &ActionId, input: &Bytes) -> Result<()> {
    let uploaded = async {
        let mut files = open_directory(guest).await?;
        // The image's user must be able to read the file, and need not list the directory.
        let directory = FileEntry { kind: FileKind::Directory, mode: 0o711, ..FileEntry::default() };
        let file = FileEntry {
            path: action.to_string(),
            mode: 0o444,
            size: input.len() as u64,
            ..FileEntry::default()
        };
        files.send(&FileRequest::Put(directory)).await?;
        files.send(&FileRequest::Put(file)).await?;
        for piece in input.chunks(SENT_AT_ONCE) {
            files.send_bytes(input.slice_ref(piece)).await?;
        }
        files.ask(&FileRequest::Flush).await
    };
    uploaded.await.context("cannot hand over its input")
}

pub async fn remove_input(guest: &Guest, action: &ActionId) {
    let removed = async {
        let mut files = open_directory(guest).await?;
        files.send(&FileRequest::Remove(action.to_string())).await?;
        files.ask(&FileRequest::Flush).await
    };
    if let Err(error) = removed.await {
        tracing::warn!("the input of {action} stays in the guest's {INPUT_DIRECTORY}: {error}");
    }
}

/// Listing a directory makes it the one that later changes apply to.
async fn open_directory(guest: &Guest) -> Result<Files> {
    let mut files = guest.files(Some("/".into())).await?;
    files.send(&FileRequest::List(INPUT_DIRECTORY.into())).await?;
    while files.entry().await?.is_some() {}
    Ok(files)
}
