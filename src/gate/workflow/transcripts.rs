//! The exact output of commands, for those who asked for them. It is held in memory only.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::gate::evidence::Captured;
use crate::model::OutputStream;

/// How much of one command's output a reader that comes late can still get.
const HELD_FOR_ONE: usize = 4 << 20;
/// How much is held of all the commands that have ended.
const HELD_FOR_ALL: usize = 64 << 20;
/// What holding a piece, or a transcript, costs beyond its bytes.
const OVERHEAD: usize = 256;

/// The transcripts by their launch's tag.
#[derive(Default, Clone)]
pub struct Transcripts(Arc<Mutex<Held>>);

#[derive(Default)]
struct Held {
    by_tag: HashMap<String, Transcript>,
    /// The tags and sizes of those that have ended, oldest first.
    ended: VecDeque<(String, usize)>,
    ended_bytes: usize,
}

#[derive(Default, Clone)]
pub struct Transcript(watch::Sender<State>);

#[derive(Default)]
struct State {
    captured: Captured,
    pieces: VecDeque<Piece>,
    /// The number of the first piece that is held, and the size of those before it.
    first: u64,
    skipped_bytes: u64,
    held_bytes: usize,
    /// For each reader, the number of the piece that it reads next.
    readers: BTreeMap<u64, u64>,
    last_reader: u64,
    has_ended: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Piece {
    pub stream: OutputStream,
    pub bytes: Bytes,
}

/// Fills a transcript, which ends when this is dropped.
pub struct Recorder {
    transcripts: Transcripts,
    tag: String,
    pub transcript: Transcript,
}

/// Follows a transcript. While it lags far behind, the command waits, as it would for a pipe.
pub struct Reader {
    transcript: Transcript,
    id: u64,
    /// How much had been let go before it began.
    pub skipped_bytes: u64,
}

impl Transcripts {
    pub fn open(&self, tag: &str) -> Recorder {
        let transcript = Transcript::default();
        self.0.lock().by_tag.insert(tag.into(), transcript.clone());
        Recorder { transcripts: self.clone(), tag: tag.into(), transcript }
    }

    pub fn get(&self, tag: &str) -> Option<Transcript> {
        self.0.lock().by_tag.get(tag).cloned()
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.transcript.0.send_modify(|state| state.has_ended = true);
        // The captured end is at most as large again.
        let size = 2 * self.transcript.0.borrow().held_bytes + OVERHEAD;
        let held = &mut *self.transcripts.0.lock();
        held.ended.push_back((std::mem::take(&mut self.tag), size));
        held.ended_bytes += size;
        while held.ended_bytes > HELD_FOR_ALL
            && let Some((oldest, size)) = held.ended.pop_front()
        {
            held.by_tag.remove(&oldest);
            held.ended_bytes -= size;
        }
    }
}

impl Transcript {
    pub fn captured(&self) -> Captured {
        self.0.borrow().captured.clone()
    }

    pub fn total(&self) -> u64 {
        self.0.borrow().captured.total()
    }

    /// Adds output, and waits until no reader holds it above its limit.
    pub async fn push(&self, stream: OutputStream, bytes: &[u8]) {
        self.0.send_modify(|state| {
            state.captured.push(stream, bytes);
            state.held_bytes += bytes.len() + OVERHEAD;
            state.pieces.push_back(Piece { stream, bytes: Bytes::copy_from_slice(bytes) });
            state.trim();
        });
        let _ = self.0.subscribe().wait_for(|state| state.held_bytes <= HELD_FOR_ONE).await;
    }

    /// Ends the readers if they hold the command up, so that its end can be seen.
    pub fn drop_stalled_readers(&self) {
        self.0.send_modify(|state| {
            if state.held_bytes > HELD_FOR_ONE {
                state.readers.clear();
                state.trim();
            }
        });
    }

    pub fn reader(&self) -> Reader {
        let mut reader = Reader { transcript: self.clone(), id: 0, skipped_bytes: 0 };
        self.0.send_modify(|state| {
            state.last_reader += 1;
            state.readers.insert(state.last_reader, state.first);
            reader.id = state.last_reader;
            reader.skipped_bytes = state.skipped_bytes;
        });
        reader
    }
}

impl State {
    fn trim(&mut self) {
        while self.held_bytes > HELD_FOR_ONE
            && self.readers.values().all(|&next| next > self.first)
            && let Some(piece) = self.pieces.pop_front()
        {
            self.first += 1;
            self.held_bytes -= piece.bytes.len() + OVERHEAD;
            self.skipped_bytes += piece.bytes.len() as u64;
        }
    }

    fn piece_for(&self, reader: u64) -> Option<&Piece> {
        self.pieces.get((self.readers.get(&reader)? - self.first) as usize)
    }
}

impl Reader {
    /// There is nothing more once the command has ended.
    pub async fn next(&mut self) -> Option<Piece> {
        let id = self.id;
        let is_ready = |state: &State| {
            state.has_ended || state.piece_for(id).is_some() || !state.readers.contains_key(&id)
        };
        let piece = self.transcript.0.subscribe().wait_for(is_ready).await.ok()?.piece_for(id).cloned()?;
        self.transcript.0.send_modify(|state| {
            state.readers.entry(id).and_modify(|next| *next += 1);
            state.trim();
        });
        Some(piece)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.transcript.0.send_modify(|state| {
            state.readers.remove(&self.id);
            state.trim();
        });
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const LARGE: &[u8] = &[b'x'; 3 << 20];

    #[tokio::test]
    async fn a_slow_reader_holds_the_command_up_and_loses_nothing() {
        let recorder = Transcripts::default().open("tag");
        let mut reader = recorder.transcript.reader();
        recorder.transcript.push(OutputStream::Stdout, LARGE).await;
        assert!(recorder.transcript.push(OutputStream::Stderr, LARGE).now_or_never().is_none());
        drop(recorder);
        assert_eq!(reader.next().await.map(|piece| piece.stream), Some(OutputStream::Stdout));
        assert_eq!(reader.next().await.map(|piece| piece.stream), Some(OutputStream::Stderr));
        assert!(reader.next().await.is_none());
    }

    #[tokio::test]
    async fn a_late_reader_is_told_how_much_it_missed() {
        let recorder = Transcripts::default().open("tag");
        recorder.transcript.push(OutputStream::Stdout, LARGE).await;
        recorder.transcript.push(OutputStream::Stdout, LARGE).await;
        assert_eq!(recorder.transcript.reader().skipped_bytes, LARGE.len() as u64);
    }

    #[tokio::test]
    async fn the_oldest_output_makes_room() {
        let transcripts = Transcripts::default();
        for tag in 0..12 {
            transcripts.open(&tag.to_string()).transcript.push(OutputStream::Stdout, LARGE).await;
        }
        assert!(transcripts.get("0").is_none() && transcripts.get("11").is_some());
    }
}
