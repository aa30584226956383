//! Sparse files: where their data is, copying only that, and how much of it is in the page cache.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{FallocateFlags, SeekFrom};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags};

use super::files;
use crate::model::{Context, Result};

pub const PAGE: u64 = 4096;
const BUFFER: u64 = 1 << 20;
static ZEROS: [u8; 16 << 10] = [0; 16 << 10];

/// Byte ranges in rising order that do not overlap.
pub type Ranges = Vec<Range<u64>>;

/// Appends a range that starts no earlier than the last, joining the two if they touch.
pub fn push_range(ranges: &mut Ranges, range: Range<u64>) {
    match ranges.last_mut() {
        Some(last) if last.end >= range.start => last.end = last.end.max(range.end),
        _ => ranges.push(range),
    }
}

/// The parts of `ranges` that fall inside `window`.
pub fn clip(ranges: &[Range<u64>], window: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let first = ranges.partition_point(|range| range.end <= window.start);
    let inside = ranges[first..].iter().take_while(move |range| range.start < window.end);
    inside.map(move |range| range.start.max(window.start)..range.end.min(window.end))
}

/// The parts of `ranges` that lie outside `cut`.
pub fn without(ranges: &[Range<u64>], cut: &[Range<u64>]) -> Ranges {
    let mut rest = Ranges::new();
    for range in ranges {
        let mut from = range.start;
        for hole in clip(cut, range.clone()).chain(std::iter::once(range.end..range.end)) {
            if from < hole.start {
                rest.push(from..hole.start);
            }
            from = hole.end;
        }
    }
    rest
}

/// Cuts a range into pieces of at most `size` bytes.
pub fn pieces(range: Range<u64>, size: u64) -> impl Iterator<Item = Range<u64>> {
    range.clone().step_by(size as usize).map(move |start| start..range.end.min(start + size))
}

pub fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(ZEROS.len()).all(|piece| piece == &ZEROS[..piece.len()])
}

fn next_data(file: &File, from: u64) -> io::Result<Option<Range<u64>>> {
    match rustix::fs::seek(file, SeekFrom::Data(from)) {
        Ok(start) => Ok(Some(start..rustix::fs::seek(file, SeekFrom::Hole(start))?)),
        Err(Errno::NXIO) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// Where a file has data. Everything outside these ranges reads as zeros.
pub fn data_ranges(file: &File) -> io::Result<Ranges> {
    let mut ranges = Ranges::new();
    while let Some(range) = next_data(file, ranges.last().map_or(0, |last| last.end))? {
        ranges.push(range);
    }
    Ok(ranges)
}

/// Whether this filesystem tells a written page of zeros from a hole, page by page.
pub fn has_exact_holes(directory: &Path) -> bool {
    let probe = || -> io::Result<Ranges> {
        let file = tempfile::tempfile_in(directory)?;
        file.set_len(1024 * PAGE)?;
        file.write_all_at(&ZEROS[..PAGE as usize], PAGE)?;
        file.write_all_at(&[1; PAGE as usize], 3 * PAGE)?;
        file.sync_data()?;
        data_ranges(&file)
    };
    probe().is_ok_and(|ranges| ranges == [PAGE..2 * PAGE, 3 * PAGE..4 * PAGE])
}

/// Makes a range read as zeros, and frees its space if the filesystem can.
pub fn zero(file: &File, range: Range<u64>) -> io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    if rustix::fs::fallocate(file, flags, range.start, range.end - range.start).is_ok() {
        return Ok(());
    }
    for piece in pieces(range, ZEROS.len() as u64) {
        file.write_all_at(&ZEROS[..(piece.end - piece.start) as usize], piece.start)?;
    }
    Ok(())
}

/// Fills `ranges` of `to`, which must be holes, with the bytes that lie `shift` bytes further on in
/// `from`. Runs of zeros are not written, so they stay holes.
pub fn copy_into_holes(from: &File, shift: i64, to: &File, ranges: &[Range<u64>]) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER as usize];
    for piece in ranges.iter().flat_map(|range| pieces(range.clone(), BUFFER)) {
        let bytes = &mut buffer[..(piece.end - piece.start) as usize];
        from.read_exact_at(bytes, piece.start.wrapping_add_signed(shift))?;
        let mut data = Ranges::new();
        for part in pieces(0..bytes.len() as u64, ZEROS.len() as u64) {
            if !is_zero(&bytes[part.start as usize..part.end as usize]) {
                push_range(&mut data, part);
            }
        }
        for run in data {
            to.write_all_at(&bytes[run.start as usize..run.end as usize], piece.start + run.start)?;
        }
    }
    Ok(())
}

