//! What is durably true of a VM, in a form that cannot describe an impossible one.
//!
//! The catalog and the archive store a flat [`VmRow`], whose format is released and does not change.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::model::idle::Schedule;
use crate::model::retention::{Absences, Moment};
use crate::model::units::Limit;
use crate::model::{
    Error, FullName, Health, MainStatus, Name, Network, ProcessIdentity, Restore, Result, RunnerTerms,
    SnapshotId, Timestamp, VmId, VmState, Workload,
};
use crate::store::{ArchiveMark, Blocked, MachineSpec, Temporary, VmRow};

#[derive(Debug, Clone, PartialEq)]
pub struct VmRecord {
    pub id: VmId,
    pub name: Name,
    pub namespace: Name,
    pub lifecycle: Lifecycle,
    /// When the VM entered its present state, or when its countdown last started afresh.
    pub since: Moment,
    pub machine: Arc<MachineSpec>,
    /// The image that the VM was created from. `image_name` gives the one that it has now.
    pub image: Name,
    pub parent: Option<(VmId, Name)>,
    /// The agent that made this fork, and so may remove it.
    pub forked_by: Option<String>,
    pub runner: Option<Box<RunnerTerms>>,
    /// Rises at each rollback and reboot, which tells the guest to kill gated commands caught half-way.
    pub epoch: u64,
    pub retain: Limit,
    pub renew: bool,
    pub schedule: Schedule,
    pub checkpoint_every: Limit,
    pub network: Network,
    pub labels: BTreeMap<String, String>,
    pub created_at: Timestamp,
    pub longest_absence_seconds: Option<u64>,
    pub absences: Absences,
    /// What the guest had last reported when the VM stopped running.
    pub health: Option<Box<Health>>,
    pub last_wake: Option<Box<Restore>>,
    pub workload: Workload,
    /// The guest is not known to have started the main command that `workload` names.
    pub owes_start: bool,
    /// What the guest last said of its main command.
    pub main: Option<Box<MainStatus>>,
    pub temporary: Option<Temporary>,
    pub archive: Option<Box<ArchiveMark>>,
    /// The VM is mirrored, and runs only while this host holds its lease in the archive.
    pub failover: bool,
    /// Why the latest renewal failed.
    pub renewal_error: Option<String>,
}

/// A VM's settled state. A change under way is in memory only, so a crash undoes it.
///
/// A `head` is the VM's latest snapshot: the one that it sleeps in, or would roll back to.
#[derive(Debug, Clone, PartialEq)]
pub enum Lifecycle {
    /// The VM is being created or adopted, and the catalog does not list it yet.
    New,
    Running {
        process: ProcessIdentity,
        head: Option<SnapshotId>,
        readiness: Readiness,
    },
    Hibernated(Asleep),
    Failed(Failure),
    Expired(Parked),
    Removed(Parked),
}

/// Whether a running guest may take work.
#[derive(Debug, Clone, PartialEq)]
pub enum Readiness {
    /// The guest has been restored, and its wake checks have not finished.
    Checking {
        captured_at: Moment,
    },
    Ready,
    Blocked(Box<Blocked>),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Asleep {
    pub head: SnapshotId,
    /// When the guest's workloads last ran.
    pub captured_at: Moment,
    /// The host memory that the VM held at that time.
    pub released_bytes: u64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Failure {
    pub reason: String,
    pub head: Option<SnapshotId>,
    /// The VM's directory has a disk that no snapshot holds yet.
    pub has_loose_disk: bool,
}

/// The state that an expired or removed VM returns to when it is recovered.
#[derive(Debug, Clone, PartialEq)]
pub enum Parked {
    Asleep(Asleep),
    Failed(Failure),
}

impl From<Parked> for Lifecycle {
    fn from(parked: Parked) -> Self {
        match parked {
            Parked::Asleep(asleep) => Self::Hibernated(asleep),
            Parked::Failed(failure) => Self::Failed(failure),
        }
    }
}

impl Lifecycle {
    pub fn state(&self) -> VmState {
        match self {
            Self::New => VmState::Creating,
            Self::Running { .. } => VmState::Running,
            Self::Hibernated(_) => VmState::Hibernated,
            Self::Failed(_) => VmState::Failed,
            Self::Expired(_) => VmState::Expired,
            Self::Removed(_) => VmState::Removed,
        }
    }

    /// The sleep of a hibernated VM, or of one that expired or was removed in its sleep.
    pub fn asleep(&self) -> Option<&Asleep> {
        match self {
            Self::Hibernated(asleep)
            | Self::Expired(Parked::Asleep(asleep))
            | Self::Removed(Parked::Asleep(asleep)) => Some(asleep),
            _ => None,
        }
    }

    /// The failure of a failed VM, or of one that was removed after it.
    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Failed(failure)
            | Self::Expired(Parked::Failed(failure))
            | Self::Removed(Parked::Failed(failure)) => Some(failure),
            _ => None,
        }
    }

