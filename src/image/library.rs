//! Images by name: the built-in one in the cache, and imported ones in the home.
//!
//! An imported image is `images/NAME.json` and the `images/NAME@DIGEST.squashfs` that it names. The
//! record is written last and removed first, so a crash leaves at most a file for the next change to sweep.
//!
//! Every namespace can use those. An image that belongs to one namespace has the same files in
//! `images/namespaces/NAMESPACE/`, and there its name is looked up first.

use std::fs::{File, Permissions};
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD};
use serde::{Deserialize, Serialize};

use super::cache::Cache;
use super::{Image, setup};
use crate::host::digest::Digest;
use crate::host::settings::Settings;
use crate::host::{self, files};
use crate::model::units::MIB;
use crate::model::{Context, Error, FullName, ImageConfig, ImageInfo, Name, Result, Timestamp, text};

const VERSION: u32 = 1;
const NAMESPACES: &str = "namespaces";

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    digest: Digest,
    bytes: u64,
    source: String,
    imported_at: Timestamp,
    config: ImageConfig,
}

impl Record {
    fn info(self, library: &Library, name: Name) -> ImageInfo {
        ImageInfo {
            name,
            namespace: library.owner.clone(),
            digest: Some(self.digest.to_string()),
            bytes: self.bytes,
            source: Some(self.source),
            imported_at: Some(self.imported_at),
            config: self.config,
        }
    }
}

/// The image that `name` stands for in a namespace.
pub fn find(settings: &Settings, namespace: &Name, name: &Name) -> Result<Image> {
    if name.is_default() {
        let cache = Cache::new(settings);
        let blob = setup::default_image(&cache)
            .ok_or_else(|| Error::not_found("the default image has not been built").hint("torpor setup"))?;
        return Ok(Image { name: name.clone(), path: cache.path(&blob), digest: blob.digest });
    }
    let library = Library::new(settings, owner(settings, namespace, name));
    let Record { digest, bytes, .. } = library.read(name)?;
    let path = library.image_path(name, digest);
    if !path.metadata().is_ok_and(|metadata| metadata.len() == bytes) {
        return Err(damaged(name, &format!("{} is missing or cut short", path.display())));
    }
    Ok(Image { name: name.clone(), path, digest })
}

/// `namespace`, if it has an image of its own by this name.
pub fn owner<'a>(settings: &Settings, namespace: &'a Name, name: &Name) -> Option<&'a Name> {
    Library::new(settings, Some(namespace)).has(name).then_some(namespace)
}

/// Lists the default image, the shared ones by name, and then each namespace's. An image whose record cannot
/// be read is listed as an error.
pub fn list(settings: &Settings) -> Vec<Result<ImageInfo>> {
    let built = setup::default_image(&Cache::new(settings));
    let default = ImageInfo {
        name: Name::default(),
        namespace: None,
        digest: built.map(|blob| blob.digest.to_string()),
        bytes: built.map_or(0, |blob| blob.bytes),
        source: None,
        imported_at: None,
        config: ImageConfig::default(),
    };
    let shared = Library::new(settings, None);
    let entries = files::entries(&shared.directory.join(NAMESPACES)).into_iter();
    let mut namespaces: Vec<Name> = entries.filter_map(|(name, _)| name.parse().ok()).collect();
    namespaces.sort();
    let mut listed = vec![Ok(default)];
    listed.extend(shared.list());
    for namespace in &namespaces {
        listed.extend(Library::new(settings, Some(namespace)).list());
    }
    listed
}

/// The size of the images that belong to a namespace.
pub fn bytes_owned_by(settings: &Settings, namespace: &Name) -> u64 {
    Library::new(settings, Some(namespace)).list().into_iter().flatten().map(|image| image.bytes).sum()
}

/// Describes an imported image, unless its name now stands for an image with another digest.
pub fn describe(settings: &Settings, namespace: &Name, name: &Name, digest: Digest) -> Option<ImageInfo> {
    let library = Library::new(settings, owner(settings, namespace, name));
    let record = library.read(name).ok()?;
    (record.digest == digest).then(|| record.info(&library, name.clone()))
}

/// Adds an image from another host to this home, unless its name is taken. `file` is its squashfs.
pub fn take_in(settings: &Settings, image: ImageInfo, file: &Path) -> Result<()> {
    let library = Library::new(settings, image.namespace.as_ref());
    if library.check_name(&image.name, false).is_err() {
        return Ok(());
    }
    files::create_private_dir(&library.directory)?;
    let added =
        library.add(&image.name, &files::open(file)?, image.source.unwrap_or_default(), image.config, false);
    added.map(drop).with_context(|| format!("cannot list its image {}", image.name))
}

