//! Tells the runtimes which VMs are likeliest to wake next.

use std::sync::Arc;
use std::time::Duration;

use super::Fleet;
use crate::model::{Change, VmState};
use crate::store::{MachineSpec, VmRow};

/// Finding the latest sleepers reads every record, so a burst of changes is taken together.
const PAUSE: Duration = Duration::from_millis(200);

impl Fleet {
    pub(super) async fn tend_pool_forever(self: Arc<Self>) {
        self.runtimes.start();
        let mut status = self.runtimes.pool_status();
        self.sleepers_changed.notify_one();
        loop {
            tokio::select! {
                () = self.sleepers_changed.notified() => self.runtimes.want_pooled(self.latest_sleepers()),
                Ok(()) = status.changed() => self.bus.publish(Change::Status(self.status())),
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    fn latest_sleepers(&self) -> Vec<MachineSpec> {
        let roster = self.roster.lock();
        let records = roster.entries.values().map(|entry| &entry.record);
        let mut asleep: Vec<_> = records
            .filter(|vm| vm.state == VmState::Hibernated && !vm.schedule.held && !vm.is_away())
            .collect();
        let count = usize::from(self.settings.config.pool.vmms);
        let latest_first = |a: &&VmRow, b: &&VmRow| (b.since, &b.id).cmp(&(a.since, &a.id));
        if count < asleep.len() {
            asleep.select_nth_unstable_by(count, latest_first);
            asleep.truncate(count);
        }
        asleep.sort_unstable_by(latest_first);
        asleep.iter().map(|record| record.hardware.clone()).collect()
    }
}