    /// What would be kept if the VM expired or was removed now. A running VM has to sleep first.
    pub fn parked(&self) -> Option<Parked> {
        let asleep = self.asleep().cloned().map(Parked::Asleep);
        asleep.or_else(|| self.failure().cloned().map(Parked::Failed))
    }

    pub fn process(&self) -> Option<&ProcessIdentity> {
        match self {
            Self::Running { process, .. } => Some(process),
            _ => None,
        }
    }

    pub fn readiness(&self) -> Option<&Readiness> {
        match self {
            Self::Running { readiness, .. } => Some(readiness),
            _ => None,
        }
    }

    pub fn blocked(&self) -> Option<&Blocked> {
        match self.readiness()? {
            Readiness::Blocked(blocked) => Some(blocked),
            _ => None,
        }
    }

    /// When the guest's workloads last ran, for as long as the guest has not been told how long it slept.
    pub fn captured_at(&self) -> Option<Moment> {
        match self.readiness() {
            Some(Readiness::Checking { captured_at }) => Some(*captured_at),
            _ => self.asleep().map(|asleep| asleep.captured_at),
        }
    }

    pub fn head(&self) -> Option<&SnapshotId> {
        if let Self::Running { head, .. } = self {
            return head.as_ref();
        }
        self.asleep().map(|asleep| &asleep.head).or_else(|| self.failure()?.head.as_ref())
    }

    pub fn set_head(&mut self, id: SnapshotId) {
        match self {
            Self::New => {}
            Self::Running { head, .. }
            | Self::Failed(Failure { head, .. })
            | Self::Expired(Parked::Failed(Failure { head, .. }))
            | Self::Removed(Parked::Failed(Failure { head, .. })) => *head = Some(id),
            Self::Hibernated(asleep)
            | Self::Expired(Parked::Asleep(asleep))
            | Self::Removed(Parked::Asleep(asleep)) => asleep.head = id,
        }
    }

    /// Does nothing unless the VM runs.
    pub fn set_readiness(&mut self, new: Readiness) {
        if let Self::Running { readiness, .. } = self {
            *readiness = new;
        }
    }

    /// Whether the disk in the VM's directory holds writes that no snapshot has.
    pub fn has_loose_disk(&self) -> bool {
        self.process().is_some() || self.failure().is_some_and(|failure| failure.has_loose_disk)
    }

    fn of_row(row: &VmRow) -> Result<Self> {
        let lacks = |what: &str| Error::damaged(format!("it is {} and has no {what}", row.state));
        let asleep = || -> Result<Asleep> {
            Ok(Asleep {
                head: row.head.clone().ok_or_else(|| lacks("snapshot"))?,
                captured_at: row.slept_at.unwrap_or(row.since),
                released_bytes: row.released_bytes,
            })
        };
        let failure = || Failure {
            reason: row.reason.clone().unwrap_or_default(),
            head: row.head.clone(),
            has_loose_disk: row.has_loose_disk,
        };
        let parked = || match row.reason {
            Some(_) => Ok(Parked::Failed(failure())),
            None => asleep().map(Parked::Asleep),
        };
        Ok(match row.state {
            VmState::Running => Self::Running {
                process: row.process.clone().ok_or_else(|| lacks("process"))?,
                head: row.head.clone(),
                readiness: match (&row.blocked, row.slept_at) {
                    (Some(blocked), _) => Readiness::Blocked(Box::new(blocked.clone())),
                    (None, Some(captured_at)) => Readiness::Checking { captured_at },
                    (None, None) => Readiness::Ready,
                },
            },
            VmState::Hibernated => Self::Hibernated(asleep()?),
            VmState::Failed => Self::Failed(failure()),
            VmState::Expired => Self::Expired(parked()?),
            VmState::Removed => Self::Removed(parked()?),
            VmState::Creating | VmState::Hibernating | VmState::Restoring => {
                return Err(lacks("settled state"));
            }
        })
    }
}