/// Makes a namespace's image one that every namespace can use. A crash half-way leaves it in both places.
pub fn share(settings: &Settings, image: &FullName, replace: bool) -> Result<ImageInfo> {
    let FullName { namespace, name } = image;
    if owner(settings, namespace, name).is_none() {
        let message = format!("cannot share {image}: the namespace {namespace} has no image of that name");
        return Err(Error::not_found(message).hint("torpor image ls"));
    }
    move_to_shared(settings, namespace, name, replace).with_context(|| format!("cannot share {image}"))
}

fn move_to_shared(settings: &Settings, namespace: &Name, name: &Name, replace: bool) -> Result<ImageInfo> {
    let owned = Library::new(settings, Some(namespace));
    let Record { digest, source, config, .. } = owned.read(name)?;
    let file = files::open(&owned.image_path(name, digest))?;
    let shared = Library::new(settings, None).add(name, &file, source, config, replace)?;
    remove(settings, Some(namespace), name).map(|()| shared)
}

/// Fails unless a new image may take this name.
pub fn check_name(settings: &Settings, owner: Option<&Name>, name: &Name, replace: bool) -> Result<()> {
    Library::new(settings, owner).check_name(name, replace)
}

pub fn check_removable(settings: &Settings, owner: Option<&Name>, name: &Name) -> Result<()> {
    let library = Library::new(settings, owner);
    if name.is_default() {
        return Err(Error::conflict("cannot remove the image default: it is built in"));
    }
    if !library.has(name) {
        return Err(library.not_found_error(name));
    }
    Ok(())
}

/// Removes an imported image. The caller must have checked that no VM uses it.
pub fn remove(settings: &Settings, owner: Option<&Name>, name: &Name) -> Result<()> {
    check_removable(settings, owner, name)?;
    let library = Library::new(settings, owner);
    let _lock = library.lock()?;
    files::remove(&library.record_path(name))?;
    files::sync(&library.directory)?;
    library.sweep(name, None);
    Ok(())
}

fn damaged(name: &Name, cause: &str) -> Error {
    Error::damaged(format!("the image {name} is damaged: {cause}"))
        .hint(format!("torpor image import {name} SOURCE --replace"))
}

/// The shared images, or those of one namespace.
pub(super) struct Library {
    pub directory: PathBuf,
    owner: Option<Name>,
    shared_directory: PathBuf,
}

impl Library {
    pub fn new(settings: &Settings, owner: Option<&Name>) -> Self {
        let shared_directory = settings.home.join("images");
        let directory = match owner {
            Some(namespace) => shared_directory.join(NAMESPACES).join(namespace.as_str()),
            None => shared_directory.clone(),
        };
        Self { directory, owner: owner.cloned(), shared_directory }
    }

    pub fn check_name(&self, name: &Name, replace: bool) -> Result<()> {
        if name.is_default() {
            Err(Error::conflict("that is the built-in image's name").hint("another name"))
        } else if !replace && self.has(name) {
            Err(Error::conflict("an image has that name already").hint("another name, or --replace"))
        } else if !self.has(name) && self.shared_directory.join(record_name(name)).exists() {
            // The namespace would stop seeing the shared image, and each later version of it.
            Err(Error::conflict("a shared image has that name").hint("another name, or --share --replace"))
        } else {
            Ok(())
        }
    }

    fn has(&self, name: &Name) -> bool {
        self.record_path(name).exists()
    }

    fn list(&self) -> Vec<Result<ImageInfo>> {
        self.names().into_iter().map(|name| Ok(self.read(&name)?.info(self, name))).collect()
    }

    /// Adds a finished squashfs, which is still an unnamed temporary file, under `name`.
    pub fn add(
        &self,
        name: &Name,
        image: &File,
        source: String,
        config: ImageConfig,
        replace: bool,
    ) -> Result<ImageInfo> {
        image.set_permissions(Permissions::from_mode(0o444))?;
        image.sync_all()?;
        let nameless = PathBuf::from(format!("/proc/self/fd/{}", image.as_raw_fd()));
        let digest = Digest::of_file(&nameless)?;
        let bytes = image.metadata()?.len();
        let record = Record { version: VERSION, digest, bytes, source, imported_at: host::now(), config };

        let _lock = self.lock()?;
        self.check_name(name, replace)?;
        let staged = self.directory.join(".staged");
        let path = self.image_path(name, digest);
        let published = stage(image, &nameless, &staged)
            .and_then(|()| files::rename(&staged, &path))
            .and_then(|()| files::sync(&self.directory))
            .and_then(|()| {
                files::write_atomically(&self.record_path(name), &serde_json::to_vec_pretty(&record)?)
            });
        files::discard(&staged);
        self.sweep(name, self.read(name).ok().map(|current| current.digest));
        published.map(|()| record.info(self, name.clone()))
    }

