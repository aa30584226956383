//! The steps that every runtime takes before it can describe a new machine.

use std::path::PathBuf;
use std::sync::Arc;

use super::interface::{BaseImage, MachineRequest, Progress};
use crate::host::digest::Digest;
use crate::host::settings::Settings;
use crate::image::{self, BootFiles};
use crate::model::{Context, Result};
use crate::store::{Artifact, MountedImage};

/// The guests' kernel and initramfs. They are fetched and built if they are missing, with the default image.
pub async fn boot_files(settings: Arc<Settings>, progress: Progress<'_>) -> Result<BootFiles> {
    let (sender, mut lines) = tokio::sync::mpsc::unbounded_channel::<String>();
    let setup =
        tokio::task::spawn_blocking(move || image::setup(&settings, &|line| drop(sender.send(line.into()))));
    while let Some(line) = lines.recv().await {
        progress(&line);
    }
    setup.await?
}

/// Finds the base image and the mounted ones, and has `keep` copy those that the home does not keep yet.
pub fn keep_images(
    settings: &Settings,
    request: &MachineRequest,
    keep: impl Fn(Artifact, PathBuf) -> Result<Digest>,
) -> Result<(Digest, Vec<MountedImage>)> {
    let keep_image = |image: &BaseImage| match image {
        BaseImage::Kept(digest) => Ok(*digest),
        BaseImage::Named { namespace, name } => {
            let image = image::find(settings, namespace, name)?;
            keep(Artifact::BaseImage(image.digest), image.path)
        }
    };
    let base_image = keep_image(&request.image)?;
    let mut mounts = Vec::new();
    for (mount, image) in &request.mounts {
        let digest = keep_image(image).with_context(|| format!("cannot mount {mount}"))?;
        mounts.push(MountedImage { mount: mount.clone(), digest });
    }
    Ok((base_image, mounts))
}