/// Makes `to` share all of `from`'s blocks, if the filesystem can.
pub fn reflink(from: &File, to: &File) -> bool {
    rustix::fs::ioctl_ficlone(to, from).is_ok()
}

/// Copies a file: as a reflink if the filesystem has them, and otherwise without its holes.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    let source = files::open(from)?;
    let target = files::create(to)?;
    if reflink(&source, &target) {
        return Ok(());
    }
    let copy = || -> io::Result<()> {
        target.set_len(source.metadata()?.len())?;
        copy_into_holes(&source, 0, &target, &data_ranges(&source)?)
    };
    copy().with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))
}

/// Brings a file's data into the page cache.
pub fn read_ahead(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    let mut buffer = vec![0; BUFFER as usize];
    for piece in data_ranges(&file)?.into_iter().flat_map(|range| pieces(range, BUFFER)) {
        file.read_exact_at(&mut buffer[..(piece.end - piece.start) as usize], piece.start)?;
    }
    Ok(())
}

/// The part of a file's data that is in the page cache.
///
/// It samples up to 64 evenly spread stretches of data, so it takes the same time for any size of file.
pub fn cached_fraction(file: &File) -> io::Result<f64> {
    let length = file.metadata()?.len();
    let stride = (length / 64).next_multiple_of(PAGE).max(PAGE);
    let mut stretches = Ranges::new();
    let mut from = 0;
    while let Some(data) = next_data(file, from)?.filter(|data| data.start < length) {
        let start = data.start - data.start % PAGE;
        stretches.push(start..data.end.min(start + BUFFER).min(length));
        from = (start + 1).next_multiple_of(stride);
    }
    if stretches.is_empty() {
        return Ok(1.0);
    }
    let pages = resident_pages(file, length as usize, &stretches)?;
    Ok(pages.iter().filter(|page| **page & 1 == 1).count() as f64 / pages.len() as f64)
}

/// Returns mincore's byte for each page of the stretches, which must lie within `length`.
fn resident_pages(file: &File, length: usize, stretches: &Ranges) -> io::Result<Vec<u8>> {
    let mut pages = Vec::new();
    // SAFETY: the mapping is new, never dereferenced and removed before this returns. Each stretch lies
    // inside it, and `pages` ends in the one byte for each of its pages that mincore writes.
    unsafe {
        let address =
            rustix::mm::mmap(std::ptr::null_mut(), length, ProtFlags::READ, MapFlags::SHARED, file, 0)?;
        let asked = stretches.iter().try_for_each(|stretch| {
            let first = pages.len();
            let bytes = (stretch.end - stretch.start) as usize;
            pages.resize(first + bytes.div_ceil(PAGE as usize), 0);
            match libc::mincore(address.byte_add(stretch.start as usize), bytes, pages[first..].as_mut_ptr())
            {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        });
        rustix::mm::munmap(address, length)?;
        asked.map(|()| pages)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_copy_has_the_same_bytes_and_keeps_its_holes() {
        let directory = tempfile::tempdir().unwrap();
        let from = directory.path().join("from");
        let to = directory.path().join("to");
        let file = files::create(&from).unwrap();
        file.set_len(8 << 20).unwrap();
        file.write_all_at(&[7; 5000], (3 << 20) - 10).unwrap();
        copy(&from, &to).unwrap();
        assert_eq!(std::fs::read(&from).unwrap(), std::fs::read(&to).unwrap());
        assert!(files::allocated_bytes(&to) < 1 << 20);
    }

    #[test]
    fn data_dropped_from_the_page_cache_is_not_counted_as_cached() {
        // The file is beside the test binary, because /tmp may be a tmpfs, which cannot drop its pages.
        let file = tempfile::tempfile_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        file.set_len(64 << 20).unwrap();
        file.write_all_at(&vec![1; 4 << 20], 8 << 20).unwrap();
        assert_eq!(cached_fraction(&file).unwrap(), 1.0);
        file.sync_all().unwrap();
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        assert!(cached_fraction(&file).unwrap() < 0.5);
    }

    fn ranges(bits: u32) -> Ranges {
        let mut ranges = Ranges::new();
        for bit in (0..32).filter(|bit| bits >> bit & 1 == 1) {
            push_range(&mut ranges, bit..bit + 1);
        }
        ranges
    }

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn without_is_set_difference(a: u32, b: u32) {
            prop_assert_eq!(without(&ranges(a), &ranges(b)), ranges(a & !b));
        }
    }
}