    fn record_path(&self, name: &Name) -> PathBuf {
        self.directory.join(record_name(name))
    }

    fn image_path(&self, name: &Name, digest: Digest) -> PathBuf {
        self.directory.join(format!("{name}@{digest}.squashfs"))
    }

    fn names(&self) -> Vec<Name> {
        let entries = files::entries(&self.directory).into_iter();
        let mut names: Vec<Name> =
            entries.filter_map(|(file, _)| file.strip_suffix(".json")?.parse().ok()).collect();
        names.sort();
        names
    }

    fn not_found_error(&self, name: &Name) -> Error {
        let names = self.names();
        let nearest = text::nearest(name.as_str(), names.iter().map(Name::as_str).chain(["default"]));
        Error::not_found(format!("there is no image named {name}")).hint(
            nearest.map_or("torpor image ls".into(), |nearest| format!("{nearest}, or torpor image ls")),
        )
    }

    fn read(&self, name: &Name) -> Result<Record> {
        let path = self.record_path(name);
        if !path.exists() {
            return Err(self.not_found_error(name));
        }
        let unreadable = |error: serde_json::Error| damaged(name, &format!("{}: {error}", path.display()));
        let record: serde_json::Value =
            serde_json::from_slice(&files::read_limited(&path, 64 * MIB)?).map_err(unreadable)?;
        if record["version"].as_u64().is_some_and(|version| version > VERSION.into()) {
            return Err(
                Error::failed(format!("a newer Torpor imported the image {name}")).hint("upgrade Torpor")
            );
        }
        serde_json::from_value(record).map_err(unreadable)
    }

    fn lock(&self) -> Result<File> {
        let directory = files::open(&self.directory)?;
        directory.lock().with_context(|| format!("cannot lock {}", self.directory.display()))?;
        Ok(directory)
    }

    /// Removes `changed`'s files other than `current`, and files of names that have no record.
    fn sweep(&self, changed: &Name, current: Option<Digest>) {
        let current = current.map(|digest| self.image_path(changed, digest));
        for (file, path) in files::entries(&self.directory) {
            let owner = file.strip_suffix(".squashfs").and_then(|stem| stem.split_once('@')?.0.parse().ok());
            let is_stale = |owner: Name| owner == *changed || !self.record_path(&owner).exists();
            if owner.is_some_and(is_stale) && current.as_ref() != Some(&path) {
                files::discard(&path);
            }
        }
    }
}

fn record_name(name: &Name) -> String {
    format!("{name}.json")
}

fn stage(mut image: &File, nameless: &Path, staged: &Path) -> Result<()> {
    files::remove(staged)?;
    if rustix::fs::linkat(CWD, nameless, CWD, staged, AtFlags::SYMLINK_FOLLOW).is_err() {
        // Some filesystems cannot give a nameless file a name.
        let mut copy = files::create(staged)?;
        image.rewind()?;
        io::copy(&mut image, &mut copy)?;
        copy.sync_all()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn an_image_is_found_until_it_is_damaged_or_removed() {
        let directory = tempfile::tempdir().unwrap();
        let home = directory.path().to_owned();
        let cache = home.join("cache");
        let settings = Settings::for_test(home, cache);
        let library = Library::new(&settings, None);
        let team = "team".parse().unwrap();
        let name = "python".parse().unwrap();
        files::create_private_dir(&library.directory).unwrap();
        let mut image = tempfile::tempfile_in(&library.directory).unwrap();
        image.write_all(b"image").unwrap();
        library.add(&name, &image, "a.tar".into(), ImageConfig::default(), false).unwrap();

        let found = find(&settings, &team, &name).unwrap();
        assert_eq!(found.digest, Digest::of_file(&found.path).unwrap());
        image.set_len(2).unwrap();
        assert!(find(&settings, &team, &name).unwrap_err().message.contains("cut short"));
        remove(&settings, None, &name).unwrap();
        assert_eq!(files::entries(&library.directory), []);
        assert_eq!(find(&settings, &team, &name).unwrap_err().message, "there is no image named python");
    }
}
