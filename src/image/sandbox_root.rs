//! The first root filesystem of a guest that has no kernel to mount its images with.
//!
//! It holds the agent as `init`, the image in `base`, and each mounted image in `mounts`, by its number.

use std::collections::HashMap;
use std::fs::File;
use std::io::BufReader;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use backhand::{FilesystemReader, InnerNode, NodeHeader, SquashfsFileReader};
use rustix::fs::FileType;

use super::boot::initramfs;
use super::rootfs::Metadata;
use super::rootfs::erofs::{InodeId, Writer};
use crate::host::digest::Digest;
use crate::host::files;
use crate::model::{Context, Error, Result};

/// Rises when the same inputs come to give other bytes.
const REVISION: u32 = 1;
const MOUNT_POINTS: [&str; 6] = ["dev", "disk", "overlay", "proc", "sys", "tmp"];
/// An import adds this directory to every image. It is no part of a mounted image's data.
const CONFIG_DIRECTORY: &str = "/.torpor";

pub struct SandboxRoot {
    agent: Vec<u8>,
}

impl SandboxRoot {
    pub fn with_current_agent() -> Result<Self> {
        Ok(Self { agent: initramfs::read_agent(&initramfs::find_agent()?)? })
    }

    /// Names what `write` would make of the images that have these digests.
    pub fn key(&self, base: Digest, mounts: &[Digest]) -> Digest {
        let mounts = Vec::from_iter(mounts.iter().map(Digest::to_string)).join(" ");
        Digest::of(format!("{REVISION} {} {base} {mounts}", Digest::of(&self.agent)).as_bytes())
    }

    pub fn write(&self, base: &Path, mounts: &[PathBuf], output: &File) -> Result<()> {
        let mut writer = Writer::new(output);
        let plain = || Metadata::owned_by_root(0o755);
        let agent = writer.add_with_contents(FileType::RegularFile, plain(), &self.agent[..])?;
        writer.link(InodeId::ROOT, b"init", agent);
        for name in MOUNT_POINTS {
            writer.make_directory(InodeId::ROOT, name.as_bytes(), plain());
        }
        copy_image(&mut writer, base, InodeId::ROOT, "base", None)?;
        let directory = writer.make_directory(InodeId::ROOT, b"mounts", plain());
        for (number, image) in mounts.iter().enumerate() {
            copy_image(&mut writer, image, directory, &number.to_string(), Some(CONFIG_DIRECTORY))?;
        }
        Ok(writer.finish()?)
    }
}

/// Makes the directory `name` in `parent` hold all of an image but for `left_out`.
fn copy_image(
    writer: &mut Writer,
    path: &Path,
    parent: InodeId,
    name: &str,
    left_out: Option<&str>,
) -> Result<()> {
    let image = FilesystemReader::from_reader(BufReader::new(files::open(path)?))
        .map_err(|error| Error::damaged(format!("cannot read {}: {error}", path.display())))?;
    let mut directories: HashMap<&Path, InodeId> = HashMap::new();
    let mut hard_links = HashMap::new();
    // A directory comes before what it holds.
    for node in image.files().filter(|node| left_out.is_none_or(|path| !node.fullpath.starts_with(path))) {
        let NodeHeader { permissions: mode, uid, gid, mtime } = node.header;
        let metadata = Metadata { mode, uid, gid, mtime, xattrs: Vec::new() };
        let (parent, name) = match node.fullpath.parent().zip(node.fullpath.file_name()) {
            Some((directory, name)) => {
                let directory = directories
                    .get(directory)
                    .ok_or_else(|| Error::damaged("an image's directories are out of order"))?;
                (*directory, name.as_bytes())
            }
            None => (parent, name.as_bytes()),
        };
        let inode = match &node.inner {
            InnerNode::Dir(_) => {
                directories.insert(&node.fullpath, writer.make_directory(parent, name, metadata));
                continue;
            }
            InnerNode::File(file) => match hard_links.get(&shared_place(file)) {
                Some(inode) => *inode,
                None => {
                    let added =
                        writer.add_with_contents(FileType::RegularFile, metadata, image.file(file).reader());
                    let inode =
                        added.with_context(|| format!("cannot copy the files of {}", path.display()))?;
                    hard_links.extend(shared_place(file).map(|place| (Some(place), inode)));
                    inode
                }
            },
            InnerNode::Symlink(link) => {
                writer.add_with_contents(FileType::Symlink, metadata, link.link.as_os_str().as_bytes())?
            }
            InnerNode::CharacterDevice(device) => {
                writer.add_special(FileType::CharacterDevice, metadata, device.device_number)
            }
            InnerNode::BlockDevice(device) => {
                writer.add_special(FileType::BlockDevice, metadata, device.device_number)
            }
            InnerNode::NamedPipe => writer.add_special(FileType::Fifo, metadata, 0),
            InnerNode::Socket => writer.add_special(FileType::Socket, metadata, 0),
        };
        writer.link(parent, name, inode);
    }
    Ok(())
}

/// Where the data of a file with several names starts, which is all that tells its names from copies. Files
/// without data can start at the same place, so each of their names gets an inode of its own.
fn shared_place(file: &SquashfsFileReader) -> Option<(u64, u32, u32)> {
    match file {
        SquashfsFileReader::Extended(file) if file.link_count > 1 && file.file_size > file.sparse => {
            Some((file.blocks_start, file.frag_index, file.block_offset))
        }
        _ => None,
    }
}
