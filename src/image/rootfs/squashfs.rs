//! Writes a tree as a squashfs 4.0 filesystem, with its hard links and extended attributes.
//!
//! The bytes depend on the tree alone. Data is in LZ4 blocks and the tables are not compressed at
//! all, because an emulated guest pays for every instruction that it spends on reading.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;

use super::tree::{InodeId, ROOT};
use super::{Extent, Kind, Metadata, Spool, Tree};
use crate::host::sparse::is_zero;

const BLOCK: usize = 64 * 1024;
const TABLE_BLOCK: usize = 8192;
const LZ4: u16 = 5;
const RAW_TABLE_BLOCK: u16 = 1 << 15;
const RAW_DATA_BLOCK: u32 = 1 << 24;
const HAS_COMPRESSOR_OPTIONS: u16 = 1 << 10;
const SUPERBLOCK_BYTES: usize = 96;
/// Adding this to a basic inode type gives its extended form.
const EXTENDED: u16 = 7;

/// `progress` is told how many bytes of contents have been written so far.
pub fn write(tree: &Tree, spool: &Spool, output: &File, progress: &dyn Fn(u64)) -> io::Result<()> {
    let mut writer = Writer {
        tree,
        spool,
        progress,
        output: Output { file: BufWriter::with_capacity(4 * BLOCK, output), position: 0 },
        layouts: vec![InodeLayout::default(); tree.inodes.len()],
        contents_written: 0,
        tables: Tables::default(),
        fragment: Vec::new(),
    };
    let mut start = vec![0; SUPERBLOCK_BYTES];
    put!(start, RAW_TABLE_BLOCK | 8, 1u32, 0u32);
    writer.output.append(&start)?;
    let mut count = 0;
    writer.number_inodes(ROOT, &mut count);
    writer.write_inode(ROOT, count + 1)?;
    writer.flush_fragment()?;

    let Writer { mut output, tables, layouts, .. } = writer;
    let inodes_at = output.table(&tables.inodes)?.0;
    let directories_at = output.table(&tables.directories)?.0;
    let fragments_at = output.indexed_table(&tables.fragments, &[])?;
    let ids_at = output.indexed_table(&tables.ids, &[])?;
    let mut xattrs_at = u64::MAX;
    if !tables.xattr_sets.is_empty() {
        let mut header = Vec::new();
        put!(header, output.table(&tables.xattrs)?.0, (tables.xattr_sets.len() / 16) as u32, 0u32);
        xattrs_at = output.indexed_table(&tables.xattr_sets, &header)?;
    }

    let mut superblock = b"hsqs".to_vec();
    put!(superblock, count, 0u32, BLOCK as u32, (tables.fragments.len() / 16) as u32);
    put!(superblock, LZ4, BLOCK.ilog2() as u16, HAS_COMPRESSOR_OPTIONS, tables.id_indexes.len() as u16);
    put!(superblock, 4u16, 0u16, layouts[ROOT].reference.unwrap_or(0), output.position, ids_at, xattrs_at);
    put!(superblock, inodes_at, directories_at, fragments_at, u64::MAX);
    // A block device ends at a whole sector.
    output.append(&vec![0; (output.position.next_multiple_of(4096) - output.position) as usize])?;
    output.file.flush()?;
    output.file.get_ref().write_all_at(&superblock, 0)
}

/// The reference to a table's next byte: the offset of its block, and in the low 16 bits its offset in
/// that block.
fn next_reference(table: &[u8]) -> u64 {
    (((table.len() / TABLE_BLOCK * (TABLE_BLOCK + 2)) << 16) | (table.len() % TABLE_BLOCK)) as u64
}

fn basic_type(kind: &Kind) -> u16 {
    match kind {
        Kind::Directory(_) => 1,
        Kind::File(_) => 2,
        Kind::Symlink(_) => 3,
        Kind::Device { is_block: true, .. } => 4,
        Kind::Device { is_block: false, .. } => 5,
        Kind::Fifo => 6,
    }
}

struct Output<'a> {
    file: BufWriter<&'a File>,
    position: u64,
}

