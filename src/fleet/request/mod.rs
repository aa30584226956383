//! Everything that can be asked of one VM, as data, and the way to the actor that answers.
//!
//! Because a request is data, it can be looked at before it runs. `decide` says whether it starts, waits,
//! joins the operation under way, overtakes it, or is refused.

mod decide;
mod outcome;
mod router;

use std::collections::BTreeSet;
use std::time::Instant;

pub use decide::{Disposition, Operation, Refusal, Situation, decide};
pub use outcome::{Connection, Outcome};
pub use router::{Envelope, Inbox, NewInboxes, Reply, Router};

use super::record::VmRecord;
use crate::host::digest::Digest;
use crate::model::idle::WakeCause;
use crate::model::retention::{Due, Moment};
use crate::model::{
    Cause, ForkRequest, MainStatus, Name, RebootRequest, RetainRequest, SetRequest, SnapshotId,
};
use crate::store::archive::Entry;
use crate::store::{ArchiveMark, Ingest, SnapshotRecord, Temporary};

pub enum Request {
    /// Starts the first guest of a new VM.
    Create,
    /// Fetches a new VM from the archive, and claims it there.
    Adopt(Box<Adoption>),
    Wake(Arrival),
    /// Asks for the session with the guest, for a command or a connection.
    Connect(Connect),
    /// Runs the wake checks again, or wakes the VM.
    Recheck(Arrival),
    /// Lets work in although a wake check failed.
    Unblock,
    Hibernate(Sleep),
    /// Hibernates a running VM for a reason of the orchestrator's own, if that reason still holds.
    AutoSleep(SleepReason),
    Snapshot(Cause),
    /// Takes a snapshot for an action, and keeps it as evidence.
    SnapshotAsEvidence,
    /// Gives snapshots the longest retention, counted from now.
    KeepAsEvidence(Vec<SnapshotId>),
    AddWorkspaceSnapshot(Box<WorkspaceSnapshot>),
    DeleteSnapshots(Vec<SnapshotId>),
    Fork(ForkRequest, Option<Temporary>),
    /// Makes a temporary fork a VM like any other.
    MakePermanent,
    RollBack(SnapshotId, Arrival),
    Reboot(RebootRequest),
    Set(Box<SetRequest>),
    Rename(Name),
    Retain(RetainRequest),
    SetRunnerTerms(Box<crate::model::RunnerTerms>),
    SetSchedule(ScheduleChange),
    /// Records what the guest said of its main command, unless the epoch in which it said so has ended.
    NoteMain {
        epoch: u64,
        status: Option<MainStatus>,
    },
    Hold,
    Release,
    Remove,
    Purge,
    /// Brings an expired or removed VM back, under a new name if one is given.
    Recover(Option<Name>),
    Archive(ArchiveStep),
    Timer(Timer),
    /// Stops the guest before the host's disk is full.
    PauseForDisk,
    /// Removes what a crash left in the VM's directory.
    ClearDirectory,
}

/// When a request reached the orchestrator. A wake's latency counts from here.
#[derive(Debug, Clone, Copy)]
pub struct Arrival {
    pub at: Instant,
    pub cause: WakeCause,
    /// The VM was still going to sleep, so its wake cannot count as warm.
    pub was_during_sleep: bool,
}

impl Arrival {
    pub fn now(cause: WakeCause) -> Self {
        Self { at: Instant::now(), cause, was_during_sleep: false }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Connect {
    /// With an arrival, a sleeping VM is woken. Without one it is left asleep.
    pub wake: Option<Arrival>,
    /// The caller takes a guest that has failed a wake check too.
    pub despite_checks: bool,
    /// The request is refused if the VM has been rolled back or rebooted since this epoch.
    pub epoch: Option<u64>,
}

impl Connect {
    pub const IF_AWAKE: Self = Self { wake: None, despite_checks: true, epoch: None };

    pub fn waking(cause: WakeCause) -> Self {
        Self { wake: Some(Arrival::now(cause)), despite_checks: false, epoch: None }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sleep {
    pub cause: Cause,
    /// No warm copy is kept.
    pub cold: bool,
    /// The guest is captured even if its agent does not answer.
    pub force: bool,
    /// The VM then goes on standby.
    pub standby: bool,
    /// If a call arrives before the sleep is committed, the guest goes on instead.
    pub yields_to_calls: bool,
    /// Why it sleeps, unless someone asked for that.
    pub reason: Option<SleepReason>,
}

impl Default for Sleep {
    fn default() -> Self {
        Self {
            cause: Cause::Hibernate,
            cold: false,
            force: false,
            standby: false,
            yields_to_calls: false,
            reason: None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SleepReason {
    /// Its idle time has passed, its guest has asked to sleep, or it is held.
    Idle,
    /// It is idle, and another VM needs its memory.
    MemoryWanted,
    /// The host is nearly out of memory, so even a busy VM sleeps.
    MemoryExhausted,
    /// The orchestrator is stopping.
    Stop,
    /// It has failover, and this host's lease in the archive has lapsed.
    Fenced,
}

/// What a guest can ask about its own sleep.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ScheduleChange {
    StayAwakeUntil(Option<Moment>),
    WakeAt(Moment),
}

/// A VM's own part in a transfer that the archive service makes.
pub enum ArchiveStep {
    /// Records what the archive now holds.
    Mark(ArchiveMark),
    /// Lets go of the local copy, if these manifests are all that the VM has.
    Leave(BTreeSet<Digest>),
    /// Tells the archive of a change to a VM that is away.
    RewriteEntry,
    /// Brings a VM that is away back to this host.
    Fetch,
    /// Gives the VM up to the host that has adopted it.
    Surrender(String),
    /// Switches failover on or off.
    SetFailover(bool),
}

/// Work that falls due with time.
#[derive(Debug, Clone, PartialEq)]
pub enum Timer {
    Retention(Due),
    ExpireSnapshot(SnapshotId),
    /// Unpacks a sleeping VM shortly before its alarm.
    WarmAhead,
    /// The policy of `--idle auto` decides again whether a sleeping VM stands by.
    ReviewStandby,
    /// The time at which the guest asked to be woken has come.
    Alarm,
    Checkpoint,
}

/// An archived VM, with its records as they will be on this host.
pub struct Adoption {
    pub entry: Entry,
    pub record: VmRecord,
    pub snapshots: Vec<SnapshotRecord>,
}

/// A workspace snapshot that is stored, and that the catalog does not list yet.
pub struct WorkspaceSnapshot {
    pub manifest: Digest,
    /// Keeps the collector away from the new chunks until the commit.
    pub ingest: Ingest,
    /// The snapshot whose chunks this one uses without having stored them.
    pub base: Option<SnapshotId>,
    pub cause: Cause,
    /// A snapshot that must not be deleted to make room for this one.
    pub spare: Option<SnapshotId>,
}

impl Request {
    pub fn arrival_mut(&mut self) -> Option<&mut Arrival> {
        match self {
            Self::Wake(arrival) | Self::Recheck(arrival) | Self::RollBack(_, arrival) => Some(arrival),
            Self::Connect(connect) => connect.wake.as_mut(),
            _ => None,
        }
    }
}
