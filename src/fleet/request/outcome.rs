//! What a VM's actor answers.

use std::sync::Arc;

use tokio::sync::OwnedRwLockReadGuard;

use crate::guest::Guest;
use crate::model::{Error, Restore, Snapshot, SnapshotId, Vm, VmId};

/// It can be cloned, because requests that joined an operation all get its outcome.
#[derive(Clone)]
pub enum Outcome {
    /// There is nothing more to say. The actor answers this with the VM.
    Done,
    /// The VM as the request left it.
    Vm(Box<Vm>),
    Restore(Box<Restore>),
    Snapshot(Box<Snapshot>),
    Connection(Connection),
    Forks(Vec<VmId>),
    DeletedSnapshots(Vec<SnapshotId>),
}

/// The session with a guest. The VM does not begin to sleep while this is held, so hold it only until
/// a command has started.
#[derive(Clone)]
pub struct Connection {
    pub guest: Guest,
    _in_use: Arc<OwnedRwLockReadGuard<()>>,
}

impl Connection {
    pub fn new(guest: Guest, in_use: OwnedRwLockReadGuard<()>) -> Self {
        Self { guest, _in_use: Arc::new(in_use) }
    }
}

/// Lets a caller name the type that it expects: `let vm: Vm = router.ask(id, Request::Hold).await?`.
macro_rules! expect {
    ($($type:ty: $pattern:pat => $value:expr),+ $(,)?) => {$(
        impl TryFrom<Outcome> for $type {
            type Error = Error;

            fn try_from(outcome: Outcome) -> Result<Self, Error> {
                if let $pattern = outcome {
                    return Ok($value);
                }
                Err(Error::failed(concat!("a VM's actor did not answer with a ", stringify!($type))))
            }
        }
    )+};
}

expect! {
    Vm: Outcome::Vm(vm) => *vm,
    Restore: Outcome::Restore(restore) => *restore,
    Snapshot: Outcome::Snapshot(snapshot) => *snapshot,
    Connection: Outcome::Connection(connection) => connection,
    Vec<VmId>: Outcome::Forks(ids) => ids,
    Vec<SnapshotId>: Outcome::DeletedSnapshots(ids) => ids,
}
