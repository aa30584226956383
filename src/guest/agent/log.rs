//! The recent output of a command, which each reader follows by its own offset.

use std::collections::VecDeque;

const MERGE_BELOW: usize = 4 << 10;
/// Output that alternates between stdout and stderr makes many tiny pieces, so their number is bounded too.
const MAX_PIECES: usize = 2048;

#[derive(Default)]
pub struct Log {
    pieces: VecDeque<Piece>,
    end: u64,
}

struct Piece {
    offset: u64,
    kind: u8,
    bytes: Vec<u8>,
}

impl Piece {
    fn end(&self) -> u64 {
        self.offset + self.bytes.len() as u64
    }
}

impl Log {
    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn push(&mut self, kind: u8, bytes: &[u8]) {
        match self.pieces.back_mut() {
            Some(last) if last.kind == kind && last.bytes.len() < MERGE_BELOW => {
                last.bytes.extend_from_slice(bytes)
            }
            _ => self.pieces.push_back(Piece { offset: self.end, kind, bytes: bytes.to_vec() }),
        }
        self.end += bytes.len() as u64;
    }

    /// The bytes at `offset`, with their frame kind. If they were trimmed, `offset` moves to the oldest
    /// kept byte.
    pub fn read(&self, offset: &mut u64) -> Option<(u8, &[u8])> {
        if *offset >= self.end {
            return None;
        }
        let piece = self.pieces.get(self.pieces.partition_point(|piece| piece.end() <= *offset))?;
        *offset = piece.offset.max(*offset);
        Some((piece.kind, &piece.bytes[(*offset - piece.offset) as usize..]))
    }

    /// Drops pieces older than the last `keep` bytes, except for those from `needed` on.
    pub fn trim(&mut self, keep: u64, needed: u64) {
        while self.pieces.front().is_some_and(|first| {
            first.end() <= needed && (first.end() + keep <= self.end || self.pieces.len() > MAX_PIECES)
        }) {
            self.pieces.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_all(log: &Log, mut offset: u64) -> Vec<u8> {
        let mut all = Vec::new();
        while let Some((_, bytes)) = log.read(&mut offset) {
            all.extend_from_slice(bytes);
            offset += bytes.len() as u64;
        }
        all
    }

    #[test]
    fn trimming_keeps_the_tail_and_whatever_a_reader_still_needs() {
        let written: Vec<u8> = (0..10_000).map(|number| number as u8).collect();
        let mut log = Log::default();
        for (index, piece) in written.chunks(100).enumerate() {
            log.push(index as u8 % 2, piece);
        }
        log.trim(1000, 4250);
        assert_eq!(read_all(&log, 4250), written[4250..]);
        log.trim(1000, u64::MAX);
        assert_eq!(read_all(&log, 0), written[9000..]);
    }
}
