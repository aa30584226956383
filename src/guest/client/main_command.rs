//! Has the agent supervise the VM's main command, and hears from it how that command fares.

use super::{Guest, expect_done, reply_or_error, unexpected};
use crate::guest::wire::{self, MainPhase, Reply, Request};
use crate::host;
use crate::model::{MainExit, MainState, MainStatus, Restart, Result, Timestamp};

impl Guest {
    pub fn can_supervise(&self) -> bool {
        self.has_capability(wire::SUPERVISES)
    }

    /// Makes `argv` the main command. The agent first stops any other, and leaves this one alone if it has it.
    pub async fn supervise(&self, argv: Option<Vec<String>>, restart: Restart) -> Result<()> {
        let wanted = wire::MainCommand {
            argv,
            restarts_after_success: restart == Restart::Always,
            restarts_after_failure: restart != Restart::Never,
        };
        expect_done(self.ask(&Request::Supervise(wanted)).await?)
    }

    /// Waits, with no time limit, for a revision other than `seen`, and returns it with the status.
    pub async fn next_main_status(&self, seen: Option<u64>) -> Result<(u64, Option<MainStatus>)> {
        let payload = wire::json(&Request::WatchMain { seen });
        let (_, answer) = self.0.shared.with(|session| session.request(&payload, false))?;
        let Reply::Main(report) = reply_or_error(answer.await)? else { return Err(unexpected()) };
        // A workload can set the guest's clock to any time.
        let latest = host::now().millis();
        let exit = |(status, unix_ms): (i32, u64)| MainExit {
            status,
            at: Timestamp::from_millis(unix_ms.min(latest)),
        };
        let status = report.phase.map(|phase| MainStatus {
            state: match phase {
                MainPhase::Running => MainState::Running,
                MainPhase::Restarting => MainState::Restarting,
                MainPhase::Exited => MainState::Exited,
            },
            restarts: report.restarts,
            last_exit: report.last_exit.map(exit),
        });
        Ok((report.revision, status))
    }
}