impl Output<'_> {
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.position += bytes.len() as u64;
        self.file.write_all(bytes)
    }

    /// Writes one block of contents, and returns its size as an inode records it.
    fn data_block(&mut self, bytes: &[u8]) -> io::Result<u32> {
        let packed = lz4_flex::block::compress(bytes);
        let (stored, flag) =
            if packed.len() < bytes.len() { (&packed[..], 0) } else { (bytes, RAW_DATA_BLOCK) };
        self.append(stored)?;
        Ok(stored.len() as u32 | flag)
    }

    /// Writes a table, and returns where it starts and an index of its blocks.
    fn table(&mut self, table: &[u8]) -> io::Result<(u64, Vec<u8>)> {
        let start = self.position;
        let mut index = Vec::new();
        for block in table.chunks(TABLE_BLOCK) {
            put!(index, self.position);
            self.append(&(block.len() as u16 | RAW_TABLE_BLOCK).to_le_bytes())?;
            self.append(block)?;
        }
        Ok((start, index))
    }

    /// Writes a table, then `header` and the table's index. Returns where the header starts.
    fn indexed_table(&mut self, table: &[u8], header: &[u8]) -> io::Result<u64> {
        let (_, index) = self.table(table)?;
        let start = self.position;
        self.append(&[header, &index].concat())?;
        Ok(start)
    }
}

#[derive(Default)]
struct Tables {
    inodes: Vec<u8>,
    directories: Vec<u8>,
    fragments: Vec<u8>,
    ids: Vec<u8>,
    id_indexes: HashMap<u32, u16>,
    xattrs: Vec<u8>,
    xattr_sets: Vec<u8>,
}

impl Tables {
    fn id_index(&mut self, id: u32) -> io::Result<u16> {
        if let Some(index) = self.id_indexes.get(&id) {
            return Ok(*index);
        }
        let index = self.id_indexes.len() as u16;
        if index == u16::MAX {
            return Err(io::Error::other("it has more than the limit of 65535 users and groups"));
        }
        self.id_indexes.insert(id, index);
        put!(self.ids, id);
        Ok(index)
    }

    /// Stores a file's extended attributes and returns their index. Only capabilities and `user.` attributes
    /// are kept, because the rest describe the host that made the image or would steer the guest's overlay.
    fn xattr_index(&mut self, metadata: &Metadata) -> u32 {
        let reference = next_reference(&self.xattrs);
        let start = self.xattrs.len();
        let mut count = 0u32;
        for (name, value) in &metadata.xattrs {
            let (namespace, name) = match name.strip_prefix(b"user.") {
                Some(rest) if (1..=250).contains(&rest.len()) => (0u16, rest),
                None if name == b"security.capability" => (2, &b"capability"[..]),
                _ => continue,
            };
            put!(self.xattrs, namespace, name.len() as u16);
            self.xattrs.extend_from_slice(name);
            put!(self.xattrs, value.len() as u32);
            self.xattrs.extend_from_slice(value);
            count += 1;
        }
        if count == 0 {
            return u32::MAX;
        }
        put!(self.xattr_sets, reference, count, (self.xattrs.len() - start) as u32);
        (self.xattr_sets.len() / 16 - 1) as u32
    }
}

#[derive(Clone, Copy, Default)]
struct InodeLayout {
    number: u32,
    links: u32,
    /// Where the inode is in its table, once it has been written.
    reference: Option<u64>,
}

struct Writer<'a> {
    tree: &'a Tree,
    spool: &'a Spool,
    progress: &'a dyn Fn(u64),
    output: Output<'a>,
    layouts: Vec<InodeLayout>,
    contents_written: u64,
    tables: Tables,
    /// The contents of small files that will share one block.
    fragment: Vec<u8>,
}

