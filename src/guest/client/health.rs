//! Asks a guest how it is and what it runs. None of this counts as activity, so it keeps no VM awake.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::{Guest, expect_done, unexpected};
use crate::guest::wire::{self, Reply, Request};
use crate::model::{GuestProcess, KillRequest, Result, text};

/// CPU use that was counted over a shorter time is mostly noise, and over a longer one is out of date.
const GOOD_WINDOW_MS: std::ops::Range<u64> = 400..6000;
const SECOND_LOOK_AFTER: Duration = Duration::from_millis(500);
const LONGEST_NAME: usize = 32;
const LONGEST_COMMAND: usize = 500;

/// The bytes that have crossed the guest's network connections in this session.
#[derive(Debug, Clone, Copy)]
pub struct Traffic {
    pub received: u64,
    pub sent: u64,
}

impl Guest {
    pub fn reports_health(&self) -> bool {
        self.has_capability(wire::REPORTS_HEALTH)
    }

    pub async fn health(&self) -> Result<wire::Health> {
        let Reply::Health(mut health) = self.ask(&Request::Health).await? else { return Err(unexpected()) };
        if let Some(kill) = &mut health.last_oom_kill {
            kill.program = kill.program.as_deref().map(short_name);
        }
        Ok(health)
    }

    pub fn traffic(&self) -> Traffic {
        let shared = &self.0.shared;
        Traffic {
            received: shared.bytes_to_guest.load(Ordering::Relaxed),
            sent: shared.bytes_from_guest.load(Ordering::Relaxed),
        }
    }

    /// The busiest come first. Their texts are raw.
    pub async fn processes(&self) -> Result<Vec<GuestProcess>> {
        let mut answer = self.ask_for_processes().await?;
        if !GOOD_WINDOW_MS.contains(&answer.window_ms) {
            tokio::time::sleep(SECOND_LOOK_AFTER).await;
            answer = self.ask_for_processes().await?;
        }
        let window_ms = answer.window_ms.max(1) as f32;
        let listed = answer.processes.into_iter().take(wire::MAX_PROCESSES).map(|process| GuestProcess {
            pid: process.pid,
            user: short_name(&process.user),
            program: short_name(&process.program),
            command: text::shorten(&process.command, LONGEST_COMMAND).into_owned(),
            cpu_percent: (process.cpu_ms as f32 / window_ms * 1000.0).round() / 10.0,
            memory_bytes: process.memory_bytes,
            started: process.started,
        });
        Ok(listed.collect())
    }

    async fn ask_for_processes(&self) -> Result<wire::Processes> {
        match self.ask(&Request::Processes).await? {
            Reply::Processes(processes) => Ok(processes),
            _ => Err(unexpected()),
        }
    }

    pub async fn kill(&self, request: &KillRequest) -> Result<()> {
        let KillRequest { pid, signal, started } = *request;
        expect_done(self.ask(&Request::Kill { pid, signal, started }).await?)
    }
}

fn short_name(name: &str) -> String {
    text::shorten(name, LONGEST_NAME).into_owned()
}
