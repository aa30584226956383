//! `mount.overlay`, which lets an overlay have its upper directory on `/`.
//!
//! Linux refuses that, because `/` is an overlay itself. The disk under it is not, so the upper and work
//! directories are mounted directly (see `direct`), and the kernel is given their places on the disk.

use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Output};

use rustix::mount::{MountFlags, UnmountFlags};

use super::{direct, find_disk};
use crate::user::DEFAULT_PATH;
use crate::{Doing, say};

/// `arguments` are those that `mount` gives any helper: the source, the target and `-o OPTIONS` among them.
pub fn mount(arguments: &[OsString]) -> io::Result<ExitCode> {
    let mut output = run_mount(arguments)?;
    if !output.status.success() {
        match mount_from_disk(arguments) {
            Ok(Some(second_try)) => output = second_try,
            Ok(None) => {}
            Err(error) => say(error),
        }
    }
    let _ = io::stdout().write_all(&output.stdout);
    let _ = io::stderr().write_all(&output.stderr);
    Ok(ExitCode::from(output.status.code().unwrap_or(1) as u8))
}

/// Runs the image's `mount`, which `-i` keeps from calling this helper again.
fn run_mount(arguments: &[OsString]) -> io::Result<Output> {
    let mut mount = Command::new("mount");
    mount.env("PATH", DEFAULT_PATH).args(["-i", "-t", "overlay"]).args(arguments);
    mount.output().doing("cannot run mount")
}

/// Returns `None` if the overlay has no upper directory, so that this cannot be why it failed.
fn mount_from_disk(arguments: &[OsString]) -> io::Result<Option<Output>> {
    let Some(position) = arguments.iter().position(|word| word == "-o") else { return Ok(None) };
    let options = arguments.get(position + 1).and_then(|options| options.to_str());
    let Some(options) = options.filter(|options| options.contains("upperdir=")) else { return Ok(None) };
    let mut disk = Disk::mount()?;
    let mut new_options = Vec::new();
    for option in options.split(',') {
        new_options.push(match option.split_once('=') {
            Some((name @ ("upperdir" | "workdir"), directory)) => {
                let place = disk.place_of(Path::new(directory));
                format!("{name}={}", place.doing(format_args!("cannot use {directory} as {name}"))?.display())
            }
            _ => option.into(),
        });
    }
    let mut arguments = arguments.to_vec();
    arguments[position + 1] = new_options.join(",").into();
    let output = run_mount(&arguments)?;
    if output.status.success() {
        disk.mounted_directly.clear();
    }
    Ok(Some(output))
}

/// A mount of the whole disk, since the kernel wants both directories on one mount. Dropping it undoes it.
struct Disk {
    path: PathBuf,
    /// These are unmounted with it.
    mounted_directly: Vec<PathBuf>,
}

impl Disk {
    fn mount() -> io::Result<Self> {
        let path = PathBuf::from(format!("/run/torpor/disk-{}", std::process::id()));
        DirBuilder::new().mode(0o700).create(&path).doing("cannot reach the disk")?;
        let disk = Self { path, mounted_directly: Vec::new() };
        let device = format!("/dev/{}", find_disk(false)?);
        rustix::mount::mount(device, &disk.path, "ext4", MountFlags::NOATIME, None)
            .doing("cannot reach the disk")?;
        Ok(disk)
    }

    /// Where a directory is on the disk. The root's overlay would not notice changes that are made there,
    /// so the directory is mounted directly from now on.
    fn place_of(&mut self, directory: &Path) -> io::Result<PathBuf> {
        if direct::is_on_root_overlay(directory)? {
            direct::mount_directly(directory, &self.path)?;
            self.mounted_directly.push(directory.into());
        }
        // The working directory may be under the new mount, and a relative path would then miss it.
        let seen = directory.canonicalize()?.metadata()?;
        let place = direct::place_on_disk(directory, &self.path)?;
        if !place.metadata().is_ok_and(|found| found.dev() == seen.dev() && found.ino() == seen.ino()) {
            return Err(io::Error::other("it is not on the VM's disk"));
        }
        Ok(place)
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        for path in self.mounted_directly.iter().chain([&self.path]) {
            let _ = rustix::mount::unmount(path, UnmountFlags::DETACH);
        }
        let _ = fs::remove_dir(&self.path);
    }
}
