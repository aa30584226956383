//! `--checkpoint-every`: captures a running VM on a timer, so that a lost host costs little of its work.

use super::Driver;
use crate::model::retention::Moment;
use crate::model::{Cause, VmState};

impl Driver {
    /// Counted from the end of the last capture, so that a slow one cannot keep the guest paused for good.
    fn next_checkpoint(&self) -> Option<Moment> {
        let record = &self.record;
        let is_working = record.state == VmState::Running && record.temporary.is_none();
        let every = record.checkpoint_every.duration().filter(|_| is_working)?;
        let captured = self.head().map(|head| head.since).unwrap_or_default();
        Some(captured.max(record.since).max(self.checkpoint_tried_at) + every)
    }

    pub(super) async fn checkpoint_falls_due(&self) {
        self.fleet.started.cancelled().await;
        let Some(at) = self.next_checkpoint() else { return std::future::pending().await };
        tokio::time::sleep(at.since(self.fleet.clock.now())).await;
    }

    pub(super) async fn take_timed_checkpoint(&mut self) {
        if let Ok(_working) = self.fleet.working.clone().try_read_owned()
            && let Err(error) = self.checkpoint(Cause::Timer).await
        {
            self.fleet.warn(Some(&self.record.id), format!("cannot checkpoint {}: {error}", self.name()));
        }
        self.checkpoint_tried_at = self.fleet.clock.now();
    }
}
