//! Copies the main command's output to the serial console, which the host keeps as the VM's log.
//!
//! The guest's kernel sends a serial port one byte at a time, and does so inside the agent's `write`.
//! An unlimited copy of a flood would leave the agent no time for requests. So the console follows
//! the command's log at a bounded rate, and says so when the log has dropped output before its turn.

use std::io::Write;
use std::time::{Duration, Instant};

use crate::log::Log;

/// Together these allow 16 KiB a second, a little more than a real serial line carries.
const BYTES_PER_PERIOD: usize = 2 << 10;
const PERIOD: Duration = Duration::from_millis(125);

pub struct Console<W> {
    /// Writes to it must not block.
    device: W,
    /// How far into the command's log the copy has come.
    offset: u64,
    /// The unwritten part of a line that reports a gap.
    gap_notice: Vec<u8>,
    period_ends: Instant,
    /// How many more bytes may be written in this period.
    allowance: usize,
}

impl<W: Write> Console<W> {
    pub fn new(device: W, now: Instant) -> Self {
        Self { device, offset: 0, gap_notice: Vec::new(), period_ends: now, allowance: 0 }
    }

    /// Writes as much new output as the rate allows and the device takes.
    pub fn copy_from(&mut self, log: &Log, now: Instant) {
        if now >= self.period_ends {
            self.period_ends = now + PERIOD;
            self.allowance = BYTES_PER_PERIOD;
        }
        while self.allowance > 0 {
            let expected = self.offset;
            let Some((_, output)) = log.read(&mut self.offset) else { return };
            if self.offset > expected && self.gap_notice.is_empty() {
                let dropped = self.offset - expected;
                self.gap_notice = format!("\n[{dropped} bytes came too fast for this log]\n").into();
            }
            let next = if self.gap_notice.is_empty() { output } else { &self.gap_notice };
            let Ok(written @ 1..) = self.device.write(&next[..next.len().min(self.allowance)]) else {
                // The device is full, so the rest waits for the next period.
                self.allowance = 0;
                return;
            };
            self.allowance -= written;
            if self.gap_notice.is_empty() {
                self.offset += written as u64;
            } else {
                self.gap_notice.drain(..written);
            }
        }
    }

    /// When to call `copy_from` again, if output is waiting.
    pub fn deadline(&self, log: &Log) -> Option<Instant> {
        (self.offset < log.end()).then_some(self.period_ends)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lets time pass until the console has caught up, and returns all that it wrote.
    fn drain(mut console: Console<Vec<u8>>, log: &Log) -> String {
        while let Some(deadline) = console.deadline(log) {
            console.copy_from(log, deadline);
        }
        String::from_utf8(console.device).unwrap()
    }

    #[test]
    fn a_burst_is_spread_over_periods_and_arrives_whole() {
        let start = Instant::now();
        let burst: String = (0..5000).map(|number| format!("line {number}\n")).collect();
        let mut log = Log::default();
        log.push(0, burst.as_bytes());
        let mut console = Console::new(Vec::new(), start);
        for (elapsed, periods) in [(Duration::ZERO, 1), (PERIOD / 2, 1), (PERIOD, 2), (PERIOD * 100, 3)] {
            console.copy_from(&log, start + elapsed);
            assert_eq!(console.device.len(), periods * BYTES_PER_PERIOD);
        }
        assert_eq!(drain(console, &log), burst);
    }

    #[test]
    fn output_that_was_dropped_is_counted_and_the_tail_follows() {
        let mut log = Log::default();
        log.push(0, &[b'x'; 10_000]);
        log.push(1, b"the end\n");
        log.trim(8, u64::MAX);
        assert_eq!(
            drain(Console::new(Vec::new(), Instant::now()), &log),
            "\n[10000 bytes came too fast for this log]\nthe end\n"
        );
    }

    #[test]
    fn a_full_device_is_tried_again_in_the_next_period() {
        let start = Instant::now();
        let mut log = Log::default();
        log.push(0, b"more than fits");
        let mut room = [0; 4];
        let mut console = Console::new(&mut room[..], start);
        console.copy_from(&log, start);
        assert_eq!(console.deadline(&log), Some(start + PERIOD));
        assert_eq!(&room, b"more");
    }
}
