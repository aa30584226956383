//! Keeps the end of what a command prints.

use std::collections::VecDeque;

use crate::gate::secrets::{Redacted, Redactor};
use crate::model::{LARGEST_CREDENTIAL, OutputStream};

/// How much of each stream is kept.
const KEPT: usize = 64 << 10;
/// This much more is held until redaction, so that the cut cannot split a secret or part it from the
/// words that give it away.
const MARGIN: usize = LARGEST_CREDENTIAL;
/// A command that is safe to stop is stopped once it has printed this much.
pub const MOST_OUTPUT: u64 = 64 << 20;

#[derive(Default, Clone)]
pub struct Captured {
    pub stdout: Tail,
    pub stderr: Tail,
}

/// The end of one stream.
#[derive(Default, Clone)]
pub struct Tail {
    bytes: VecDeque<u8>,
    total: u64,
}

impl Captured {
    pub fn stream(&self, stream: OutputStream) -> &Tail {
        match stream {
            OutputStream::Stdout => &self.stdout,
            OutputStream::Stderr => &self.stderr,
        }
    }

    pub fn push(&mut self, stream: OutputStream, bytes: &[u8]) {
        let tail = match stream {
            OutputStream::Stdout => &mut self.stdout,
            OutputStream::Stderr => &mut self.stderr,
        };
        tail.total += bytes.len() as u64;
        tail.bytes.extend(bytes);
        tail.bytes.drain(..tail.bytes.len().saturating_sub(KEPT + MARGIN));
    }

    pub fn total(&self) -> u64 {
        self.stdout.total + self.stderr.total
    }

    /// How many bytes came before those that are kept.
    pub fn dropped_bytes(&self) -> u64 {
        self.stdout.dropped_bytes() + self.stderr.dropped_bytes()
    }
}

impl Tail {
    fn dropped_bytes(&self) -> u64 {
        self.total.saturating_sub(KEPT as u64)
    }

    /// All that the stream has carried, if none of it has been let go.
    pub fn whole(&self) -> Option<Vec<u8>> {
        if self.total == self.bytes.len() as u64 { Some(self.held()) } else { None }
    }

    fn held(&self) -> Vec<u8> {
        let (front, back) = self.bytes.as_slices();
        [front, back].concat()
    }

    pub fn exact(&self) -> String {
        let held = self.held();
        String::from_utf8_lossy(&held[held.len().saturating_sub(KEPT)..]).into_owned()
    }

    pub fn redacted(&self, redactor: &Redactor) -> Redacted {
        self.redact(&self.held(), redactor)
    }

    /// Redacts a stream that has not ended. Its last line may be half a secret, so it is left out.
    pub fn redacted_so_far(&self, redactor: &Redactor) -> Redacted {
        let held = self.held();
        let end = held.iter().rposition(|&byte| byte == b'\n').map_or(0, |newline| newline + 1);
        self.redact(&held[..end], redactor)
    }

    fn redact(&self, held: &[u8], redactor: &Redactor) -> Redacted {
        redactor.text(&String::from_utf8_lossy(held)).without_start(self.bytes.len().saturating_sub(KEPT))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_output_keeps_its_end_and_a_secret_at_the_cut_stays_hidden() {
        let mut captured = Captured::default();
        captured.push(OutputStream::Stdout, &[b'\n'; 100_000]);
        captured.push(OutputStream::Stdout, b"password=hunter2hunter2\n");
        captured.push(OutputStream::Stdout, &[b'.'; KEPT - 8]);
        captured.push(OutputStream::Stderr, b"short");
        let stdout = String::from(captured.stdout.redacted(&Redactor::default()));
        assert!(!stdout.contains("ter2") && stdout.len() <= KEPT && stdout.ends_with(&".".repeat(KEPT - 8)));
        assert_eq!((captured.stderr.exact().as_str(), captured.dropped_bytes()), ("short", 100_016));
    }

    #[test]
    fn a_line_that_is_still_being_printed_is_not_shown_to_others() {
        let mut captured = Captured::default();
        captured.push(OutputStream::Stdout, b"up\n42424242");
        assert_eq!(captured.stdout.redacted_so_far(&Redactor::default()).as_str(), "up\n");
    }
}
