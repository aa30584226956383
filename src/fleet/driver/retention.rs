//! A VM's deadlines, and the verbs that move them: retain, remove and recover.

use std::time::Duration;

use super::{Driver, Sleep};
use crate::fleet::roster::Changes;
use crate::guest::{Guest, blocking_failure};
use crate::host::{failpoint::failpoint, files};
use crate::model::lifecycle::Verb;
use crate::model::retention::{self, Due, Moment};
use crate::model::*;
use crate::store::{SnapshotRecord, VmRow};

/// Timers stand still while the host is suspended and retention does not, so long waits are cut into these.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_secs(60);

enum Deadline {
    Vm(Due),
    Snapshot(SnapshotId),
}

impl Driver {
    fn next_deadline(&self) -> Option<(Moment, Deadline)> {
        let config = &self.fleet.settings.config.retention;
        self.entry(|entry| {
            let own = entry.countdown(self.warned_for == Some(self.record.since)).next(config);
            // An expired or removed VM comes back whole, so its snapshots wait with it.
            let is_alive = !matches!(self.record.state, VmState::Expired | VmState::Removed);
            let snapshots = entry
                .snapshots
                .iter()
                .map(|held| &held.record)
                .filter(|it| is_alive && entry.protects(&it.id).is_none());
            let snapshots = snapshots.filter_map(|it| {
                Some((entry.expiry_of(it)? + config.grace.0, Deadline::Snapshot(it.id.clone())))
            });
            snapshots.chain(own.map(|(at, due)| (at, Deadline::Vm(due)))).min_by_key(|(at, _)| *at)
        })?
    }

    pub(super) async fn deadline_reached(&self) {
        self.fleet.started.cancelled().await;
        let Some((at, _)) = self.next_deadline() else { return std::future::pending().await };
        while let Some(wait) =
            Some(at.max(self.retry_at).since(self.fleet.clock.now())).filter(|wait| !wait.is_zero())
        {
            tokio::time::sleep(wait.min(LONGEST_WAIT)).await;
        }
    }

    pub(super) async fn meet_deadline(&mut self) {
        let Some((_, deadline)) = self.next_deadline().filter(|(at, _)| *at <= self.fleet.clock.now()) else {
            return;
        };
        let outcome = match (self.fleet.working.clone().try_read_owned(), deadline) {
            (Err(_), _) => Err(super::stopping()),
            (Ok(_working), Deadline::Snapshot(id)) => self.delete_snapshots(vec![id]).map(drop),
            (Ok(_working), Deadline::Vm(due)) => self.act_on(due).await,
        };
        if let Err(error) = outcome {
            log::warn!("cannot keep a deadline of {}: {error}", self.name());
            self.retry_at = self.fleet.clock.now() + RETRY_AFTER;
        }
    }

    async fn act_on(&mut self, due: Due) -> Result<()> {
        let (name, config) = (self.name(), &self.fleet.settings.config.retention);
        let deadline =
            self.entry(|entry| entry.countdown(true).deadline(config)).flatten().unwrap_or_default();
        let (left, grace) = (units::countdown(deadline.since(self.fleet.clock.now())), config.grace);
        let warning = match due {
            Due::Renew => match self.renew().await {
                Ok(()) => return Ok(()),
                Err(error) => {
                    let record = VmRow { renewal_error: Some(error.message.clone()), ..self.record.clone() };
                    self.commit(record, Changes::default())?;
                    let now = self.fleet.clock.now();
                    if now < deadline {
                        log::warn!("{name} could not be renewed, and is tried again: {error}");
                        self.retry_at = now + (deadline.since(now) / 4).clamp(FIRST_RETRY, RETRY_AFTER);
                        return Ok(());
                    }
                    format!("{name} could not be renewed and expires in {left}: {error}")
                }
            },
            Due::WarnOfExpiry => {
                format!("{name} expires in {left}; wake it or run: torpor retain {name} DURATION")
            }
            Due::WarnOfDeletion => {
                format!("{name} is deleted for good in {left}; to keep it run: torpor recover {name}")
            }
            Due::Expire => {
                self.admit(Verb::Expire)?;
                self.commit(self.entering(VmState::Expired), Changes::default())?;
                failpoint("expire.committed").unwrap_or_default();
                self.fleet.housekeeping.ask();
                self.fleet.warn(
                    Some(&self.record.id),
                    format!("{name} has expired; for {grace} it can be brought back: torpor recover {name}"),
                );
                return Ok(());
            }
            Due::Delete => return self.purge().await,
        };
        self.fleet.queue_expiry(&self.record, due, self.fleet.clock.date_of(deadline))?;
        self.warned_for = Some(self.record.since);
        self.fleet.warn(Some(&self.record.id), warning);
        Ok(())
    }

