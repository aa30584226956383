//! VMs, snapshots and the fleet as clients see them.

use std::time::Duration;

use super::Fleet;
use super::roster::{Entry, Held, Roster};
use crate::host::facts;
use crate::model::retention::{self, Countdown, Moment};
use crate::model::{Change, Result, Snapshot, Status, Tier, Timestamp, Vm, VmId, VmRef, VmState};
use crate::store::SnapshotRecord;

impl Entry {
    pub fn countdown(&self, warned: bool) -> Countdown {
        let record = &self.record;
        let pinned = !self.pins.is_empty() || record.schedule.held;
        let evidence =
            self.snapshots.iter().map(|held| &held.record).filter(|_| record.state == VmState::Expired);
        Countdown {
            state: record.state,
            // Evidence outlasts the retention of the VM that it is about.
            since: evidence
                .filter_map(|it| Some(it.since + it.retain?.duration()?))
                .fold(record.since, Moment::max),
            retain: record.retain,
            renew: record.renew,
            pinned,
            held: record.schedule.held,
            warned,
        }
    }

    /// When a snapshot other than the head expires.
    pub fn expiry_of(&self, snapshot: &SnapshotRecord) -> Option<Moment> {
        let retain = snapshot.retain.unwrap_or(self.record.retain).duration()?;
        (self.record.head.as_ref() != Some(&snapshot.id)).then(|| snapshot.since + retain)
    }

    pub fn absence_warning(&self) -> Option<String> {
        let longest = self.record.longest_absence_seconds.map(Duration::from_secs);
        retention::absence_warning(longest, self.record.retain, self.record.renew)
    }
}

impl Fleet {
    fn tier(&self, entry: &Entry, snapshot: &SnapshotRecord) -> Tier {
        match self.store.warm.has(&snapshot.manifest) {
            _ if entry.record.is_away() => Tier::Archive,
            true => Tier::Warm,
            false => Tier::Cold,
        }
    }

    /// Up to when a VM's work is in a safe copy, and whether that is all of it.
    fn safety(&self, entry: &Entry) -> (Option<Timestamp>, bool) {
        let Some(head) = entry.head() else { return (None, false) };
        let is_asleep = !matches!(entry.record.state, VmState::Running | VmState::Failed);
        if !self.settings.config.archive.is_mirroring() || entry.record.adopted_by().is_some() {
            return (entry.captured_until(), is_asleep);
        }
        let copy = entry.record.archive.as_ref().and_then(|mark| mark.safe);
        (
            copy.map(|(_, until)| until),
            is_asleep && copy.is_some_and(|(manifest, _)| manifest == head.manifest),
        )
    }

    /// The two figures of a VM that change without a commit.
    pub(super) fn tier_and_size(&self, entry: &Entry) -> (Option<Tier>, u64) {
        let is_asleep = !matches!(entry.record.state, VmState::Running | VmState::Failed);
        let tier = entry.head().filter(|_| is_asleep).map(|head| self.tier(entry, head));
        (tier, entry.snapshots.iter().map(|held| held.stored_bytes).sum())
    }

    pub(super) fn view(&self, roster: &Roster, entry: &Entry) -> Vm {
        let (record, hardware) = (&entry.record, &entry.record.hardware);
        let usage = roster.running.get(&record.id);
        let (tier, stored_bytes) = self.tier_and_size(entry);
        let deadline =
            entry.countdown(false).deadline(&self.settings.config.retention).map(|it| self.clock.date_of(it));
        let (expires_at, deletes_at) = match record.state {
            VmState::Expired => (Some(self.clock.date_of(record.since)), deadline),
            VmState::Removed => (None, deadline),
            _ => (deadline, None),
        };
        let blocked = record.blocked.as_ref().filter(|_| usage.is_some()).map(|it| it.reason.clone());
        let warnings = [
            entry.absence_warning(),
            record.adopted_by().map(|host| format!("the host {host} has adopted it")),
            self.archivist.fault(&record.id),
            record.renewal_error.as_ref().map(|error| format!("its renewal failed: {error}")),
            blocked.as_ref().map(|reason| format!("it takes no work: {reason}")),
        ];
        let (last_safe_at, is_safe) = self.safety(entry);
        let (verdict, network) = (self.verdict(entry), &record.network);
        Vm {
            id: record.id.clone(),
            name: record.name.clone(),
            namespace: record.namespace.clone(),
            state: entry.state(),
            pid: usage.map(|usage| usage.process.pid()),
            tier,
            parent: record.parent.as_ref().map(|(_, name)| name.clone()),
            parent_id: record.parent.as_ref().map(|(id, _)| id.clone()),
            memory_bytes: usage.map_or(0, |usage| usage.memory_bytes),
            released_bytes: entry.released_bytes(),
            stored_bytes,
            expires_at,
            deletes_at,
            pinned: record.schedule.held.then(|| "it is held".into()).or(entry.pins.values().next().cloned()),
            retain: record.retain,
            renew: record.renew,
            cpu_percent: usage.map(|usage| usage.cpu_percent),
            idle: record.schedule.idle,
            sleeps_at: verdict.sleeps_at.map(|it| self.clock.date_of(it)),
            kept_awake_by: verdict.kept_awake_by,
            wakes_at: record.schedule.wakes_at.map(|it| self.clock.date_of(it)),
            woken_by: record.schedule.woken_by,
            held: record.schedule.held,
            ports: network.ports.clone(),
            forwards: network.forwards.clone(),
            egress: network.egress.clone(),
            namespace_egress: if network.isolated { &[] } else { self.namespace_egress(&record.namespace) }
                .to_vec(),
            isolated: network.isolated,
            refused: entry.egress.refused(),
            memory_limit_bytes: hardware.memory_bytes,
            cpus: hardware.cpus,
            disk_bytes: hardware.disk_bytes,
            image: record.image.clone(),
            backend: hardware.backend,
            accelerator: hardware.accelerator,
            labels: record.labels.clone(),
            created_at: record.created_at,
            slept_at: record.slept_at.filter(|_| usage.is_none()).map(|it| self.clock.date_of(it)),
            longest_absence_seconds: record.longest_absence_seconds,
            snapshot: record.head.clone(),
            checkpoint_every: record.checkpoint_every,
            last_safe_at,
            is_safe,
            archived_bytes: record.archive.as_ref().map_or(0, |mark| mark.bytes),
            adopted_by: record.adopted_by().cloned(),
            last_wake: record.last_wake.clone(),
            blocked,
            run: record.workload.run.clone(),
            credentials: record.workload.credentials.clone(),
            reason: record.reason.clone(),
            warnings: warnings
                .into_iter()
                .chain(entry.listeners.iter().map(|it| it.fault()))
                .flatten()
                .collect(),
        }
    }