impl Writer<'_> {
    /// Numbers the inodes that still have a name, and counts their links.
    fn number_inodes(&mut self, inode: InodeId, count: &mut u32) {
        self.layouts[inode].links += 1;
        if self.layouts[inode].number == 0 {
            *count += 1;
            self.layouts[inode].number = *count;
        }
        if let Kind::Directory(entries) = &self.tree.inodes[inode].kind {
            self.layouts[inode].links += 1;
            for entry in entries.values() {
                let is_directory = matches!(self.tree.inodes[entry.inode].kind, Kind::Directory(_));
                self.layouts[inode].links += u32::from(is_directory);
                self.number_inodes(entry.inode, count);
            }
        }
    }

    fn write_inode(&mut self, id: InodeId, parent: u32) -> io::Result<()> {
        let InodeLayout { number, links, reference: None } = self.layouts[id] else { return Ok(()) };
        let inode = &self.tree.inodes[id];
        let mut inode_type = basic_type(&inode.kind);
        let mut body = Vec::new();
        match &inode.kind {
            Kind::Directory(entries) => {
                for entry in entries.values() {
                    self.write_inode(entry.inode, number)?;
                }
                let listing = next_reference(&self.tables.directories);
                let size = self
                    .write_listing(entries.iter().map(|(name, entry)| (&name[..], entry.inode)).collect());
                inode_type += EXTENDED;
                // The size counts three bytes for "." and "..", which are not stored.
                put!(body, links, size + 3, (listing >> 16) as u32, parent, 0u16, listing as u16);
                put!(body, self.tables.xattr_index(&inode.metadata));
            }
            Kind::File(extent) => {
                inode_type += EXTENDED;
                body = self.write_contents(*extent, links, &inode.metadata)?;
            }
            Kind::Symlink(target) => {
                put!(body, links, target.len() as u32);
                body.extend_from_slice(target);
            }
            Kind::Device { major, minor, .. } => {
                put!(body, links, (minor & 0xff) | ((major & 0xfff) << 8) | ((minor & !0xff) << 12));
            }
            Kind::Fifo => put!(body, links),
        }
        let Metadata { mode, uid, gid, mtime, .. } = inode.metadata;
        let uid = self.tables.id_index(uid)?;
        let gid = self.tables.id_index(gid)?;
        self.layouts[id].reference = Some(next_reference(&self.tables.inodes));
        put!(self.tables.inodes, inode_type, mode & 0o7777, uid, gid, mtime, number);
        self.tables.inodes.extend_from_slice(&body);
        Ok(())
    }

    /// Writes a directory's listing and returns its size. The format groups entries in runs, whose inodes
    /// share a block and are near in number.
    fn write_listing(&mut self, entries: Vec<(&[u8], InodeId)>) -> u32 {
        let table = &mut self.tables.directories;
        let start = table.len();
        let reference = |inode: InodeId| self.layouts[inode].reference.unwrap_or(0);
        let mut rest = &entries[..];
        while let Some(&(_, first)) = rest.first() {
            let block = reference(first) >> 16;
            let base = self.layouts[first].number;
            let distance =
                |inode: InodeId| i16::try_from(i64::from(self.layouts[inode].number) - i64::from(base));
            let fits = |inode: InodeId| reference(inode) >> 16 == block && distance(inode).is_ok();
            let length = rest.iter().take(256).take_while(|(_, inode)| fits(*inode)).count();
            put!(table, length as u32 - 1, block as u32, base);
            for &(name, inode) in &rest[..length] {
                put!(table, reference(inode) as u16, distance(inode).unwrap_or(0));
                put!(table, basic_type(&self.tree.inodes[inode].kind), name.len() as u16 - 1);
                table.extend_from_slice(name);
            }
            rest = &rest[length..];
        }
        (table.len() - start) as u32
    }

    /// Writes a file's contents, and returns the body of its inode.
    fn write_contents(&mut self, extent: Extent, links: u32, metadata: &Metadata) -> io::Result<Vec<u8>> {
        let mut contents = self.spool.reader(extent);
        let mut start = self.output.position;
        let mut hole_bytes = 0u64;
        let mut sizes = Vec::new();
        let mut fragment = u32::MAX;
        let mut offset_in_fragment = 0u32;
        let mut buffer = vec![0; extent.length.min(BLOCK as u64) as usize];
        for offset in (0..extent.length).step_by(BLOCK) {
            let block = &mut buffer[..(extent.length - offset).min(BLOCK as u64) as usize];
            contents.read_exact(block)?;
            if extent.length < BLOCK as u64 {
                if self.fragment.len() + block.len() > BLOCK {
                    self.flush_fragment()?;
                }
                start = 0;
                fragment = (self.tables.fragments.len() / 16) as u32;
                offset_in_fragment = self.fragment.len() as u32;
                self.fragment.extend_from_slice(block);
            } else if is_zero(block) {
                hole_bytes += block.len() as u64;
                put!(sizes, 0u32);
            } else {
                put!(sizes, self.output.data_block(block)?);
            }
            self.contents_written += block.len() as u64;
            (self.progress)(self.contents_written);
        }
        let mut body = Vec::new();
        put!(body, start, extent.length, hole_bytes, links, fragment, offset_in_fragment);
        put!(body, self.tables.xattr_index(metadata));
        body.extend_from_slice(&sizes);
        Ok(body)
    }

    fn flush_fragment(&mut self) -> io::Result<()> {
        if !self.fragment.is_empty() {
            put!(self.tables.fragments, self.output.position, self.output.data_block(&self.fragment)?, 0u32);
            self.fragment.clear();
        }
        Ok(())
    }
}
