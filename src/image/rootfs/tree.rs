//! The names in a root filesystem, changed layer by layer as a container runtime changes them.

use std::collections::BTreeMap;

use super::Extent;
use crate::model::units::{MIB, Size};
use crate::model::{Error, Result, text};

const MAX_ENTRIES: usize = 2_000_000;
/// The limit on names, link targets and extended attributes together, because they are held in memory.
const MAX_TEXT_BYTES: u64 = 256 * MIB;
const MAX_DEPTH: usize = 256;
// Linux's own limits.
const MAX_PATH: usize = 4095;
const MAX_NAME: usize = 255;
const MAX_SYMLINKS: usize = 40;

/// An index into the tree's inodes.
pub(super) type InodeId = usize;
pub(super) const ROOT: InodeId = 0;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Metadata {
    /// Permissions, with the setuid, setgid and sticky bits.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub mtime: u32,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Metadata {
    pub fn owned_by_root(mode: u16) -> Self {
        Self { mode, ..Self::default() }
    }
}

#[derive(Debug)]
pub enum Kind {
    Directory(BTreeMap<Box<[u8]>, Entry>),
    File(Extent),
    Symlink(Vec<u8>),
    Device { is_block: bool, major: u32, minor: u32 },
    Fifo,
}

impl Kind {
    pub fn directory() -> Self {
        Self::Directory(BTreeMap::new())
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Entry {
    pub(super) inode: InodeId,
    /// The last layer that touched this entry. A whiteout hides only what earlier layers left.
    layer: u32,
}

pub(super) struct Inode {
    pub metadata: Metadata,
    pub kind: Kind,
}

pub struct Tree {
    pub(super) inodes: Vec<Inode>,
    layer: u32,
    entries: usize,
    text_bytes: u64,
}

impl Default for Tree {
    fn default() -> Self {
        let root = Inode { metadata: Metadata::owned_by_root(0o755), kind: Kind::directory() };
        Self { inodes: vec![root], layer: 0, entries: 0, text_bytes: 0 }
    }
}

fn invalid_path(path: &[u8], cause: &str) -> Error {
    Error::invalid(format!("{} {cause}", text::quote(&String::from_utf8_lossy(path))))
}

fn split(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

/// The names along an entry's path. A leading slash means the image's root, as it does to Docker.
fn components(path: &[u8]) -> Result<Vec<&[u8]>> {
    if path.len() > MAX_PATH || path.contains(&0) {
        return Err(invalid_path(path, "is not a path that Linux can hold"));
    }
    let mut names = Vec::new();
    for name in split(path) {
        match name {
            b".." => drop(names.pop().ok_or_else(|| invalid_path(path, "escapes the root filesystem"))?),
            name => names.push(name),
        }
    }
    Ok(names)
}

impl Tree {
    pub fn begin_layer(&mut self) {
        self.layer += 1;
    }

    /// Replaces what is at `path`, except that a directory over a directory keeps its contents.
    pub fn insert(&mut self, path: &[u8], metadata: Metadata, kind: Kind) -> Result<()> {
        let mut text = metadata.xattrs.iter().map(|(name, value)| 64 + name.len() + value.len()).sum();
        if let Kind::Symlink(target) = &kind {
            if target.is_empty() || target.len() > MAX_PATH || target.contains(&0) {
                return Err(invalid_path(path, "is a link to a path that Linux cannot hold"));
            }
            text += target.len();
        }
        self.count_towards_limits(0, text)?;
        let is_directory = matches!(kind, Kind::Directory(_));
        let Some((parent, name)) = self.make_parents(path)? else {
            if !is_directory {
                return Err(invalid_path(path, "is the root, and not a directory"));
            }
            self.inodes[ROOT].metadata = metadata;
            return Ok(());
        };
        let inode = match self.child(parent, name) {
            Some(old) if is_directory && matches!(self.inodes[old].kind, Kind::Directory(_)) => {
                self.inodes[old].metadata = metadata;
                old
            }
            _ => self.add_inode(metadata, kind),
        };
        self.attach(parent, name, inode)
    }

    /// Gives the file at `target` a second name.
    pub fn link(&mut self, path: &[u8], target: &[u8]) -> Result<()> {
        let found = self.make_parents(target)?.and_then(|(parent, name)| self.child(parent, name));
        let inode = found
            .filter(|inode| !matches!(self.inodes[*inode].kind, Kind::Directory(_)))
            .ok_or_else(|| {
                let target = text::quote(&String::from_utf8_lossy(target));
                invalid_path(path, &format!("is a hard link to {target}, which is not a file in the image"))
            })?;
        let (parent, name) = self.make_parents(path)?.ok_or_else(|| invalid_path(path, "is the root"))?;
        self.attach(parent, name, inode)
    }

    /// Hides what earlier layers left at `path`.
    pub fn white_out(&mut self, path: &[u8]) -> Result<()> {
        let (parent, name) = self.make_parents(path)?.ok_or_else(|| invalid_path(path, "is the root"))?;
        let layer = self.layer;
        if let Kind::Directory(entries) = &mut self.inodes[parent].kind {
            match entries.get(name).copied() {
                Some(entry) if entry.layer == layer => self.drop_earlier_layers(entry.inode),
                _ => drop(entries.remove(name)),
            }
        }
        Ok(())
    }

    /// Hides what earlier layers left inside the directory at `path`.
    pub fn make_opaque(&mut self, path: &[u8]) -> Result<()> {
        let directory = self.make_directories(path, &components(path)?)?;
        self.drop_earlier_layers(directory);
        Ok(())
    }

    /// Makes a directory and its parents, where they are missing.
    pub fn make_directory(&mut self, path: &[u8]) -> Result<()> {
        self.make_directories(path, &components(path)?).map(drop)
    }

    /// The contents of the regular file that `path` leads to.
    pub fn file(&self, path: &[u8]) -> Option<Extent> {
        match self.inodes[self.resolve(path)?].kind {
            Kind::File(extent) => Some(extent),
            _ => None,
        }
    }

    /// Gives the regular file that `path` leads to other contents, under all of its names.
    pub fn set_contents(&mut self, path: &[u8], contents: Extent) {
        if let Some(inode) = self.resolve(path)
            && let Kind::File(extent) = &mut self.inodes[inode].kind
        {
            *extent = contents;
        }
    }

    /// Removes the entries of a directory whose names are `unwanted`, if there is such a directory.
    pub fn remove_from(&mut self, directory: &[u8], is_unwanted: impl Fn(&[u8]) -> bool) {
        if let Some(inode) = self.resolve(directory)
            && let Kind::Directory(entries) = &mut self.inodes[inode].kind
        {
            entries.retain(|name, _| !is_unwanted(name));
        }
    }

    /// Removes every symbolic link whose target is written exactly as one of these.
    pub fn remove_links_to(&mut self, targets: &[&str]) {
        let is_unwanted = |inode: &Inode| match &inode.kind {
            Kind::Symlink(target) => targets.iter().any(|unwanted| unwanted.as_bytes() == target),
            _ => false,
        };
        let unwanted: Vec<bool> = self.inodes.iter().map(is_unwanted).collect();
        for inode in &mut self.inodes {
            if let Kind::Directory(entries) = &mut inode.kind {
                entries.retain(|_, entry| !unwanted[entry.inode]);
            }
        }
    }

    /// What `path` leads to, through any symbolic links.
    fn resolve(&self, path: &[u8]) -> Option<InodeId> {
        let mut pending: Vec<&[u8]> = split(path).rev().collect();
        let mut walked = Vec::new();
        let mut symlinks = 0;
        while let Some(name) = pending.pop() {
            if name == b".." {
                walked.pop();
                continue;
            }
            let inode = self.child(walked.last().copied().unwrap_or(ROOT), name)?;
            match &self.inodes[inode].kind {
                Kind::Symlink(target) if symlinks < MAX_SYMLINKS => {
                    symlinks += 1;
                    if target.starts_with(b"/") {
                        walked.clear();
                    }
                    pending.extend(split(target).rev());
                }
                _ => walked.push(inode),
            }
        }
        Some(walked.last().copied().unwrap_or(ROOT))
    }

    pub fn is_empty(&self) -> bool {
        self.entries == 0
    }

    fn drop_earlier_layers(&mut self, directory: InodeId) {
        let mut pending = vec![directory];
        while let Some(inode) = pending.pop() {
            if let Kind::Directory(entries) = &mut self.inodes[inode].kind {
                entries.retain(|_, entry| entry.layer == self.layer);
                pending.extend(entries.values().map(|entry| entry.inode));
            }
        }
    }

    /// Makes the directory that holds `path`, and returns it with the path's last name. The root has neither.
    fn make_parents<'a>(&mut self, path: &'a [u8]) -> Result<Option<(InodeId, &'a [u8])>> {
        let names = components(path)?;
        let Some((name, parents)) = names.split_last() else { return Ok(None) };
        Ok(Some((self.make_directories(path, parents)?, name)))
    }

    /// Follows `names` and makes any directory that is missing. Symbolic links are followed as the guest's
    /// kernel would follow them, so they cannot lead above the root.
    fn make_directories(&mut self, path: &[u8], names: &[&[u8]]) -> Result<InodeId> {
        let mut pending: Vec<Vec<u8>> = names.iter().rev().map(|name| name.to_vec()).collect();
        let mut walked = Vec::new();
        let mut symlinks = 0;
        while let Some(name) = pending.pop() {
            if name == b".." {
                walked.pop();
                continue;
            }
            if walked.len() >= MAX_DEPTH {
                return Err(invalid_path(path, &format!("is more than {MAX_DEPTH} directories deep")));
            }
            let parent = walked.last().copied().unwrap_or(ROOT);
            let inode = (self.child(parent, &name))
                .unwrap_or_else(|| self.add_inode(Metadata::owned_by_root(0o755), Kind::directory()));
            match &self.inodes[inode].kind {
                Kind::Directory(_) => {
                    self.attach(parent, &name, inode)?;
                    walked.push(inode);
                }
                Kind::Symlink(target) if symlinks < MAX_SYMLINKS => {
                    symlinks += 1;
                    if target.starts_with(b"/") {
                        walked.clear();
                    }
                    pending.extend(split(target).rev().map(<[u8]>::to_vec));
                }
                Kind::Symlink(_) => return Err(invalid_path(path, "leads through a loop of symbolic links")),
                _ => return Err(invalid_path(path, "is inside something that is not a directory")),
            }
        }
        Ok(walked.last().copied().unwrap_or(ROOT))
    }

    fn child(&self, directory: InodeId, name: &[u8]) -> Option<InodeId> {
        match &self.inodes[directory].kind {
            Kind::Directory(entries) => entries.get(name).map(|entry| entry.inode),
            _ => None,
        }
    }

    fn add_inode(&mut self, metadata: Metadata, kind: Kind) -> InodeId {
        self.inodes.push(Inode { metadata, kind });
        self.inodes.len() - 1
    }

    fn attach(&mut self, directory: InodeId, name: &[u8], inode: InodeId) -> Result<()> {
        if name.len() > MAX_NAME {
            return Err(invalid_path(name, &format!("is a name of more than {MAX_NAME} bytes")));
        }
        let Kind::Directory(entries) = &mut self.inodes[directory].kind else { return Ok(()) };
        match entries.insert(name.into(), Entry { inode, layer: self.layer }) {
            Some(old) if old.inode == inode => Ok(()),
            _ => self.count_towards_limits(1, name.len()),
        }
    }

    fn count_towards_limits(&mut self, entries: usize, text_bytes: usize) -> Result<()> {
        self.entries += entries;
        self.text_bytes += text_bytes as u64;
        if self.entries > MAX_ENTRIES {
            Err(Error::invalid(format!("it has more than the limit of {MAX_ENTRIES} entries")))
        } else if self.text_bytes > MAX_TEXT_BYTES {
            Err(Error::invalid(format!(
                "its names and attributes pass the limit of {}",
                Size(MAX_TEXT_BYTES)
            )))
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::image::rootfs::{Spool, squashfs};

    fn file() -> Kind {
        Kind::File(Extent { offset: 0, length: 0 })
    }

    #[test]
    fn a_tree_refuses_to_pass_its_limits() {
        let add = |tree: &mut Tree, path: &str| tree.insert(path.as_bytes(), Metadata::default(), file());
        let mut tree = Tree { entries: MAX_ENTRIES - 1, ..Tree::default() };
        add(&mut tree, "last").unwrap();
        assert!(add(&mut tree, "more").unwrap_err().message.contains("2000000 entries"));
        for (path, cause) in [("a/".repeat(300), "directories deep"), ("a".repeat(256), "255 bytes")] {
            assert!(add(&mut Tree::default(), &path).unwrap_err().message.contains(cause));
        }
    }

    proptest! {
        #![proptest_config(crate::model::seeded(128))]

        #[test]
        fn any_changes_leave_a_tree_that_another_reader_can_read(
            changes in prop::collection::vec((0..7, "(a|b|\\.\\.|/){1,2}(/[ab]){0,2}", "[ab./]{1,5}"), 0..24),
        ) {
            let mut tree = Tree::default();
            for (change, path, target) in changes {
                let path = path.as_bytes();
                let metadata = Metadata::default();
                let _ = match change {
                    0 => tree.insert(path, metadata, file()),
                    1 => tree.insert(path, metadata, Kind::directory()),
                    2 => tree.insert(path, metadata, Kind::Symlink(target.into())),
                    3 => tree.link(path, target.as_bytes()),
                    4 => tree.white_out(path),
                    5 => tree.make_opaque(path),
                    _ => {
                        tree.begin_layer();
                        continue;
                    }
                };
            }
            let output = tempfile::tempfile().unwrap();
            squashfs::write(&tree, &Spool::new(&std::env::temp_dir()).unwrap(), &output, &|_| {}).unwrap();
            std::io::Seek::rewind(&mut &output).unwrap();
            let read = backhand::FilesystemReader::from_reader(std::io::BufReader::new(output)).unwrap();
            for node in read.files().filter(|node| !matches!(node.inner, backhand::InnerNode::Symlink(_))) {
                let is_file = matches!(node.inner, backhand::InnerNode::File(_));
                prop_assert_eq!(tree.file(node.fullpath.as_os_str().as_encoded_bytes()).is_some(), is_file);
            }
        }
    }
}
