//! Reads a root filesystem from a directory on the host, following no link out of it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use super::{ProgressReader, Rootfs};
use crate::image::rootfs::{Kind, Metadata};
use crate::model::{Context, Result};

/// The most that Linux allows for an attribute's value, or for a file's list of them.
const XATTR_BYTES: usize = 64 * 1024;

pub fn read(rootfs: &mut Rootfs, root: &Path) -> Result<()> {
    let root = fs::canonicalize(root)?;
    let device = root.metadata()?.dev();
    let mut walk = Walk { rootfs, device, first_names: HashMap::new(), buffer: vec![0; XATTR_BYTES] };
    let mut pending = vec![PathBuf::new()];
    while let Some(name) = pending.pop() {
        let path = root.join(&name);
        let children = walk.add(&path, name.as_os_str().as_bytes());
        let children = children.with_context(|| format!("cannot read {}", path.display()))?;
        pending.extend(children.iter().map(|child| name.join(child)));
    }
    Ok(())
}

struct Walk<'a, 'job> {
    rootfs: &'a mut Rootfs<'job>,
    device: u64,
    /// The first name seen for each file that has several, by device and inode.
    first_names: HashMap<(u64, u64), Vec<u8>>,
    buffer: Vec<u8>,
}

impl Walk<'_, '_> {
    /// Adds one file to the tree. For a directory, it returns the names inside.
    fn add(&mut self, path: &Path, name: &[u8]) -> Result<Vec<std::ffi::OsString>> {
        let found = fs::symlink_metadata(path)?;
        let file_type = found.file_type();
        let job = self.rootfs.job;
        let mut children = Vec::new();
        if file_type.is_socket() {
            return Ok(children);
        }
        if found.nlink() > 1 && !file_type.is_dir() {
            let first = self.first_names.entry((found.dev(), found.ino())).or_insert_with(|| name.into());
            if first != name {
                return self.rootfs.tree.link(name, first).map(|()| children);
            }
        }
        let kind = if file_type.is_dir() {
            // A chroot often has the host's /proc and /dev mounted in it.
            if found.dev() == self.device {
                children = fs::read_dir(path)?.map(|child| Ok(child?.file_name())).collect::<Result<_>>()?;
            } else {
                (job.warn)(&format!("{} is another filesystem, and was left empty", path.display()));
            }
            Kind::directory()
        } else if file_type.is_file() {
            let bytes = self.rootfs.bytes;
            self.rootfs.count_towards_limit(found.len())?;
            let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let inner = File::from(rustix::fs::open(path, flags, Mode::empty())?).take(found.len());
            Kind::File(self.rootfs.spool.add(ProgressReader {
                inner,
                job,
                step: "reading the directory",
                bytes,
            })?)
        } else if file_type.is_symlink() {
            Kind::Symlink(fs::read_link(path)?.into_os_string().into_vec())
        } else if file_type.is_fifo() {
            Kind::Fifo
        } else {
            let major = rustix::fs::major(found.rdev());
            let minor = rustix::fs::minor(found.rdev());
            Kind::Device { is_block: file_type.is_block_device(), major, minor }
        };
        let metadata = Metadata {
            mode: (found.mode() & 0o7777) as u16,
            uid: found.uid(),
            gid: found.gid(),
            mtime: found.mtime().clamp(0, u32::MAX.into()) as u32,
            xattrs: self.xattrs(path),
        };
        self.rootfs.tree.insert(name, metadata, kind)?;
        Ok(children)
    }

    fn xattrs(&mut self, path: &Path) -> Vec<(Vec<u8>, Vec<u8>)> {
        let length = rustix::fs::llistxattr(path, &mut self.buffer[..]).unwrap_or(0);
        let names = self.buffer[..length].to_vec();
        let values = names.split(|byte| *byte == 0).filter(|name| !name.is_empty()).filter_map(|name| {
            let length = rustix::fs::lgetxattr(path, name, &mut self.buffer[..]).ok()?;
            Some((name.to_vec(), self.buffer[..length].to_vec()))
        });
        let mut xattrs: Vec<_> = values.collect();
        xattrs.sort();
        xattrs
    }
}
