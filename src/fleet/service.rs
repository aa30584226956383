//! What a service manager asks of the fleet: to sleep through the host's shutdown, and to take new settings.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::{StreamExt, stream};

use super::verbs::width;
use super::{Fleet, driver};
use crate::host::failpoint::failpoint;
use crate::host::settings::Settings;
use crate::model::idle::WakeCause;
use crate::model::{Change, ErrorKind, Result, Vm, VmId, VmState};

/// The VMs that only a shutdown put to sleep.
const OWED_WAKES: &str = "owed_wakes";
const ASK_AGAIN: Duration = Duration::from_secs(1);

impl Fleet {
    /// As `stop`, and the next orchestrator wakes those that were awake.
    pub async fn suspend(&self) -> Result<Vec<Vm>> {
        self.stopping.store(true, Ordering::SeqCst);
        let awake: Vec<VmId> = {
            let roster = self.roster.lock();
            let is_awake = |state| matches!(state, VmState::Creating | VmState::Restoring | VmState::Running);
            roster.entries.iter().filter(|(_, it)| is_awake(it.state())).map(|(id, _)| id.clone()).collect()
        };
        // Noted first, since the power may go part of the way through.
        self.change_owed_wakes(|owed| owed.extend(awake.iter().cloned()));
        awake.iter().for_each(|id| self.pin_until_woken(id));
        let hibernated = self.stop().await;
        failpoint("suspend.hibernated").and(hibernated)
    }

    /// Call it before timers run: a VM that would still be awake must not expire for having slept.
    pub(super) fn resume(self: &Arc<Self>) {
        let owed = self.owed_wakes();
        if owed.is_empty() {
            return;
        }
        owed.iter().for_each(|id| self.pin_until_woken(id));
        let fleet = self.clone();
        tokio::spawn(stream::iter(owed).for_each_concurrent(width(), move |id| fleet.clone().wake_owed(id)));
    }

    fn pin_until_woken(&self, id: &VmId) {
        self.pin(id, OWED_WAKES, Some("it is about to wake".into()));
    }

    /// The pin lasts for as long as the wake is owed, also through a stop, which may yet be called off.
    async fn wake_owed(self: Arc<Self>, id: VmId) {
        failpoint("resume.begun").unwrap_or_default();
        let vm = id.clone().into();
        let failure = loop {
            let arrival = self.arrival(&vm).by(WakeCause::Startup);
            let woken = self.call(&vm, move |vm| {
                Box::pin(async move {
                    match vm.record.state == VmState::Hibernated && !vm.record.schedule.held {
                        true => vm.restore(arrival).await.map(drop),
                        false => Ok(()),
                    }
                })
            });
            match woken.await {
                Err(error) if error.message.ends_with(&driver::stopping().message) => {
                    tokio::time::sleep(ASK_AGAIN).await
                }
                woken => break woken.err().filter(|error| error.kind != ErrorKind::NotFound),
            }
        };
        failure.into_iter().for_each(|error| self.warn(Some(&id), format!("after the shutdown: {error}")));
        self.change_owed_wakes(|owed| {
            // A new shutdown may have noted it again.
            if !self.stopping.load(Ordering::SeqCst) {
                owed.remove(&id);
                self.pin(&id, OWED_WAKES, None);
            }
        });
    }

    fn owed_wakes(&self) -> HashSet<VmId> {
        let owed = self.store.catalog.setting(OWED_WAKES).inspect_err(|error| log::warn!("{error}"));
        owed.ok().flatten().unwrap_or_default()
    }

    /// A failure costs a wake at most, so it stops no hibernation.
    fn change_owed_wakes(&self, change: impl FnOnce(&mut HashSet<VmId>)) {
        static ONE_AT_A_TIME: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let noted = tokio::task::block_in_place(|| {
            let _turn = ONE_AT_A_TIME.lock();
            let mut owed = self.owed_wakes();
            change(&mut owed);
            self.store.catalog.commit(|transaction| transaction.put_setting(OWED_WAKES, &owed))
        });
        noted.unwrap_or_else(|error| log::warn!("cannot note which VMs to wake at the next start: {error}"));
    }

    /// Cuts the connections that are no longer allowed, and has every timer look at its deadline again.
    pub fn reconfigure(&self, settings: Settings) {
        if !self.settings.replace(settings) {
            return;
        }
        self.housekeeping.ask();
        self.reconsider_archive();
        self.bus.publish(Change::Status(self.status()));
        let mut roster = self.roster.lock();
        for entry in roster.entries.values() {
            entry.egress.rules_changed(self.namespace_egress(&entry.record.namespace));
            entry.vigil.update(|_| {});
            let _ = entry.jobs.send(driver::job(|_| Box::pin(async {})));
        }
        Vec::from_iter(roster.entries.keys().cloned()).iter().for_each(|id| self.announce(&mut roster, id));
    }
}
