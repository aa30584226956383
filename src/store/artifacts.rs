//! The home's own copies of base images and VMM binaries, by digest.
//!
//! A snapshot can sleep for a year; the cache and the installed VMM will not stay the same that long.

use std::collections::HashSet;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::host::digest::Digest;
use crate::host::failpoint::failpoint;
use crate::host::{files, sparse};
use crate::model::{Backend, Context, Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Artifact {
    /// An image, whether a machine boots it or mounts it.
    BaseImage(Digest),
    /// A machine's images and its agent in one filesystem, for a backend that cannot read the images.
    RootFilesystem(Digest),
    /// A VMM's binary, which is kept under the name of its backend.
    Vmm(Backend, Digest),
}

impl Artifact {
    pub fn digest(self) -> Digest {
        let (Self::BaseImage(digest) | Self::RootFilesystem(digest) | Self::Vmm(_, digest)) = self;
        digest
    }
}

pub struct Artifacts {
    root: PathBuf,
    writing: Mutex<()>,
}

impl Artifacts {
    pub fn open(root: &Path) -> Result<Self> {
        files::create_private_dir(root)?;
        Ok(Self { root: root.into(), writing: Mutex::default() })
    }

    pub fn path(&self, artifact: Artifact) -> PathBuf {
        self.root.join(artifact.digest().to_string()).join(match artifact {
            Artifact::BaseImage(_) => "base.squashfs",
            Artifact::RootFilesystem(_) => "root.erofs",
            Artifact::Vmm(backend, _) => backend.as_str(),
        })
    }

    /// Waits for a `retain` under way, so that a file which is needed from now on stays.
    pub fn has(&self, artifact: Artifact) -> bool {
        let _writing = self.writing.lock();
        self.path(artifact).exists()
    }

    /// Keeps a durable copy of `source`, unless there is one.
    pub fn keep(&self, artifact: Artifact, source: &Path) -> Result<()> {
        let _writing = self.writing.lock();
        let path = self.path(artifact);
        if path.exists() {
            return Ok(());
        }
        let directory = self.root.join(artifact.digest().to_string());
        let partial = directory.join("partial");
        files::create_private_dir(&directory)?;
        sparse::copy(source, &partial)?;
        if Digest::of_file(&partial)? != artifact.digest() {
            files::discard(&directory);
            return Err(Error::damaged(format!("{} does not match its digest", source.display()))
                .hint("delete it, then run torpor setup or import the image again"));
        }
        std::fs::set_permissions(&partial, Permissions::from_mode(0o500))
            .context("cannot protect the copy")?;
        files::sync(&partial)?;
        failpoint("artifact.copied")?;
        files::rename(&partial, &path)?;
        files::sync(&directory)?;
        files::sync(&self.root)
    }

    pub fn verify(&self, artifact: Artifact) -> Result<()> {
        let path = self.path(artifact);
        if Digest::of_file(&path)? != artifact.digest() {
            return Err(Error::damaged(format!("{} does not match its digest", path.display())));
        }
        Ok(())
    }

    /// Deletes those that `needed` does not list. It is asked while nothing can be added.
    pub fn retain(&self, needed: impl FnOnce() -> Option<HashSet<Artifact>>) {
        let _writing = self.writing.lock();
        let Some(needed) = needed() else { return };
        let needed: HashSet<Digest> = needed.into_iter().map(Artifact::digest).collect();
        for (name, path) in files::entries(&self.root) {
            if name.parse().is_ok_and(|digest| !needed.contains(&digest)) {
                files::discard(&path);
            }
        }
    }
}