    async fn renew(&mut self) -> Result<()> {
        static TURNS: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(2);
        let _turn = TURNS.acquire().await;
        failpoint("renew.begun")?;
        let head = self.head().ok_or_else(|| Error::damaged("it has no snapshot"))?;
        self.bring_back().await?;
        self.visit(head, Cause::Hibernate, async |_| Ok(())).await?;
        log::info!("renewed {}", self.name());
        Ok(())
    }

    /// Restores a sleeping VM with its workloads frozen, checks it, does `work`, and captures it afresh.
    ///
    /// The catalog has it asleep throughout, so a failure or a crash leaves it in its former snapshot.
    pub(super) async fn visit<Work>(
        &mut self,
        head: SnapshotRecord,
        cause: Cause,
        work: impl FnOnce(Guest) -> Work,
    ) -> Result<()>
    where
        Work: Future<Output = Result<()>>,
    {
        let size = head.origin.hardware.memory_bytes;
        let _room = self.fleet.claim_room(&self.record, size, std::time::Instant::now(), false).await?;
        self.begin_starting(VmState::Restoring)?;
        let cold = cause != Cause::Hibernate || !self.fleet.store.warm.has(&head.manifest);
        let visited = async {
            let live = self.revive(&head).await?.live;
            let guest = live.guest.clone();
            self.live = Some(Box::new(live));
            if let Some(check) = blocking_failure(&guest.wake(&self.wake_message(&self.record, false)).await?)
            {
                return Err(Error::failed(format!("it failed its {} check: {}", check.name, check.detail)));
            }
            work(guest).await?;
            failpoint("visit.checked")?;
            self.sleep(Sleep { cause, cold, force: false }).await
        };
        let visited = visited.await;
        self.shut_down(Error::unavailable("the VM is asleep")).await;
        self.clear_directory().await;
        visited
    }

    pub(super) fn warn_of_long_absences(&self) {
        if let Some(warning) = self.entry(|entry| entry.absence_warning()).flatten() {
            self.fleet.warn(Some(&self.record.id), format!("{}: {warning}", self.name()));
        }
    }

    /// A new retention counts from now, so that it can never expire a VM on the spot.
    pub fn retain(&mut self, request: RetainRequest) -> Result<Vm> {
        self.admit(Verb::Retain)?;
        let mut record = self.record.clone();
        if let Some(retain) = request.retain {
            record = self.entering(self.record.state);
            record.retain = retention::check(retain, &self.fleet.settings.config.retention)
                .map_err(|it| self.explain(Verb::Retain, it))?;
        }
        record.renew = request.renew.unwrap_or(record.renew);
        let changes = self.restarting_snapshots(&record);
        self.commit(record, changes).map_err(|error| self.explain(Verb::Retain, error))?;
        self.warned_for = None;
        self.warn_of_long_absences();
        self.view()
    }

    /// Starts the retention afresh for each snapshot that has outlived the one in `record`.
    pub(super) fn restarting_snapshots(&self, record: &VmRow) -> Changes {
        let now = self.fleet.clock.now();
        let is_overdue = |it: &&SnapshotRecord| {
            it.retain.unwrap_or(record.retain).duration().is_some_and(|retain| it.since + retain <= now)
        };
        let snapshots = self.entry(|entry| {
            let overdue = entry.snapshots.iter().map(|held| &held.record).filter(is_overdue);
            overdue.map(|it| SnapshotRecord { since: now, ..it.clone() }).collect()
        });
        Changes { snapshots: snapshots.unwrap_or_default(), ..Changes::default() }
    }

