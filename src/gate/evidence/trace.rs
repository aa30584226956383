//! Follows a command to its end, and keeps the end of what it printed.

use std::collections::VecDeque;

use crate::gate::secrets::patterns::Redactor;
use crate::model::{Command, Control, Error, Output, Result};

/// Of each stream.
const KEPT: usize = 64 << 10;
/// Held beyond that until redaction, so that a secret is not cut from the words that give it away.
const MARGIN: usize = 8 << 10;
/// A command that is safe to stop is stopped once it has printed this much.
pub const MOST_OUTPUT: u64 = 64 << 20;

#[derive(Default)]
pub struct Trace {
    streams: [(VecDeque<u8>, u64); 2],
    pub was_stopped: bool,
}

impl Trace {
    /// The exit status, or why the way to the command closed.
    pub async fn follow(&mut self, mut command: Command, may_stop: bool) -> Result<i32> {
        loop {
            match command.output.recv().await {
                Some(Output::Stdout(bytes)) => self.push(0, &bytes),
                Some(Output::Stderr(bytes)) => self.push(1, &bytes),
                Some(Output::Exit(status)) => return Ok(status),
                Some(Output::Lost(error)) => return Err(error),
                None => return Err(Error::unavailable("its guest went away")),
            }
            if may_stop && !self.was_stopped && self.streams[0].1 + self.streams[1].1 > MOST_OUTPUT {
                self.was_stopped = command.control.try_send(Control::Signal(libc::SIGKILL)).is_ok();
            }
        }
    }

    fn push(&mut self, stream: usize, bytes: &[u8]) {
        let (kept, total) = &mut self.streams[stream];
        *total += bytes.len() as u64;
        kept.extend(bytes);
        kept.drain(..kept.len().saturating_sub(KEPT + MARGIN));
    }

    /// Stdout, stderr, and how many bytes came before them.
    pub fn finish(self, redactor: &Redactor) -> (String, String, u64) {
        let mut dropped = 0;
        let [stdout, stderr] = self.streams.map(|(mut kept, total)| {
            let text = redactor.hide(&String::from_utf8_lossy(kept.make_contiguous()));
            let excess = total.saturating_sub(KEPT as u64);
            dropped += excess;
            text[text.ceil_char_boundary(excess.min(MARGIN as u64) as usize)..].to_owned()
        });
        (stdout, stderr, dropped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_output_keeps_its_end_and_a_secret_at_the_cut_stays_hidden() {
        let mut trace = Trace::default();
        trace.push(0, &[b'\n'; 100_000]);
        trace.push(0, b"password=hunter2hunter2\n");
        trace.push(0, &[b'.'; KEPT - 8]);
        trace.push(1, b"short");
        let (stdout, stderr, dropped) = trace.finish(&Redactor::default());
        assert!(!stdout.contains("ter2") && stdout.len() <= KEPT && stdout.ends_with(&".".repeat(KEPT - 8)));
        assert_eq!((stderr.as_str(), dropped), ("short", 100_016));
    }
}
