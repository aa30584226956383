//! Sends a file that has holes, without the zeros that they stand for.

use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::SeekFrom;
use rustix::io::Errno;

use super::reply;
use crate::wire::{FileReply, LARGEST_PIECE};

pub fn has_holes(metadata: &Metadata) -> bool {
    metadata.is_file() && metadata.blocks() * 512 < metadata.len()
}

/// Sends the first `size` bytes as `Piece`s and `Hole`s.
pub fn send(file: &File, size: u64, output: &mut impl Write) -> io::Result<()> {
    let mut piece = vec![0; LARGEST_PIECE];
    let mut offset = 0;
    while offset < size {
        let data = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => size,
            data => data?.min(size),
        };
        if data > offset {
            reply(output, &FileReply::Hole(data - offset))?;
            offset = data;
            continue;
        }
        let wanted = (size - offset).min(LARGEST_PIECE as u64) as usize;
        let count = file.read_at(&mut piece[..wanted], offset)?;
        if count == 0 {
            break;
        }
        reply(output, &FileReply::Piece(count))?;
        output.write_all(&piece[..count])?;
        offset += count as u64;
    }
    Ok(())
}
