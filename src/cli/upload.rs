//! Imports an image through the API: sends an archive's bytes, a directory as an archive, or a registry reference.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use crate::api::Client;
use crate::host::{self, files};
use crate::image::{ImportRequest, Source};
use crate::model::units::Size;
use crate::model::{Context, Error, ErrorKind, ImageImport, ImportedImage, Permission, Result};

const PIECE_BYTES: usize = 256 << 10;

pub async fn import(client: &Client, request: ImportRequest) -> Result<ImportedImage> {
    let ImportRequest { name, source, tag, replace, max_bytes } = request;
    let mut import = ImageImport { name, reference: None, tag, replace, max_size: Some(Size(max_bytes)) };
    // The orchestrator would hang up on the upload before its refusal could be read.
    let caller = client.caller().await?;
    if !caller.may_everywhere(Permission::Operate) {
        let message = format!(
            "an import needs the role operator in every namespace, which {} does not have",
            caller.name
        );
        return Err(Error::new(ErrorKind::Forbidden, message).safe("nothing was changed"));
    }
    match Source::parse(&source).with_context(|| format!("cannot import {}", source.display()))? {
        Source::Registry(reference) => {
            import.reference = Some(reference.to_string());
            client.import_image(&import, "".into()).await
        }
        Source::Archive(path) => {
            client.import_image(&import, body(tokio::fs::File::from(files::open(&path)?))).await
        }
        Source::StandardInput => client.import_image(&import, body(tokio::io::stdin())).await,
        Source::Directory(path) => import_directory(client, &import, path).await,
    }
}

fn body(source: impl AsyncRead + Send + 'static) -> reqwest::Body {
    reqwest::Body::wrap_stream(ReaderStream::with_capacity(source, PIECE_BYTES))
}

async fn import_directory(
    client: &Client,
    import: &ImageImport,
    directory: PathBuf,
) -> Result<ImportedImage> {
    let (reader, writer) = tokio::io::duplex(PIECE_BYTES);
    let mut writer = SyncIoBridge::new(writer);
    // The pipe stays open after a failure, so that the part which was sent never looks whole.
    let packing = host::blocking(move || Ok((pack(&directory, &mut writer), writer)));
    let importing = client.import_image(import, body(reader));
    let mut importing = std::pin::pin!(importing);
    let (packed, writer) = tokio::select! {
        imported = &mut importing => return imported,
        packed = packing => packed?,
    };
    match packed {
        // The orchestrator has stopped reading, and its answer says why.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
        Err(error) => {
            std::mem::forget(writer);
            return Err(Error::from(error).context("cannot read the directory").safe("no image was changed"));
        }
        Ok(()) => drop(writer),
    }
    importing.await
}

fn pack(directory: &Path, to: &mut impl Write) -> io::Result<()> {
    // Dropping a builder writes the end marker, which would make a failed archive look whole.
    let mut archive = std::mem::ManuallyDrop::new(tar::Builder::new(to));
    archive.follow_symlinks(false);
    archive.sparse(false);
    archive.append_dir_all(".", directory)?;
    archive.finish()
}