    pub async fn remove(&mut self, purge: bool) -> Result<Vm> {
        let last = self.view()?;
        if purge && self.record.schedule.held && self.record.temporary.is_none() {
            let name = self.name();
            return Err(Error::conflict(format!("cannot purge {name}: it is held"))
                .safe("nothing was changed")
                .hint(format!("torpor release {name}")));
        }
        if purge {
            self.purge().await.map_err(|error| self.explain(Verb::Remove, error))?;
            return Ok(Vm {
                state: VmState::Removed,
                pid: None,
                tier: None,
                memory_bytes: 0,
                stored_bytes: 0,
                deletes_at: None,
                expires_at: None,
                ..last
            });
        }
        if self.admit(Verb::Remove)? {
            let purge = format!("torpor rm {} --purge, which keeps nothing", self.name());
            let removed = async {
                if matches!(self.record.state, VmState::Running | VmState::Failed) {
                    self.set_aside(Cause::Hibernate).await?;
                }
                failpoint("remove.set-aside")?;
                self.commit(self.entering(VmState::Removed), Changes::default())
            };
            removed
                .await
                .map_err(|error| self.explain(Verb::Remove, Error { hint: Some(purge), ..error }))?;
            self.trim().await;
            log::info!("removed {}", self.name());
        }
        self.view()
    }

    async fn purge(&mut self) -> Result<()> {
        // Its first upload may be under way, and not marked yet.
        let may_be_archived =
            self.record.archive.is_some() || self.fleet.settings.config.archive.url.is_some();
        let is_owed =
            may_be_archived && self.record.temporary.is_none() && self.record.adopted_by().is_none();
        let archive_debts = Vec::from_iter(is_owed.then(|| (self.record.id.clone(), true)));
        self.fleet.commit(Changes {
            deleted_vms: vec![self.record.id.clone()],
            archive_debts,
            ..Changes::default()
        })?;
        failpoint("purge.committed").unwrap_or_default();
        self.shut_down(Error::unavailable(format!("{} was removed", self.name()))).await;
        tokio::task::block_in_place(|| files::discard(&self.directory()));
        self.trim().await;
        log::info!("deleted {} for good", self.name());
        Ok(())
    }

    pub fn recover(&mut self, name: Option<Name>) -> Result<Vm> {
        self.admit(Verb::Recover)?;
        // One that had failed comes back as it was, since it has no memory to wake with.
        let mut record =
            self.entering(if self.record.reason.is_some() { VmState::Failed } else { VmState::Hibernated });
        record.name = name.unwrap_or(record.name);
        let (former, name, id) = (self.name(), record.full_name(), record.id.clone());
        let claimed = {
            let mut roster = self.fleet.roster.lock();
            let room = match self.record.state {
                VmState::Removed => self.fleet.check_vm_quota(&roster, &name.namespace, 1),
                _ => Ok(()),
            };
            room.and_then(|()| roster.claim_name(name.clone(), &id))
        };
        claimed.map_err(|taken| {
            taken
                .context(format!("cannot recover {former}"))
                .hint(format!("torpor recover {former} --as NAME"))
        })?;
        let changes = self.restarting_snapshots(&record);
        let committed = self.commit(record, changes);
        let mut roster = self.fleet.roster.lock();
        for unused in [&former, &name]
            .into_iter()
            .filter(|it| **it != self.name() || self.record.state == VmState::Removed)
        {
            roster.release_name(unused, &id);
        }
        drop(roster);
        committed.map_err(|error| self.explain(Verb::Recover, error))?;
        log::info!("recovered {name}");
        self.view()
    }

    /// Returns those that were deleted: one may have become the head since it was chosen.
    pub fn delete_snapshots(&mut self, mut ids: Vec<SnapshotId>) -> Result<Vec<SnapshotId>> {
        self.entry(|entry| ids.retain(|id| entry.snapshot(id).is_some() && entry.protects(id).is_none()));
        let deleted_snapshots = ids.iter().map(|id| (self.record.id.clone(), id.clone())).collect();
        self.fleet.commit(Changes { deleted_snapshots, ..Changes::default() })?;
        failpoint("prune.committed").unwrap_or_default();
        Ok(ids)
    }
}
