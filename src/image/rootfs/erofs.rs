//! Writes an EROFS filesystem in its plainest form, which is the only image format that gVisor reads.
//!
//! Contents are in whole blocks and not compressed, so they can be mapped. The directories and the table of
//! inodes come last. There are no extended attributes, because gVisor refuses an inode that has any.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use rustix::fs::FileType;

use super::Metadata;
use crate::host::sparse::is_zero;

const BLOCK: usize = 4096;
const BUFFER: usize = 64 * BLOCK;
const SUPERBLOCK_OFFSET: u64 = 1024;
const MAGIC: u32 = 0xe0f5_e1e2;
/// An inode of 64 bytes, whose contents are in consecutive blocks.
const EXTENDED_AND_PLAIN: u16 = 1;
const INODE_BYTES: usize = 64;
/// An inode's number is its offset in the table, in units of this size.
const SLOT_BYTES: usize = 32;
const ENTRY_BYTES: usize = 12;

/// An index into the writer's inodes.
#[derive(Debug, Clone, Copy)]
pub struct InodeId(usize);

impl InodeId {
    pub const ROOT: Self = Self(0);

    /// The table's first place stays empty, because programs skip a directory entry with the number zero.
    fn number(self) -> u64 {
        ((self.0 + 1) * INODE_BYTES / SLOT_BYTES) as u64
    }
}

struct Inode {
    kind: FileType,
    metadata: Metadata,
    links: u32,
    size: u64,
    /// Its first block, or the number of a device.
    place: u32,
    entries: BTreeMap<Vec<u8>, InodeId>,
}

pub struct Writer<'a> {
    output: &'a File,
    inodes: Vec<Inode>,
    /// Where the next contents go.
    end: u64,
    buffer: Vec<u8>,
}

impl<'a> Writer<'a> {
    /// `output` must be empty.
    pub fn new(output: &'a File) -> Self {
        let mut writer = Self { output, inodes: Vec::new(), end: BLOCK as u64, buffer: Vec::new() };
        let root = writer.add_special(FileType::Directory, Metadata::owned_by_root(0o755), 0);
        writer.link(root, b".", root);
        writer.link(root, b"..", root);
        writer
    }

    pub fn make_directory(&mut self, parent: InodeId, name: &[u8], metadata: Metadata) -> InodeId {
        let directory = self.add_special(FileType::Directory, metadata, 0);
        self.link(parent, name, directory);
        self.link(directory, b".", directory);
        self.link(directory, b"..", parent);
        directory
    }

    /// Adds a file or a symbolic link, which has no name until `link` gives it one.
    pub fn add_with_contents(
        &mut self,
        kind: FileType,
        metadata: Metadata,
        contents: impl Read,
    ) -> io::Result<InodeId> {
        let inode = self.add_special(kind, metadata, 0);
        self.write_contents(inode, contents)?;
        Ok(inode)
    }

    /// The same for a device, a pipe or a socket.
    pub fn add_special(&mut self, kind: FileType, metadata: Metadata, device: u32) -> InodeId {
        self.inodes.push(Inode {
            kind,
            metadata,
            links: 0,
            size: 0,
            place: device,
            entries: BTreeMap::new(),
        });
        InodeId(self.inodes.len() - 1)
    }

    pub fn link(&mut self, directory: InodeId, name: &[u8], inode: InodeId) {
        self.inodes[directory.0].entries.insert(name.into(), inode);
        self.inodes[inode.0].links += 1;
    }

    fn next_block(&self) -> io::Result<u32> {
        u32::try_from(self.end / BLOCK as u64).map_err(|_| io::ErrorKind::FileTooLarge.into())
    }

    /// Runs of zeros are not written, so they stay holes.
    fn write_contents(&mut self, inode: InodeId, mut contents: impl Read) -> io::Result<()> {
        let mut size = 0;
        loop {
            self.buffer.clear();
            if (&mut contents).take(BUFFER as u64).read_to_end(&mut self.buffer)? == 0 {
                break;
            }
            if !is_zero(&self.buffer) {
                self.output.write_all_at(&self.buffer, self.end + size)?;
            }
            size += self.buffer.len() as u64;
        }
        self.inodes[inode.0].place = self.next_block()?;
        self.inodes[inode.0].size = size;
        self.end += size.next_multiple_of(BLOCK as u64);
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        for index in 0..self.inodes.len() {
            if self.inodes[index].kind == FileType::Directory {
                let listing = self.listing(&self.inodes[index].entries);
                self.write_contents(InodeId(index), &listing[..])?;
            }
        }
        let table_block = self.next_block()?;
        let mut table = vec![0; INODE_BYTES];
        for (index, Inode { kind, metadata, links, size, place, .. }) in self.inodes.iter().enumerate() {
            put!(
                table,
                EXTENDED_AND_PLAIN,
                0u16,
                kind.as_raw_mode() as u16 | metadata.mode,
                0u16,
                size,
                place
            );
            put!(
                table,
                index as u32,
                metadata.uid,
                metadata.gid,
                u64::from(metadata.mtime),
                0u32,
                links,
                0u128
            );
        }
        table.resize(table.len().next_multiple_of(BLOCK), 0);
        self.output.write_all_at(&table, self.end)?;
        self.end += table.len() as u64;

        let mut superblock = Vec::new();
        put!(superblock, MAGIC, 0u32, 0u32, BLOCK.ilog2() as u8, 0u8, InodeId::ROOT.number() as u16);
        put!(superblock, self.inodes.len() as u64, 0u64, 0u32, self.next_block()?, table_block);
        self.output.write_all_at(&superblock, SUPERBLOCK_OFFSET)
    }

    /// Each block holds some entries in the order of their names, and then those names.
    fn listing(&self, entries: &BTreeMap<Vec<u8>, InodeId>) -> Vec<u8> {
        let mut listing = Vec::new();
        let mut rest = &Vec::from_iter(entries)[..];
        while !rest.is_empty() {
            let mut used = 0;
            let fits = |(name, _): &&(&Vec<u8>, &InodeId)| {
                used += ENTRY_BYTES + name.len();
                used <= BLOCK
            };
            let (block, later) = rest.split_at(rest.iter().take_while(fits).count());
            listing.resize(listing.len().next_multiple_of(BLOCK), 0);
            let mut name_offset = block.len() * ENTRY_BYTES;
            for (name, inode) in block {
                put!(listing, inode.number(), name_offset as u16, entry_type(self.inodes[inode.0].kind), 0u8);
                name_offset += name.len();
            }
            listing.extend(block.iter().flat_map(|(name, _)| name.iter()));
            rest = later;
        }
        listing
    }
}

fn entry_type(kind: FileType) -> u8 {
    match kind {
        FileType::Unknown => 0,
        FileType::RegularFile => 1,
        FileType::Directory => 2,
        FileType::CharacterDevice => 3,
        FileType::BlockDevice => 4,
        FileType::Fifo => 5,
        FileType::Socket => 6,
        FileType::Symlink => 7,
    }
}
