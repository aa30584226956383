//! Applies one tar archive to a root filesystem, as a container's layer.

use std::cell::Cell;
use std::io::{self, Read};

use tar::EntryType;

use super::{ProgressReader, Rootfs};
use crate::image::rootfs::{Kind, Metadata};
use crate::model::units::{MIB, Size};
use crate::model::{Error, ErrorKind, Result, text};

/// The limit on one entry's long names and attributes, which are held in memory whole.
const MAX_HEADER_BYTES: u64 = MIB;
const HEADER_BYTES: u64 = 512;

/// Where an archive comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// A tar file, of which only the end marker shows that it is whole.
    File,
    /// A container image. A digest shows that it is whole, so it needs no end marker, which some tools leave out.
    Container,
    /// A VM's files, among which a name that begins with `.wh.` is no whiteout.
    Guest,
}

/// Applies the archive in `input` as a new layer, and reads `input` to its end.
pub fn apply(rootfs: &mut Rootfs, input: &mut dyn Read, step: &str, origin: Origin) -> Result<()> {
    rootfs.tree.begin_layer();
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let has_ended = Cell::new(false);
    let input = ProgressReader { inner: input, job: rootfs.job, step, bytes: 0 };
    let mut archive =
        tar::Archive::new(BoundedReader { input, allowance: &allowance, has_ended: &has_ended });
    for (index, entry) in archive.entries()?.enumerate() {
        let mut entry = entry.map_err(|error| match index {
            0 if allowance.get() > 0 => {
                Error::damaged("it is not a tar archive, plain or in gzip, zstd or xz")
            }
            _ => unreadable(error),
        })?;
        let headers = MAX_HEADER_BYTES - allowance.replace(u64::MAX);
        rootfs.count_towards_limit(headers.max(HEADER_BYTES).saturating_add(entry.size()))?;
        add(rootfs, &mut entry, origin)?;
        io::copy(&mut entry, &mut io::sink()).map_err(unreadable)?;
        allowance.set(MAX_HEADER_BYTES);
    }
    if has_ended.get() && origin != Origin::Container {
        return Err(cut_short());
    }
    // A compressor's own checksum comes after the end marker.
    let room = rootfs.job.request.max_bytes.saturating_sub(rootfs.bytes);
    let mut rest = archive.into_inner().input.take(room.saturating_add(1));
    rootfs.count_towards_limit(io::copy(&mut rest, &mut io::sink()).map_err(unreadable)?)
}

fn cut_short() -> Error {
    Error::damaged("the archive is cut short")
}

fn unreadable(error: io::Error) -> Error {
    if error.kind() == io::ErrorKind::UnexpectedEof {
        return cut_short();
    }
    match Error::from(error) {
        error if error.kind == ErrorKind::Exhausted => error,
        error => Error::damaged(format!("cannot read the archive: {}", text::shorten(&error.message, 200))),
    }
}

fn add(rootfs: &mut Rootfs, entry: &mut tar::Entry<impl Read>, origin: Origin) -> Result<()> {
    let entry_type = entry.header().entry_type();
    if entry_type.is_pax_global_extensions() || entry_type.as_byte() == b'V' {
        return Ok(());
    }
    let path = entry.path_bytes().into_owned();
    let refuse = |cause| Error::invalid(format!("{} {cause}", text::quote(&String::from_utf8_lossy(&path))));
    let (parent, name) =
        path.split_at(path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1));
    let has_whiteouts = origin != Origin::Guest;
    if has_whiteouts && name == b".wh..wh..opq" {
        return rootfs.tree.make_opaque(parent);
    }
    if has_whiteouts && path.split(|byte| *byte == b'/').any(|part| part.starts_with(b".wh..wh.")) {
        // Old images carry the bookkeeping files of AUFS.
        return Ok(());
    }
    if has_whiteouts && let Some(hidden) = name.strip_prefix(b".wh.") {
        return match hidden {
            b"" | b"." | b".." => Err(refuse("is a whiteout of nothing")),
            _ => rootfs.tree.white_out(&[parent, hidden].concat()),
        };
    }
    let metadata = metadata(entry).map_err(unreadable)?;
    let target = entry.link_name_bytes().unwrap_or_default().into_owned();
    let kind = match entry_type {
        EntryType::Link => return rootfs.tree.link(&path, &target),
        EntryType::Directory => Kind::directory(),
        // The oldest tars mark a directory by its slash alone.
        EntryType::Regular if name.is_empty() => Kind::directory(),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let size = entry.size();
            let contents = rootfs.spool.add(entry).map_err(unreadable)?;
            if contents.length != size {
                return Err(cut_short());
            }
            Kind::File(contents)
        }
        EntryType::Symlink => Kind::Symlink(target),
        EntryType::Fifo => Kind::Fifo,
        EntryType::Char | EntryType::Block => Kind::Device {
            is_block: entry_type == EntryType::Block,
            major: entry.header().device_major().map_err(unreadable)?.unwrap_or(0),
            minor: entry.header().device_minor().map_err(unreadable)?.unwrap_or(0),
        },
        _ => return Err(refuse("is not a kind of file that an image can hold")),
    };
    rootfs.tree.insert(&path, metadata, kind)
}

