//! Forks. A child is born asleep, as one more record of its parent's manifest, and costs nothing until it wakes.

use super::Driver;
use crate::fleet::roster::Changes;
use crate::host::{self, failpoint::failpoint};
use crate::model::idle::Schedule;
use crate::model::lifecycle::Verb;
use crate::model::*;
use crate::store::{Part, SnapshotRecord, Temporary, VmRow};

impl Driver {
    pub async fn fork(&mut self, request: ForkRequest) -> Result<Vec<VmId>> {
        self.fork_as(request, None).await
    }

    /// Makes a temporary fork a VM like any other.
    pub fn make_lasting(&mut self) -> Result<Vm> {
        self.commit(self.record.clone().with_purpose(None), Changes::default())?;
        self.view()
    }

    pub async fn fork_as(&mut self, request: ForkRequest, purpose: Option<Temporary>) -> Result<Vec<VmId>> {
        self.admit(Verb::Fork)?;
        let forked = self.try_fork(request, purpose).await;
        forked.map_err(|error| self.explain(Verb::Fork, error))
    }

    async fn try_fork(&mut self, request: ForkRequest, purpose: Option<Temporary>) -> Result<Vec<VmId>> {
        let count = request.count.unwrap_or(1);
        if !(1..=MAX_FORKS_AT_ONCE).contains(&count) {
            return Err(Error::invalid(format!(
                "a fork makes from 1 to {MAX_FORKS_AT_ONCE} children, not {count}"
            )));
        }
        let prefix = request.prefix.unwrap_or_else(|| self.record.name.clone());
        child_name(&prefix, count)?;
        let is_counted = purpose != Some(Temporary::Sealed);
        if is_counted {
            self.check_quota_for_forks(count, request.hibernated)?;
        }
        self.bring_back().await?;
        let source = match (request.snapshot, self.head()) {
            (Some(id), _) => self.full_snapshot(&id)?,
            (None, Some(head)) if self.record.state == VmState::Hibernated => head,
            (None, _) => self.checkpoint(Cause::Fork).await?,
        };
        if !request.hibernated {
            self.share_memory(&source).await?;
        }

        let mut changes = Changes::default();
        let mut inboxes = Vec::new();
        let reserved = self.reserve_children(
            (&prefix, count),
            is_counted,
            &source,
            request.inherit_egress,
            &mut changes,
            &mut inboxes,
        );
        changes.vms = changes.vms.into_iter().map(|child| child.with_purpose(purpose)).collect();
        let ids: Vec<VmId> = changes.vms.iter().map(|child| child.id.clone()).collect();
        if let Err(error) =
            reserved.and_then(|()| failpoint("fork.reserved")).and_then(|()| self.fleet.commit(changes))
        {
            let mut roster = self.fleet.roster.lock();
            ids.into_iter().for_each(|id| self.fleet.forget(&mut roster, id));
            return Err(error);
        }
        failpoint("fork.committed").unwrap_or_default();
        log::info!("made {} of {}", crate::model::text::count(count as usize, "fork"), self.name());
        for (id, inbox) in ids.iter().zip(inboxes) {
            let Some(record) = self.fleet.roster.lock().entries.get(id).map(|it| it.record.clone()) else {
                continue;
            };
            let child = Driver::new(self.fleet.clone(), record);
            child.set_phase(None);
            child.spawn(inbox);
        }
        Ok(ids)
    }

    /// Refuses before any work is done. Names and memory are checked again as they are claimed.
    fn check_quota_for_forks(&self, count: u32, asleep: bool) -> Result<()> {
        let (fleet, namespace) = (&self.fleet, &self.record.namespace);
        fleet.check_storage_quota(namespace)?;
        let roster = fleet.roster.lock();
        fleet.check_vm_quota(&roster, namespace, count as usize)?;
        let memory = u64::from(count) * self.record.hardware.memory_bytes;
        if asleep { Ok(()) } else { fleet.check_memory_quota(&roster, namespace, None, memory) }
    }

    /// Makes the one flat file that all the children map, from the parent's own if that is quicker.
    async fn share_memory(&self, source: &SnapshotRecord) -> Result<()> {
        let (lease, chunks) = (self.fleet.store.warm.lease(source.manifest)?, self.chunks()?);
        let seed = self.live.as_ref().and_then(|live| live.machine.mapped());
        host::blocking(move || {
            // If this fails the file is unpacked from the store, which reports any fault that matters.
            let _ = seed.map(|seed| lease.derive_memory(&chunks, &seed));
            lease
                .ensure(&chunks, &[Part::Memory, Part::State])
                .map(|damage| damage.iter().for_each(|line| log::warn!("{line}")))
        })
        .await
    }

    /// Takes the next free numbers.
    fn reserve_children(
        &self,
        (prefix, count): (&Name, u32),
        is_counted: bool,
        source: &SnapshotRecord,
        inherit_egress: bool,
        changes: &mut Changes,
        inboxes: &mut Vec<super::Inbox>,
    ) -> Result<()> {
        let (now, created_at) = (self.fleet.clock.now(), host::now());
        let is_asleep_in_source =
            self.record.state == VmState::Hibernated && self.record.head.as_ref() == Some(&source.id);
        let frozen_at = match self.record.slept_at {
            Some(slept_at) if is_asleep_in_source => slept_at,
            _ => now.before(created_at.since(source.created_at)),
        };
        let mut roster = self.fleet.roster.lock();
        if is_counted {
            self.fleet.check_vm_quota(&roster, &self.record.namespace, count as usize)?;
        }
        for number in 1.. {
            if inboxes.len() == count as usize {
                break;
            }
            let name = child_name(prefix, number)?;
            if roster
                .names
                .contains_key(&FullName { namespace: self.record.namespace.clone(), name: name.clone() })
            {
                continue;
            }
            let (id, head) = (VmId::from_random(host::random()), SnapshotId::from_random(host::random()));
            let child = VmRow {
                id: id.clone(),
                name,
                state: VmState::Hibernated,
                since: now,
                process: None,
                head: Some(head.clone()),
                has_loose_disk: false,
                hardware: source.origin.hardware.clone(),
                parent: Some((self.record.id.clone(), self.record.name.clone())),
                created_at,
                slept_at: Some(frozen_at),
                schedule: Schedule::new(self.record.schedule.idle),
                network: self.record.network.of_fork(inherit_egress),
                longest_absence_seconds: None,
                released_bytes: 0,
                last_wake: None,
                archive: None,
                reason: None,
                renewal_error: None,
                ..self.record.clone()
            };
            inboxes.push(roster.add(child.clone(), Vec::new(), Some(VmState::Creating))?);
            changes.vms.push(child);
            let snapshot = SnapshotRecord {
                id: head,
                vm: id,
                cause: Cause::Fork,
                kept: false,
                since: now,
                ..source.clone()
            };
            changes.snapshots.push(SnapshotRecord { retain: None, written_bytes: 0, ..snapshot });
        }
        Ok(())
    }
}

fn child_name(prefix: &Name, number: u32) -> Result<Name> {
    format!("{prefix}-{number}")
        .parse()
        .map_err(|error: Error| Error { hint: None, ..error }.hint("a shorter --prefix"))
}
