//! Frames, and the marker that finds their boundary again after a writer died half-way.
//!
//! A frame is a kind, a little-endian `u32` id and length, the payload and a zero byte. The
//! delimiter holds no zero, so it can neither straddle two frames nor complete a truncated one.

use serde::Serialize;

/// Starts a marker. It is not UTF-8, so no JSON holds it, and its first byte does not recur, so it cannot
/// overlap itself.
pub const DELIMITER: &[u8; 16] = b"\xff\xfetorpor-sync\xfd\xfc\xfb";
pub const MAX_PAYLOAD: usize = 1 << 20;
/// The most stream data that a sender puts in one frame, so that streams take turns.
pub const MAX_DATA: usize = 64 << 10;
const HEADER_BYTES: usize = 9;

/// Random hexadecimal digits after the delimiter. The agent echoes them, so the host can tell its answer
/// from stale bytes.
pub type Nonce = [u8; 16];

pub mod kind {
    pub const HELLO: u8 = 1;
    pub const REQUEST: u8 = 2;
    pub const REPLY: u8 = 3;
    pub const OPEN: u8 = 4;
    pub const DATA: u8 = 5;
    pub const STDERR: u8 = 6;
    pub const CREDIT: u8 = 7;
    pub const EOF: u8 = 8;
    pub const CLOSE: u8 = 9;
}

#[derive(Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub kind: u8,
    pub id: u32,
    pub payload: &'a [u8],
}

impl Frame<'_> {
    /// The payload of a credit, or of a close that carries an exit status.
    pub fn number(&self) -> Option<u32> {
        self.payload.try_into().ok().map(u32::from_le_bytes)
    }
}

pub fn json(message: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(message).unwrap_or_default()
}

pub fn put_frame(out: &mut Vec<u8>, kind: u8, id: u32, payload: &[u8]) {
    out.reserve(HEADER_BYTES + payload.len() + 1);
    out.push(kind);
    out.extend_from_slice(&id.to_le_bytes());
    out.extend_from_slice(&(payload.len() as u32).to_le_bytes());
    out.extend_from_slice(payload);
    out.push(0);
}

pub fn put_greeting(out: &mut Vec<u8>, nonce: &Nonce, hello: &super::Hello) {
    out.extend_from_slice(DELIMITER);
    out.extend_from_slice(nonce);
    put_frame(out, kind::HELLO, 0, &json(hello));
}

pub fn find_delimiter(bytes: &[u8]) -> Option<usize> {
    // The C library's search is fast even in an unoptimised build under emulation.
    // SAFETY: both pointers come with the lengths of their slices, and nothing is written.
    let found = unsafe {
        libc::memmem(bytes.as_ptr().cast(), bytes.len(), DELIMITER.as_ptr().cast(), DELIMITER.len())
    };
    (!found.is_null()).then(|| found as usize - bytes.as_ptr() as usize)
}

/// Frames on their way out. While a channel is quiet for a snapshot, most are held back.
#[derive(Default)]
pub struct Outbox {
    pub ready: Vec<u8>,
    pub quiet: bool,
    /// How many frames have been made ready in this session.
    pub sent: u64,
    held: Vec<u8>,
    held_frames: u64,
}

impl Outbox {
    pub fn send(&mut self, kind: u8, id: u32, payload: &[u8]) {
        if self.quiet {
            put_frame(&mut self.held, kind, id, payload);
            self.held_frames += 1;
        } else {
            self.send_now(kind, id, payload);
        }
    }

    /// Sends even while the channel is quiet. This is for the frames that begin and end a snapshot.
    pub fn send_now(&mut self, kind: u8, id: u32, payload: &[u8]) {
        put_frame(&mut self.ready, kind, id, payload);
        self.sent += 1;
    }

    pub fn release(&mut self) {
        self.quiet = false;
        self.ready.append(&mut self.held);
        self.sent += std::mem::take(&mut self.held_frames);
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Item<'a> {
    Marker(Nonce),
    Frame(Frame<'a>),
    /// Bytes that are not a frame. Everything up to the next marker is skipped.
    Garbage,
}

/// Splits a byte stream into items. If it is drained after each push, it holds at most one frame.
#[derive(Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    start: usize,
    /// No delimiter begins between `start` and here.
    searched: usize,
    /// Whether `start` is known to be the start of a frame.
    at_frame_boundary: bool,
    /// Whether delimiters are treated as ordinary data. The host sets this once its own marker has come back.
    pub ignores_markers: bool,
}

impl Decoder {
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..self.start);
        self.searched = self.searched.saturating_sub(self.start);
        self.start = 0;
        self.buffer.extend_from_slice(bytes);
    }

    pub fn pop(&mut self) -> Option<Item<'_>> {
        loop {
            let delimiter = self.next_delimiter();
            if self.at_frame_boundary {
                let start = self.start;
                let bytes = &self.buffer[start..delimiter.unwrap_or(self.buffer.len())];
                if let Some((header, rest)) = bytes.split_first_chunk::<HEADER_BYTES>() {
                    let [kind, numbers @ ..] = *header;
                    let number = |index: usize| u32::from_le_bytes(numbers.as_chunks().0[index]);
                    let id = number(0);
                    let length = number(1) as usize;
                    if length > MAX_PAYLOAD || (rest.len() > length && rest[length] != 0) {
                        self.at_frame_boundary = false;
                        return Some(Item::Garbage);
                    }
                    if rest.len() > length {
                        self.start += HEADER_BYTES + length + 1;
                        let payload = &self.buffer[start + HEADER_BYTES..self.start - 1];
                        return Some(Item::Frame(Frame { kind, id, payload }));
                    }
                }
            }
            let Some(delimiter) = delimiter else {
                if !self.at_frame_boundary {
                    self.start = self.searched;
                }
                return None;
            };
            self.start = delimiter;
            self.at_frame_boundary = false;
            let nonce: Nonce = *self.buffer[delimiter + DELIMITER.len()..].first_chunk()?;
            self.start += DELIMITER.len();
            // A marker that was itself cut short is followed by the next delimiter.
            if nonce.iter().all(u8::is_ascii_hexdigit) {
                self.start += nonce.len();
                self.at_frame_boundary = true;
                return Some(Item::Marker(nonce));
            }
        }
    }

    fn next_delimiter(&mut self) -> Option<usize> {
        if self.ignores_markers {
            self.searched = self.buffer.len();
            return None;
        }
        let from = self.searched.max(self.start);
        let found = find_delimiter(&self.buffer[from..]).map(|offset| from + offset);
        self.searched = found.unwrap_or(from.max(self.buffer.len().saturating_sub(DELIMITER.len() - 1)));
        found
    }
}
