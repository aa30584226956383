//! Holds the contents of files end to end, in a temporary file that has no name and so cannot be left behind.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::host::sparse::is_zero;
use crate::model::{Context, Result};

const BUFFER: usize = 64 * 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Extent {
    pub offset: u64,
    pub length: u64,
}

pub struct Spool {
    file: File,
    length: u64,
    buffer: Vec<u8>,
}

impl Spool {
    pub fn new(directory: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(directory)
            .with_context(|| format!("cannot write to {}", directory.display()))?;
        Ok(Self { file, length: 0, buffer: vec![0; BUFFER] })
    }

    pub fn add(&mut self, mut contents: impl Read) -> io::Result<Extent> {
        let offset = self.length;
        loop {
            let read = match contents.read(&mut self.buffer) {
                Ok(0) => return Ok(Extent { offset, length: self.length - offset }),
                Ok(count) => &self.buffer[..count],
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(error),
            };
            // Only the last byte of a run of zeros is written, which leaves a hole.
            let skipped = if is_zero(read) { read.len() - 1 } else { 0 };
            self.file.write_all_at(&read[skipped..], self.length + skipped as u64)?;
            self.length += read.len() as u64;
        }
    }

    pub fn reader(&self, extent: Extent) -> impl Read + '_ {
        Reader { file: &self.file, offset: extent.offset }.take(extent.length)
    }
}

struct Reader<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(buffer, self.offset).inspect(|count| self.offset += *count as u64)
    }
}