    pub(super) fn snapshot_view(&self, entry: &Entry, Held { record, stored_bytes }: &Held) -> Snapshot {
        let latest = entry.record.head.as_ref() == Some(&record.id);
        let expiry = match latest {
            true => entry.countdown(false).deadline(&self.settings.config.retention),
            false => entry.expiry_of(record),
        };
        Snapshot {
            id: record.id.clone(),
            vm: entry.record.name.clone(),
            vm_id: record.vm.clone(),
            namespace: entry.record.namespace.clone(),
            depth: record.depth,
            tier: self.tier(entry, record),
            cause: record.cause,
            stored_bytes: *stored_bytes,
            written_bytes: record.written_bytes,
            paused_ms: record.paused_ms,
            created_at: record.created_at,
            expires_at: expiry.map(|it| self.clock.date_of(it)),
            latest,
            needs: record.origin.needs(),
        }
    }

    /// Tells the clients how a VM and its snapshots stand.
    pub(super) fn announce(&self, roster: &mut Roster, id: &VmId) {
        let Some(entry) = roster.entries.get_mut(id) else { return };
        entry.announced = self.tier_and_size(entry);
        self.meter(roster, id, None);
        if let Some(entry) = roster.entries.get(id).filter(|_| self.bus.has_listeners()) {
            self.bus.publish(Change::Vm(Box::new(self.view(roster, entry))));
            for held in &entry.snapshots {
                self.bus.publish(Change::Snapshot(Box::new(self.snapshot_view(entry, held))));
            }
        }
    }

    pub fn vm(&self, vm: &VmRef) -> Result<Vm> {
        let roster = self.roster.lock();
        Ok(self.view(&roster, roster.find(vm)?))
    }

    /// By namespace and name, and then those removed.
    pub fn vms(&self, include_removed: bool) -> Vec<Vm> {
        let roster = self.roster.lock();
        let is_removed = |entry: &&Entry| entry.record.state == VmState::Removed;
        let named =
            roster.names.values().filter_map(|id| roster.entries.get(id)).filter(|entry| !is_removed(entry));
        let mut removed: Vec<&Entry> =
            roster.entries.values().filter(|it| include_removed && is_removed(it)).collect();
        removed.sort_by_key(|entry| entry.record.since);
        named.chain(removed).map(|entry| self.view(&roster, entry)).collect()
    }

    /// Oldest first. Those of a removed VM are listed only under its id.
    pub fn snapshots(&self, vm: Option<&VmRef>) -> Result<Vec<Snapshot>> {
        let roster = self.roster.lock();
        let entries: Vec<&Entry> = match vm {
            Some(vm) => vec![roster.find(vm)?],
            None => roster.names.values().filter_map(|id| roster.entries.get(id)).collect(),
        };
        let views = entries
            .into_iter()
            .flat_map(|entry| entry.snapshots.iter().map(|held| self.snapshot_view(entry, held)));
        let mut snapshots: Vec<Snapshot> = views.collect();
        if vm.is_none() {
            snapshots.sort_by_key(|snapshot| snapshot.created_at);
        }
        Ok(snapshots)
    }

    pub fn status(&self) -> Status {
        let preferred = self.runtimes.preferred();
        let totals = self.housekeeping.totals();
        Status {
            pid: std::process::id(),
            backend: preferred.map(|(backend, _)| backend),
            accelerator: preferred.map(|(_, accelerator)| accelerator),
            version: env!("CARGO_PKG_VERSION").into(),
            host: facts::host_name(),
            host_memory_bytes: facts::memory().map_or(0, |memory| memory.total),
            stored_bytes: totals.namespaces.values().map(|it| it.stored_bytes).sum(),
            logical_bytes: totals.namespaces.values().map(|it| it.logical_bytes).sum(),
            warm_bytes: totals.warm_bytes,
            pool: *self.runtimes.pool_status().borrow(),
            warm_budget_bytes: self.settings.config.store.warm_budget.0,
        }
    }

    /// Brings the measured figures up to date, for a client that is about to read them.
    pub async fn refresh(&self) {
        self.follow_date();
        self.housekeeping.settle().await;
        tokio::task::block_in_place(|| self.measure());
    }

    pub(super) fn follow_date(&self) {
        if self.clock.follow_date(&self.store.catalog) {
            log::info!("the host's date was changed; every countdown keeps the time that it had left");
            let mut roster = self.roster.lock();
            Vec::from_iter(roster.entries.keys().cloned())
                .iter()
                .for_each(|id| self.announce(&mut roster, id));
        }
    }
}
