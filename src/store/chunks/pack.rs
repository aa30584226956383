//! Pack files. After the magic line, each record is a digest, a little-endian `u32` length, and a
//! zstd frame of that length whose content has that digest.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use zstd::bulk::{Compressor, Decompressor};

use crate::host::digest::Digest;
use crate::host::{self, files};
use crate::model::{Context, Error, Result};

pub const MAGIC: &[u8] = b"torpor pack 1\n";
pub const MAGIC_BYTES: u64 = MAGIC.len() as u64;
const RECORD_HEADER: usize = 36;
/// A pack is closed once it passes this size, which bounds the work of compacting one.
pub const FULL_BYTES: u64 = 64 << 20;
/// The largest object is the manifest of a disk with terabytes of data.
const LARGEST_OBJECT: usize = 128 << 20;
const LEVEL: i32 = 3;

pub type PackId = i64;

/// Where a record is, its header included.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Location {
    pub pack: PackId,
    pub offset: u32,
    pub length: u32,
}

pub fn path(directory: &Path, pack: PackId) -> PathBuf {
    directory.join(format!("{pack:012x}.pack"))
}

pub fn id(file_name: &str) -> Option<PackId> {
    PackId::from_str_radix(file_name.strip_suffix(".pack")?, 16).ok()
}

/// The size of every pack in a directory. A pack that is left out is certain to be absent.
pub fn sizes(directory: &Path) -> Result<HashMap<PackId, u64>> {
    let mut sizes = HashMap::new();
    for (name, path) in files::list(directory)? {
        let Some(id) = id(&name) else { continue };
        match path.metadata() {
            Ok(file) => drop(sizes.insert(id, file.len())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error).with_context(|| format!("cannot examine {}", path.display())),
        }
    }
    Ok(sizes)
}

/// The error has the kind `Damaged` only if the pack is certain to be gone from its directory.
pub fn open(path: &Path) -> Result<File> {
    File::open(path).map_err(|error| {
        if error.kind() == io::ErrorKind::NotFound && path.parent().is_some_and(Path::is_dir) {
            Error::damaged(error.to_string())
        } else {
            error.into()
        }
    })
}

#[derive(Default)]
pub struct Codec {
    compressor: Option<Compressor<'static>>,
    decompressor: Decompressor<'static>,
}

impl Codec {
    pub fn encode(&mut self, digest: &Digest, content: &[u8]) -> Result<Vec<u8>> {
        let compressor = match &mut self.compressor {
            Some(compressor) => compressor,
            empty => empty.insert(Compressor::new(LEVEL)?),
        };
        let frame = compressor.compress(content)?;
        Ok([&digest.0[..], &(frame.len() as u32).to_le_bytes(), &frame].concat())
    }

    /// The content of a record, which is certain to have `digest`.
    pub fn decode(&mut self, digest: &Digest, record: &[u8]) -> Result<Vec<u8>> {
        let mut content = Vec::new();
        self.decode_onto(digest, record, &mut content).map(|()| content)
    }

    /// Like `decode`, but appends the content to `buffer`. After an error the buffer is as it was.
    pub fn decode_onto(&mut self, digest: &Digest, record: &[u8], buffer: &mut Vec<u8>) -> Result<()> {
        let (header, frame) = record.split_at_checked(RECORD_HEADER).unwrap_or_default();
        // The index can be rebuilt only from sound headers.
        let has_header = *header == [&digest.0[..], &(frame.len() as u32).to_le_bytes()].concat();
        let size = zstd::zstd_safe::get_frame_content_size(frame).ok().flatten();
        let start = buffer.len();
        if let Some(size) = size.filter(|&size| has_header && size <= LARGEST_OBJECT as u64) {
            buffer.reserve(size as usize);
            let mut end = io::Cursor::new(&mut *buffer);
            end.set_position(start as u64);
            if self.decompressor.decompress_to_buffer(frame, &mut end).is_ok()
                && Digest::of(&buffer[start..]) == *digest
            {
                return Ok(());
            }
        }
        buffer.truncate(start);
        Err(Error::damaged("it does not match its checksum"))
    }
}

/// The error has the kind `Damaged` only if the pack is cut short.
pub fn read_record(file: &File, location: Location) -> Result<Vec<u8>> {
    let mut record = vec![0; location.length as usize];
    if !was_whole(file.read_exact_at(&mut record, location.offset.into()))? {
        return Err(Error::damaged("the pack is cut short"));
    }
    Ok(record)
}

/// Tells a read that met the end of the file from one that failed.
fn was_whole(read: io::Result<()>) -> io::Result<bool> {
    match read {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
        Err(error) => Err(error),
    }
}

