//! Opens a home: lists every VM, takes over the VMMs that still run, and clears what a crash left.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::driver::{self, Driver};
use super::events::RESTORES_SHOWN;
use super::{Bus, Clock, Fleet};
use crate::host::files;
use crate::host::settings::{Reloadable, Settings};
use crate::model::{Result, VmId, VmState};
use crate::runtime::{self, Process};
use crate::store::{SnapshotRecord, Store};

impl Fleet {
    /// The caller holds the home's lock. Timers run from `start` on.
    pub async fn open(settings: Settings, bus: Arc<Bus>) -> Result<Arc<Self>> {
        let vms_directory = settings.home.join("vms");
        files::create_private_dir(&vms_directory)?;
        let store = Arc::new(Store::open(&settings.home)?);
        let is_behind = store.health().is_err();
        let mut records = Vec::new();
        let mut snapshots = HashMap::<VmId, Vec<SnapshotRecord>>::new();
        let unreadable = store.catalog.load_vms(|record, own| {
            snapshots.insert(record.id.clone(), own);
            records.push(record);
        })?;
        unreadable.iter().for_each(|vm| log::error!("{}; try: torpor repair", vm.error));
        let is_incomplete = is_behind || !unreadable.is_empty();
        if !is_behind {
            records = super::temporary::clear_leftovers(&store.catalog, records)?;
        }
        bus.recall(store.catalog.restores(RESTORES_SHOWN as u32)?);

        let mut processes = HashMap::new();
        for record in &records {
            if let Some(process) = record.process.as_ref().map(Process::find).transpose()?.flatten() {
                processes.insert(record.id.clone(), process);
            }
        }
        let listed: HashSet<u32> = processes.values().map(Process::pid).collect();
        for stray in runtime::strays(&vms_directory)?
            .into_iter()
            .filter(|process| !is_incomplete && !listed.contains(&process.pid()))
        {
            log::info!("ending the VMM with pid {}, which unfinished work left behind", stray.pid());
            stray.kill().await;
        }

        let mut roster = super::Roster::default();
        roster.meters = super::metering::Meters::load(&store.catalog, &records)?;
        let settings = Arc::new(Reloadable::from(settings));
        let fleet = Arc::new(Self {
            clock: Clock::open(&store.catalog)?,
            runtimes: runtime::Runtimes::installed(settings.clone(), store.clone()),
            settings,
            is_incomplete,
            store,
            bus,
            roster: roster.into(),
            admission: Default::default(),
            meters_saved: Default::default(),
            housekeeping: Default::default(),
            sleepers_changed: Default::default(),
            archivist: Default::default(),
            guest_verbs: Default::default(),
            running_changed: Default::default(),
            restores_under_way: Default::default(),
            queued: Default::default(),
            started: Default::default(),
            stopping: Default::default(),
            working: Default::default(),
        });
        fleet.offer_sleep_verbs();
        for record in records {
            let own_snapshots = snapshots.remove(&record.id).unwrap_or_default();
            let inbox = fleet.roster.lock().add(record.clone(), own_snapshots, None)?;
            if is_behind {
                continue;
            }
            fleet.sync_ports(&record.id);
            let mut driver = Driver::new(fleet.clone(), record);
            if driver.record.state == VmState::Running {
                let process = processes.remove(&driver.record.id);
                driver.reclaim(process).await?;
            }
            driver.spawn(inbox);
        }
        if is_behind {
            return Ok(fleet);
        }
        fleet.store.namespaces().iter().for_each(|namespace| fleet.housekeeping.note_change(namespace, true));
        fleet.housekeeping.note_change(&Default::default(), true);
        Ok(fleet)
    }

    pub fn start(self: &Arc<Self>) {
        if self.store.health().is_err() {
            return;
        }
        self.resume();
        self.started.cancel();
        tokio::spawn(self.clone().sample_forever());
        tokio::spawn(self.clone().keep_house_forever());
        tokio::spawn(self.clone().clear_litter());
        tokio::spawn(self.clone().tend_pool_forever());
        tokio::spawn(self.clone().keep_archive_forever());
    }

    /// In the background, so that no amount of it delays a start. A listed VM's own task clears its directory.
    async fn clear_litter(self: Arc<Self>) {
        for (name, directory) in files::entries(&self.settings.home.join("vms")) {
            let Some(id) = VmId::parse(&name) else { continue };
            let jobs = self.roster.lock().entries.get(&id).map(|entry| entry.jobs.clone());
            match jobs {
                Some(jobs) => drop(jobs.send(driver::job(|vm| Box::pin(vm.clear_directory())))),
                None if self.is_incomplete => {}
                None => tokio::task::block_in_place(|| files::discard(&directory)),
            }
        }
    }
}
