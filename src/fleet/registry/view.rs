//! VMs and snapshots as clients see them.

use std::sync::Arc;

use super::entry::{Entry, Figures, SnapshotFigures};
use super::table::Table;
use crate::fleet::clock::Clock;
use crate::host::facts;
use crate::host::settings::Settings;
use crate::model::auto_idle::{self, Presence};
use crate::model::idle::IdleStatus;
use crate::model::retention::Moment;
use crate::model::standby::WantedBy;
use crate::model::units::Idle;
use crate::model::{Name, Snapshot, Tier, Timestamp, Vm, VmState};
use crate::store::{SnapshotRecord, Warm};

pub struct Viewer<'a> {
    pub table: &'a Table,
    pub settings: Arc<Settings>,
    pub clock: &'a Clock,
    pub warm: &'a Warm,
}

/// How much of a VM's work would survive the loss of its guest or, with a mirror, of its host.
struct Safety {
    last_safe_at: Option<Timestamp>,
    is_all_safe: bool,
}

impl Viewer<'_> {
    pub fn vm(&self, entry: &Entry) -> Vm {
        let record = &entry.record;
        let running = entry.running();
        let date = |moment: Option<Moment>| moment.map(|moment| self.clock.date_of(moment));
        let deadline = date(self.deadline(entry));
        let (expires_at, deletes_at) = match record.state() {
            VmState::Expired => (date(Some(record.since)), deadline),
            VmState::Removed => (None, deadline),
            _ => (deadline, None),
        };
        let status = match running {
            Some(running) if entry.state() == VmState::Running => {
                running.idle.status(&record.schedule, &self.settings.config.idle)
            }
            _ => IdleStatus::default(),
        };
        let namespace_egress = match self.settings.config.egress.get(&record.namespace) {
            Some(rules) if !record.network.isolated => rules.clone(),
            _ => Vec::new(),
        };
        let standby_bytes = entry.standby().map_or(0, |standby| standby.memory_bytes);
        let figures = self.figures(entry);
        let safety = self.safety(entry);
        Vm {
            id: record.id.clone(),
            name: record.name.clone(),
            namespace: record.namespace.clone(),
            state: entry.state(),
            pid: running.map(|running| running.process.pid()),
            standby_pid: entry.standby().map(|standby| standby.process.pid()),
            no_standby_reason: standby_obstacle(entry).map(String::from),
            tier: figures.tier,
            parent: self.parent_name(entry),
            forked_by: record.forked_by.clone(),
            runner: record.runner.clone(),
            is_dry_run: record.is_sealed(),
            parent_id: record.parent.as_ref().map(|(id, _)| id.clone()),
            memory_bytes: running.map_or(standby_bytes, |running| running.memory_bytes),
            released_bytes: record.released_bytes(),
            stored_bytes: figures.stored_bytes,
            expires_at,
            deletes_at,
            pinned: if record.schedule.held { Some("it is held".into()) } else { entry.pin().cloned() },
            retain: record.retain,
            renew: record.renew,
            cpu_percent: running.map(|running| running.cpu_percent),
            health: entry.health().cloned().map(Box::new),
            idle: record.schedule.idle,
            idle_decision: self.idle_decision(entry),
            sleeps_at: date(status.sleeps_at),
            kept_awake_by: status.kept_awake_by,
            wakes_at: date(record.schedule.wakes_at),
            woken_by: record.schedule.woken_by,
            held: record.schedule.held,
            ports: record.network.ports.clone(),
            forwards: record.network.forwards.clone(),
            egress: record.network.egress.clone(),
            namespace_egress,
            isolated: record.network.isolated,
            refused: entry.transient.as_ref().map(|transient| transient.refused.clone()).unwrap_or_default(),
            connections: None,
            memory_limit_bytes: record.machine.memory_bytes,
            cpus: record.machine.cpus,
            disk_bytes: record.machine.disk_bytes,
            image: record.image_name().clone(),
            mounts: record.machine.mounts.iter().map(|mounted| mounted.mount.clone()).collect(),
            replaced_images: Vec::new(),
            backend: record.machine.backend,
            accelerator: record.machine.accelerator,
            labels: record.labels.clone(),
            created_at: record.created_at,
            slept_at: date(record.lifecycle.asleep().map(|asleep| asleep.captured_at)),
            longest_absence_seconds: record.longest_absence_seconds,
            usual_absence_seconds: record.absences.median_seconds(),
            snapshot: record.lifecycle.head().cloned(),
            checkpoint_every: record.checkpoint_every,
            last_safe_at: safety.last_safe_at,
            is_safe: safety.is_all_safe,
            archived_bytes: record.archive.as_ref().map_or(0, |mark| mark.bytes),
            adopted_by: record.adopted_by().cloned(),
            node: facts::node_name().map(String::from),
            failover: record.failover,
            last_wake: record.last_wake.as_deref().cloned(),
            blocked: record.lifecycle.blocked().map(|blocked| blocked.reason.clone()),
            run: record.workload.run.clone(),
            restart: record.workload.restart,
            main: record.main.as_deref().copied(),
            variables: record.workload.env.keys().cloned().collect(),
            credentials: record.workload.credentials.clone(),
            reason: record.lifecycle.failure().map(|failure| failure.reason.clone()),
            warnings: warnings(entry),
        }
    }

    pub fn snapshot(&self, entry: &Entry, snapshot: &SnapshotRecord) -> Snapshot {
        let SnapshotFigures { figures, is_latest, expiry } = self.snapshot_figures(entry, snapshot);
        Snapshot {
            id: snapshot.id.clone(),
            vm: entry.record.name.clone(),
            vm_id: snapshot.vm.clone(),
            namespace: entry.record.namespace.clone(),
            depth: snapshot.depth,
            tier: self.tier(entry, snapshot),
            cause: snapshot.cause,
            stored_bytes: figures.stored_bytes,
            written_bytes: snapshot.written_bytes,
            paused_ms: snapshot.paused_ms,
            created_at: snapshot.created_at,
            expires_at: expiry.map(|expiry| self.clock.date_of(expiry)),
            latest: is_latest,
            needs: snapshot.origin.needs(),
            images: snapshot
                .origin
                .hardware
                .images(&entry.record.image)
                .map(|(name, _)| name.clone())
                .collect(),
        }
    }

    pub fn figures(&self, entry: &Entry) -> Figures {
        let tier = if is_asleep(entry) { entry.head().map(|head| self.tier(entry, head)) } else { None };
        let shares = entry.snapshots().map(|snapshot| self.table.stored_bytes(entry, snapshot));
        Figures { tier, stored_bytes: shares.sum() }
    }

    pub fn snapshot_figures(&self, entry: &Entry, snapshot: &SnapshotRecord) -> SnapshotFigures {
        let is_latest = entry.is_head(&snapshot.id);
        SnapshotFigures {
            figures: Figures {
                tier: Some(self.tier(entry, snapshot)),
                stored_bytes: self.table.stored_bytes(entry, snapshot),
            },
            is_latest,
            expiry: if is_latest { self.deadline(entry) } else { entry.expiry_of(snapshot) },
        }
    }

    fn idle_decision(&self, entry: &Entry) -> Option<String> {
        if entry.record.schedule.idle != Idle::Auto {
            return None;
        }
        let config = &self.settings.config.idle;
        let presence = match entry.standby().map(|standby| standby.wanted_by) {
            Some(WantedBy::User) => Presence::Requested,
            Some(WantedBy::Policy) => Presence::Chosen,
            None => Presence::Absent(standby_obstacle(entry)),
        };
        match entry.record.state() {
            VmState::Running => Some(auto_idle::explain_awake(config)),
            VmState::Hibernated => Some(entry.outlook().explain(presence, config, self.clock.now())),
            _ => None,
        }
    }

    /// The name that the parent has now or, once it has gone, the name that it had at the fork.
    fn parent_name(&self, entry: &Entry) -> Option<Name> {
        let (id, name_at_fork) = entry.record.parent.as_ref()?;
        Some(self.table.entries.get(id).map_or(name_at_fork, |parent| &parent.record.name).clone())
    }

    fn deadline(&self, entry: &Entry) -> Option<Moment> {
        entry.countdown(false).deadline(&self.settings.config.retention)
    }

    fn tier(&self, entry: &Entry, snapshot: &SnapshotRecord) -> Tier {
        if entry.record.is_away() {
            Tier::Archive
        } else if self.warm.has(&snapshot.manifest) {
            Tier::Warm
        } else {
            Tier::Cold
        }
    }

    fn safety(&self, entry: &Entry) -> Safety {
        let Some(head) = entry.head() else { return Safety { last_safe_at: None, is_all_safe: false } };
        let is_mirrored = self.settings.config.archive.is_mirroring() || entry.record.failover;
        if !is_mirrored || entry.record.adopted_by().is_some() {
            return Safety { last_safe_at: entry.captured_until(), is_all_safe: is_asleep(entry) };
        }
        let copy = entry.record.archive.as_ref().and_then(|mark| mark.safe);
        Safety {
            last_safe_at: copy.map(|(_, until)| until),
            is_all_safe: is_asleep(entry) && copy.is_some_and(|(manifest, _)| manifest == head.manifest),
        }
    }
}

fn standby_obstacle(entry: &Entry) -> Option<&str> {
    entry.standby_state()?.obstacle.as_deref()
}

/// Whether all that the VM holds is in its head.
fn is_asleep(entry: &Entry) -> bool {
    !matches!(entry.record.state(), VmState::Running | VmState::Failed)
}

fn warnings(entry: &Entry) -> Vec<String> {
    let record = &entry.record;
    let mut warnings = Vec::from_iter(entry.absence_warning());
    if let Some(host) = record.adopted_by() {
        warnings.push(format!("the host {host} has adopted it"));
    }
    if let Some(error) = &record.renewal_error {
        warnings.push(format!("its renewal failed: {error}"));
    }
    if let Some(blocked) = record.lifecycle.blocked() {
        warnings.push(format!("it takes no work: {}", blocked.reason));
    }
    if entry.running().is_some_and(|running| running.is_paused_for_disk) {
        warnings.push("it is paused because the host's disk is full, and goes on when there is room".into());
    }
    if let Some(transient) = &entry.transient {
        warnings.extend(transient.warnings.values().cloned());
    }
    warnings
}
