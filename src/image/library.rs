//! Images by name: the built-in one in the cache, and imported ones in the home.
//!
//! An imported image is `images/NAME.json` and the `images/NAME@DIGEST.squashfs` that it names. The
//! record is written last and removed first, so a crash leaves at most a file for the next change to sweep.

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
use crate::model::{Context, Error, ImageConfig, ImageInfo, Name, Result, Timestamp, text};

const VERSION: u32 = 1;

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
    fn info(self, name: Name) -> ImageInfo {
        let Self { digest, bytes, source, imported_at, config, .. } = self;
        let (digest, source, imported_at) = (Some(digest.to_string()), Some(source), Some(imported_at));
        ImageInfo { name, digest, bytes, source, imported_at, config }
    }
}

pub fn find(settings: &Settings, name: &Name) -> Result<Image> {
    if name.is_default() {
        let cache = Cache::new(settings);
        let blob = setup::default_image(&cache)
            .ok_or_else(|| Error::not_found("the default image has not been built").hint("torpor setup"))?;
        return Ok(Image { name: name.clone(), path: cache.path(&blob), digest: blob.digest });
    }
    let library = Library::new(settings);
    let Record { digest, bytes, .. } = library.read(name)?;
    let path = library.image_path(name, digest);
    match path.metadata().is_ok_and(|it| it.len() == bytes) {
        true => Ok(Image { name: name.clone(), path, digest }),
        false => Err(damaged(name, &format!("{} is missing or cut short", path.display()))),
    }
}

/// The default image, then the others by name. One whose record cannot be read is an error in its place.
pub fn list(settings: &Settings) -> Vec<Result<ImageInfo>> {
    let built = setup::default_image(&Cache::new(settings));
    let default = ImageInfo {
        name: Name::default(),
        digest: built.map(|it| it.digest.to_string()),
        bytes: built.map_or(0, |it| it.bytes),
        source: None,
        imported_at: None,
        config: ImageConfig::default(),
    };
    let library = Library::new(settings);
    let imported = library.names().into_iter().map(|name| Ok(library.read(&name)?.info(name)));
    [Ok(default)].into_iter().chain(imported).collect()
}

/// An imported image, if the name still stands for this one.
pub fn describe(settings: &Settings, name: &Name, digest: Digest) -> Option<ImageInfo> {
    Some(Library::new(settings).read(name).ok().filter(|it| it.digest == digest)?.info(name.clone()))
}

/// Lists another host's image here, unless the name is taken. `file` is its squashfs.
pub fn take_in(settings: &Settings, image: ImageInfo, file: &Path) -> Result<()> {
    let library = Library::new(settings);
    if library.check_name(&image.name, false).is_err() {
        return Ok(());
    }
    files::create_private_dir(&library.directory)?;
    let added =
        library.add(&image.name, &files::open(file)?, image.source.unwrap_or_default(), image.config, false);
    added.map(drop).with_context(|| format!("cannot list its image {}", image.name))
}

pub fn check_removable(settings: &Settings, name: &Name) -> Result<()> {
    let library = Library::new(settings);
    if name.is_default() {
        return Err(Error::conflict("cannot remove the image default: it is built in"));
    }
    library.record_path(name).exists().then_some(()).ok_or_else(|| library.unknown(name))
}

/// The caller knows the fleet, and has seen that no VM uses the image.
pub fn remove(settings: &Settings, name: &Name) -> Result<()> {
    check_removable(settings, name)?;
    let library = Library::new(settings);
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

pub(super) struct Library {
    pub directory: PathBuf,
}

impl Library {
    pub fn new(settings: &Settings) -> Self {
        Self { directory: settings.home.join("images") }
    }

    pub fn check_name(&self, name: &Name, replace: bool) -> Result<()> {
        if name.is_default() {
            Err(Error::conflict("that is the built-in image's name").hint("another name"))
        } else if !replace && self.record_path(name).exists() {
            Err(Error::conflict("an image has that name already").hint("another name, or --replace"))
        } else {
            Ok(())
        }
    }

    /// Gives a finished, nameless squashfs its name.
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
        let (digest, bytes) = (Digest::of_file(&nameless)?, image.metadata()?.len());
        let record = Record { version: VERSION, digest, bytes, source, imported_at: host::now(), config };

        let _lock = self.lock()?;
        self.check_name(name, replace)?;
        let (staged, path) = (self.directory.join(".staged"), self.image_path(name, digest));
        let published = stage(image, &nameless, &staged)
            .and_then(|()| files::rename(&staged, &path))
            .and_then(|()| files::sync(&self.directory))
            .and_then(|()| {
                files::write_atomically(&self.record_path(name), &serde_json::to_vec_pretty(&record)?)
            });
        files::discard(&staged);
        self.sweep(name, self.read(name).ok().map(|it| it.digest));
        published.map(|()| record.info(name.clone()))
    }

    fn record_path(&self, name: &Name) -> PathBuf {
        self.directory.join(format!("{name}.json"))
    }

    fn image_path(&self, name: &Name, digest: Digest) -> PathBuf {
        self.directory.join(format!("{name}@{digest}.squashfs"))
    }

    fn names(&self) -> Vec<Name> {
        let entries = files::entries(&self.directory).into_iter();
        let mut names: Vec<Name> =
            entries.filter_map(|(it, _)| it.strip_suffix(".json")?.parse().ok()).collect();
        names.sort();
        names
    }

    fn unknown(&self, name: &Name) -> Error {
        let names = self.names();
        let nearest = text::nearest(name.as_str(), names.iter().map(Name::as_str).chain(["default"]));
        Error::not_found(format!("there is no image named {name}"))
            .hint(nearest.map_or("torpor image ls".into(), |it| format!("{it}, or torpor image ls")))
    }

    fn read(&self, name: &Name) -> Result<Record> {
        let path = self.record_path(name);
        if !path.exists() {
            return Err(self.unknown(name));
        }
        let unreadable = |error: serde_json::Error| damaged(name, &format!("{}: {error}", path.display()));
        let record: serde_json::Value =
            serde_json::from_slice(&files::read_limited(&path, 64 * MIB)?).map_err(unreadable)?;
        if record["version"].as_u64().is_some_and(|it| it > VERSION.into()) {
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
        let current = current.map(|it| self.image_path(changed, it));
        for (file, path) in files::entries(&self.directory) {
            let owner = file.strip_suffix(".squashfs").and_then(|it| it.split_once('@')?.0.parse().ok());
            let is_stale = |owner: Name| owner == *changed || !self.record_path(&owner).exists();
            if owner.is_some_and(is_stale) && current.as_ref() != Some(&path) {
                files::discard(&path);
            }
        }
    }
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
        let (home, cache) = (directory.path().to_owned(), directory.path().join("cache"));
        let settings =
            Settings { home, cache, remote_socket: None, config: Default::default(), config_file: None };
        let (library, name) = (Library::new(&settings), "python".parse().unwrap());
        files::create_private_dir(&library.directory).unwrap();
        let mut image = tempfile::tempfile_in(&library.directory).unwrap();
        image.write_all(b"image").unwrap();
        library.add(&name, &image, "a.tar".into(), ImageConfig::default(), false).unwrap();

        let found = find(&settings, &name).unwrap();
        assert_eq!(found.digest, Digest::of_file(&found.path).unwrap());
        image.set_len(2).unwrap();
        assert!(find(&settings, &name).unwrap_err().message.contains("cut short"));
        remove(&settings, &name).unwrap();
        assert_eq!(files::entries(&library.directory), []);
        assert_eq!(find(&settings, &name).unwrap_err().message, "there is no image named python");
    }
}