/// Lists a pack's records, as far as they are whole.
pub fn scan(path: &Path, pack: PackId) -> Result<Vec<(Digest, Location)>> {
    let file = files::open(path)?;
    let size = file.metadata()?.len();
    scan_from(file, size, pack).with_context(|| path.display().to_string())
}

pub fn scan_from(source: impl Read + io::Seek, size: u64, pack: PackId) -> Result<Vec<(Digest, Location)>> {
    let mut reader = BufReader::new(source);
    let size = size.min(u32::MAX.into());
    let mut magic = [0; MAGIC.len()];
    if !was_whole(reader.read_exact(&mut magic))? || magic != MAGIC {
        return Err(Error::damaged("it is not a pack that this Torpor reads"));
    }
    let mut records = Vec::new();
    let mut offset = MAGIC_BYTES;
    let mut digest = [0; 32];
    let mut frame_length = [0; 4];
    while was_whole(reader.read_exact(&mut digest).and_then(|()| reader.read_exact(&mut frame_length)))? {
        let frame_length = u32::from_le_bytes(frame_length);
        let length = RECORD_HEADER as u64 + u64::from(frame_length);
        if offset + length > size {
            break;
        }
        records.push((Digest(digest), Location { pack, offset: offset as u32, length: length as u32 }));
        reader.seek_relative(frame_length.into())?;
        offset += length;
    }
    Ok(records)
}

/// A pack that is being written. It has no name that readers look for until it is whole and durable.
pub struct PackWriter {
    pub id: PackId,
    pub bytes: u64,
    pub records: Vec<(Digest, Location)>,
    file: io::BufWriter<tempfile::NamedTempFile>,
}

pub const PARTIAL_PREFIX: &str = "partial-";

impl PackWriter {
    pub fn new(directory: &Path) -> Result<Self> {
        let file = tempfile::Builder::new().prefix(PARTIAL_PREFIX).tempfile_in(directory);
        let mut file = io::BufWriter::with_capacity(1 << 20, file.context("cannot start a pack")?);
        file.write_all(MAGIC)?;
        let id = (u64::from_le_bytes(host::random()) >> 17) as PackId;
        Ok(Self { id, bytes: MAGIC_BYTES, records: Vec::new(), file })
    }

    pub fn append(&mut self, digest: Digest, record: &[u8]) -> Result<()> {
        self.file.write_all(record).context("cannot write a pack")?;
        let location = Location { pack: self.id, offset: self.bytes as u32, length: record.len() as u32 };
        self.records.push((digest, location));
        self.bytes += record.len() as u64;
        Ok(())
    }

    pub fn sync(&mut self) -> Result<()> {
        self.file
            .flush()
            .and_then(|()| self.file.get_ref().as_file().sync_all())
            .context("cannot write a pack")
    }

    /// Gives a synced pack its name.
    pub fn publish(self, directory: &Path) -> Result<Vec<(Digest, Location)>> {
        let (file, _) = self.file.into_parts();
        file.persist_noclobber(path(directory, self.id))
            .map_err(io::Error::from)
            .context("cannot name a pack")?;
        Ok(self.records)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::model::seeded(200))]

        #[test]
        fn a_damaged_pack_yields_true_content_or_an_error(
            contents in prop::collection::vec(prop::collection::vec(0..4u8, 1..300), 1..5),
            flips in prop::collection::vec((any::<prop::sample::Index>(), 1..=255u8), 0..3),
            cut in 0..40usize,
        ) {
            let directory = tempfile::tempdir().unwrap();
            let mut writer = PackWriter::new(directory.path()).unwrap();
            let mut codec = Codec::default();
            for content in &contents {
                writer.append(Digest::of(content), &codec.encode(&Digest::of(content), content).unwrap()).unwrap();
            }
            writer.file.flush().unwrap();
            let id = writer.id;
            let path = path(directory.path(), writer.id);
            writer.publish(directory.path()).unwrap();
            let mut bytes = std::fs::read(&path).unwrap();
            flips.iter().for_each(|(at, mask)| *at.get_mut(&mut bytes) ^= mask);
            bytes.truncate(bytes.len() - cut % 20 * (cut / 20));
            std::fs::write(&path, &bytes).unwrap();

            let file = File::open(&path).unwrap();
            let read: Vec<Vec<u8>> = scan(&path, id).unwrap_or_default().into_iter()
                .filter_map(|(digest, location)| codec.decode(&digest, &read_record(&file, location).unwrap()).ok())
                .collect();
            prop_assert!(read.iter().all(|content| contents.contains(content)));
            if flips.is_empty() && cut <= 20 {
                prop_assert_eq!(read, contents);
            }
        }
    }
}