fn metadata(entry: &mut tar::Entry<impl Read>) -> io::Result<Metadata> {
    let header = entry.header();
    // A field left blank means zero.
    let or_blank = |number: io::Result<u64>, field: &[u8]| {
        let is_blank = field.iter().all(|byte| matches!(byte, 0 | b' '));
        if is_blank { Ok(0) } else { number }
    };
    let id = |number, field| {
        u32::try_from(or_blank(number, field)?).map_err(|_| io::Error::other("an owner's id is too large"))
    };
    let mut metadata = Metadata {
        mode: (or_blank(header.mode().map(u64::from), &header.as_old().mode)? & 0o7777) as u16,
        uid: id(header.uid(), &header.as_old().uid)?,
        gid: id(header.gid(), &header.as_old().gid)?,
        mtime: header.mtime().ok().and_then(|seconds| seconds.try_into().ok()).unwrap_or(0),
        xattrs: Vec::new(),
    };
    for extension in entry.pax_extensions()?.into_iter().flatten().flatten() {
        if let Some(name) = extension.key_bytes().strip_prefix(b"SCHILY.xattr.") {
            metadata.xattrs.push((name.into(), extension.value_bytes().into()));
        } else if extension.key_bytes().starts_with(b"GNU.sparse.") {
            return Err(io::Error::other("it has sparse files in the pax format; make it without --sparse"));
        }
    }
    Ok(metadata)
}

/// Bounds what the tar reader may take before it yields an entry, and notices the input's end.
struct BoundedReader<'a, R> {
    input: R,
    allowance: &'a Cell<u64>,
    has_ended: &'a Cell<bool>,
}

impl<R: Read> Read for BoundedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.allowance.get() == 0 {
            return Err(io::Error::other(format!("a header passes the limit of {}", Size(MAX_HEADER_BYTES))));
        }
        let count = self.input.by_ref().take(self.allowance.get()).read(buffer)?;
        self.allowance.update(|allowance| allowance - count as u64);
        if count == 0 && !buffer.is_empty() {
            self.has_ended.set(true);
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::image::import::{ImportRequest, Job};

    fn read(archive: &[u8]) -> Result<()> {
        read_from(archive, Origin::File)
    }

    fn read_from(mut archive: &[u8], origin: Origin) -> Result<()> {
        let request = &ImportRequest {
            name: Default::default(),
            source: Default::default(),
            tag: None,
            replace: false,
            max_bytes: 4 * MIB,
        };
        let directory = &std::env::temp_dir();
        let job = Job { request, directory, progress: &|_| {}, warn: &|_| {}, last_report: Cell::new(None) };
        apply(&mut Rootfs::new(&job)?, &mut archive, "", origin)
    }

    fn archive(path: &str) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        let mut header = tar::Header::new_gnu();
        header.set_size(700);
        builder.append_data(&mut header, path, &[7; 700][..]).unwrap();
        builder.into_inner().unwrap()
    }

    #[test]
    fn a_guests_file_is_never_a_whiteout() {
        assert!(read(&archive("a/.wh.")).unwrap_err().message.contains("whiteout"));
        read_from(&archive("a/.wh."), Origin::Guest).unwrap();
    }

    #[test]
    fn a_huge_header_is_refused_before_it_fills_memory() {
        let error = read(&archive(&"a".repeat(2 * MIB as usize))).unwrap_err();
        assert!(error.message.contains("a header passes the limit"), "{error}");
    }

    #[test]
    fn an_archive_cut_anywhere_before_its_end_marker_is_refused() {
        let archive = archive(&"a".repeat(200));
        read(&archive).unwrap();
        assert!((0..archive.len() - 512).step_by(64).all(|length| read(&archive[..length]).is_err()));
    }

    proptest! {
        #![proptest_config(crate::model::seeded(512))]

        #[test]
        fn any_header_is_taken_or_refused_in_one_short_line(edits in prop::collection::vec((0..345usize, any::<u8>()), 1..8), kind in b'0'..=b'x') {
            let mut archive = archive("a/b");
            let mut header = tar::Header::from_byte_slice(&archive[..512]).clone();
            header.set_entry_type(EntryType::new(kind));
            for (offset, byte) in edits {
                header.as_mut_bytes()[offset] = byte;
            }
            header.set_cksum();
            archive[..512].copy_from_slice(header.as_bytes());
            if let Err(error) = read(&archive) {
                prop_assert!(error.message.chars().count() < 600);
            }
        }
    }
}
