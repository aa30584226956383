//! Lays a gVisor checkpoint out as a snapshot's two parts, so that the chunk store finds what two have in common.
//!
//! gVisor writes the pages that are in use end to end. One more page near the start would shift all the rest, and
//! give every chunk new contents. So the memory part holds them in *runs*, each of which starts at a chunk's edge.
//! Where a run starts depends on a page's contents and not on its place, so later runs are the same after a change.
//!
//! The state part holds the kernel's state, gVisor's index of the pages, the length of each run in pages as 32
//! bits, and the lengths of the first two as 64 bits each. Numbers are little-endian.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use crate::host::sparse::PAGE;
use crate::model::{Error, Result};
use crate::store::{CHUNK_BYTES, PAGES_PER_CHUNK};

/// One page in this many starts a run. A change costs about one run, and a run wastes part of a chunk on zeros.
const USUAL_RUN_PAGES: u8 = 16;
const BUFFER_BYTES: usize = 1 << 20;
const TRAILER_BYTES: u64 = 16;

/// The length of each run, in pages.
#[derive(Debug, PartialEq)]
pub struct Runs(Vec<u32>);

/// Writes gVisor's pages as the memory part.
pub fn spread(pages: impl Read, memory: impl Write) -> io::Result<Runs> {
    let mut pages = BufReader::with_capacity(BUFFER_BYTES, pages);
    let mut memory = BufWriter::with_capacity(BUFFER_BYTES, memory);
    let mut runs = Vec::new();
    let mut length = 0u32;
    let mut page = [0; PAGE as usize];
    while !io::BufRead::fill_buf(&mut pages)?.is_empty() {
        pages.read_exact(&mut page)?;
        if length >= PAGES_PER_CHUNK && blake3::hash(&page).as_bytes()[0].is_multiple_of(USUAL_RUN_PAGES) {
            for _ in length..length.next_multiple_of(PAGES_PER_CHUNK) {
                memory.write_all(&[0; PAGE as usize])?;
            }
            runs.push(std::mem::take(&mut length));
        }
        memory.write_all(&page)?;
        length += 1;
    }
    runs.push(length);
    memory.flush()?;
    Ok(Runs(runs))
}

/// Writes the pages of a memory part as gVisor reads them.
pub fn gather(memory: &File, runs: &Runs, pages: &File) -> io::Result<()> {
    let mut start = 0;
    for &length in &runs.0 {
        let mut offset = start;
        let end = start + u64::from(length) * PAGE;
        while offset < end {
            let wanted = (end - offset) as usize;
            if rustix::fs::copy_file_range(memory, Some(&mut offset), pages, None, wanted)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        start = end.next_multiple_of(CHUNK_BYTES);
    }
    Ok(())
}

/// Completes a state part that holds only the kernel's state.
pub fn finish_state(mut state: &File, mut page_index: &File, runs: &Runs) -> io::Result<()> {
    let kernel_bytes = state.seek(SeekFrom::End(0))?;
    page_index.rewind()?;
    let index_bytes = io::copy(&mut page_index, &mut state)?;
    let mut rest = Vec::from_iter(runs.0.iter().flat_map(|length| length.to_le_bytes()));
    rest.extend([kernel_bytes, index_bytes].into_iter().flat_map(u64::to_le_bytes));
    state.write_all(&rest)
}

/// Returns where gVisor's index of the pages starts in a state part, and the runs.
pub fn read_state(state: &File) -> Result<(u64, Runs)> {
    let damaged = || Error::damaged("its snapshot is not a gVisor checkpoint");
    let trailer_at = state.metadata()?.len().checked_sub(TRAILER_BYTES).ok_or_else(damaged)?;
    let number_at = |offset: u64| {
        let mut number = [0; 8];
        state.read_exact_at(&mut number, offset).map(|()| u64::from_le_bytes(number))
    };
    let kernel_bytes = number_at(trailer_at)?;
    let runs_at = kernel_bytes.saturating_add(number_at(trailer_at + 8)?);
    let mut runs = vec![0; trailer_at.checked_sub(runs_at).ok_or_else(damaged)? as usize];
    state.read_exact_at(&mut runs, runs_at)?;
    Ok((kernel_bytes, Runs(runs.as_chunks().0.iter().map(|length| u32::from_le_bytes(*length)).collect())))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::model::seeded;

    fn pages(numbers: impl IntoIterator<Item = u32>) -> Vec<u8> {
        Vec::from_iter(numbers.into_iter().map(|number| number.to_le_bytes().repeat(1024))).concat()
    }

    fn file_with(bytes: &[u8]) -> File {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).unwrap();
        file
    }

    #[test]
    fn a_page_that_is_added_near_the_start_leaves_nearly_all_chunks_as_they_were() {
        let chunks = |pages: Vec<u8>| {
            let mut memory = Vec::new();
            spread(&pages[..], &mut memory).unwrap();
            memory.chunks(CHUNK_BYTES as usize).map(blake3::hash).collect::<HashSet<_>>()
        };
        let before = chunks(pages(1..2000));
        let after = chunks(pages((1..10).chain([9999]).chain(10..2000)));
        assert!(after.difference(&before).count() < before.len() / 20);
    }

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn a_checkpoint_comes_back_as_it_was_written(
            numbers in vec(0..40u32, 0..120), kernel in vec(any::<u8>(), 0..50), index in vec(any::<u8>(), 0..50),
        ) {
            let (memory, state, mut gathered) = (file_with(b""), file_with(&kernel), file_with(b""));
            let runs = spread(&pages(numbers.clone())[..], &memory).unwrap();
            finish_state(&state, &file_with(&index), &runs).unwrap();

            let (index_at, runs) = read_state(&state).unwrap();
            let mut read = vec![0; kernel.len() + index.len()];
            state.read_exact_at(&mut read, 0).unwrap();
            prop_assert_eq!(read.split_at(index_at as usize), (&kernel[..], &index[..]));
            gather(&memory, &runs, &gathered).unwrap();
            read.clear();
            gathered.rewind().and_then(|()| gathered.read_to_end(&mut read)).unwrap();
            prop_assert!(read == pages(numbers));
        }

        #[test]
        fn any_state_is_read_or_refused(bytes in vec(prop_oneof![8 => Just(0u8), 1 => any::<u8>()], 0..64)) {
            if let Ok((index_at, runs)) = read_state(&file_with(&bytes)) {
                prop_assert!(index_at as usize + 4 * runs.0.len() <= bytes.len());
            }
        }
    }
}