impl VmRecord {
    pub fn full_name(&self) -> FullName {
        FullName { namespace: self.namespace.clone(), name: self.name.clone() }
    }

    pub fn state(&self) -> VmState {
        self.lifecycle.state()
    }

    pub fn image_name(&self) -> &Name {
        self.machine.image_name(&self.image)
    }

    /// Whether the VM's snapshots are in the archive, and not on this host.
    pub fn is_away(&self) -> bool {
        self.archive.as_ref().is_some_and(|mark| mark.is_away)
    }

    /// The host that has taken the VM over from the archive.
    pub fn adopted_by(&self) -> Option<&String> {
        self.archive.as_ref()?.adopted_by.as_ref()
    }

    /// Whether this is a dry run's fork, whose workloads stay frozen.
    pub fn is_sealed(&self) -> bool {
        self.temporary == Some(Temporary::Sealed)
    }

    /// The memory that a hibernated VM has given back to the host.
    pub fn released_bytes(&self) -> u64 {
        match &self.lifecycle {
            Lifecycle::Hibernated(asleep) => asleep.released_bytes,
            _ => 0,
        }
    }

    pub fn from_row(row: VmRow) -> Result<Self> {
        Ok(Self {
            lifecycle: Lifecycle::of_row(&row)?,
            id: row.id,
            name: row.name,
            namespace: row.namespace,
            since: row.since,
            machine: Arc::new(row.hardware),
            image: row.image,
            parent: row.parent,
            forked_by: row.forked_by,
            runner: row.runner,
            epoch: row.epoch,
            retain: row.retain,
            renew: row.renew,
            schedule: row.schedule,
            checkpoint_every: row.checkpoint_every,
            network: row.network,
            labels: row.labels,
            created_at: row.created_at,
            longest_absence_seconds: row.longest_absence_seconds,
            absences: row.absences,
            health: row.health,
            last_wake: row.last_wake.map(Box::new),
            workload: row.workload,
            owes_start: row.owes_start,
            main: row.main.map(Box::new),
            temporary: row.temporary,
            archive: row.archive.map(Box::new),
            failover: row.failover,
            renewal_error: row.renewal_error,
        })
    }

    pub fn to_row(&self) -> VmRow {
        let lifecycle = &self.lifecycle;
        VmRow {
            id: self.id.clone(),
            name: self.name.clone(),
            namespace: self.namespace.clone(),
            state: lifecycle.state(),
            since: self.since,
            process: lifecycle.process().cloned(),
            head: lifecycle.head().cloned(),
            has_loose_disk: lifecycle.has_loose_disk(),
            hardware: MachineSpec::clone(&self.machine),
            image: self.image.clone(),
            parent: self.parent.clone(),
            forked_by: self.forked_by.clone(),
            runner: self.runner.clone(),
            epoch: self.epoch,
            retain: self.retain,
            renew: self.renew,
            schedule: self.schedule.clone(),
            checkpoint_every: self.checkpoint_every,
            network: self.network.clone(),
            labels: self.labels.clone(),
            created_at: self.created_at,
            slept_at: lifecycle.captured_at(),
            longest_absence_seconds: self.longest_absence_seconds,
            absences: self.absences.clone(),
            health: self.health.clone(),
            released_bytes: lifecycle.asleep().map_or(0, |asleep| asleep.released_bytes),
            last_wake: self.last_wake.as_deref().cloned(),
            workload: self.workload.clone(),
            owes_start: self.owes_start,
            main: self.main.as_deref().copied(),
            blocked: lifecycle.blocked().cloned(),
            temporary: self.temporary,
            archive: self.archive.as_deref().cloned(),
            failover: self.failover,
            reason: lifecycle.failure().map(|failure| failure.reason.clone()),
            renewal_error: self.renewal_error.clone(),
        }
    }
}
