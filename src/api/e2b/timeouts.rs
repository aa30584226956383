//! When each running sandbox's time-out comes.

use std::collections::{BTreeSet, HashMap};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::host;
use crate::model::{Timestamp, VmId};

#[derive(Default)]
pub struct Timeouts {
    deadlines: Mutex<Deadlines>,
    changed: Notify,
}

#[derive(Default)]
struct Deadlines {
    by_sandbox: HashMap<VmId, Timestamp>,
    in_order: BTreeSet<(Timestamp, VmId)>,
}

impl Timeouts {
    pub fn set(&self, id: &VmId, deadline: Option<Timestamp>) {
        self.change(id, |_| deadline);
    }

    /// Sets a deadline, unless an earlier one is set.
    pub fn bring_forward(&self, id: &VmId, deadline: Timestamp) {
        self.change(id, |former| Some(former.map_or(deadline, |former| former.min(deadline))));
    }

    fn change(&self, id: &VmId, change: impl FnOnce(Option<Timestamp>) -> Option<Timestamp>) {
        let mut deadlines = self.deadlines.lock();
        let former = deadlines.by_sandbox.remove(id);
        if let Some(former) = former {
            deadlines.in_order.remove(&(former, id.clone()));
        }
        if let Some(deadline) = change(former) {
            deadlines.by_sandbox.insert(id.clone(), deadline);
            deadlines.in_order.insert((deadline, id.clone()));
            self.changed.notify_one();
        }
    }

    /// Waits for the next sandbox whose time is up, and forgets its deadline. Cancel-safe.
    pub async fn next_due(&self) -> VmId {
        loop {
            let first = self.deadlines.lock().in_order.first().cloned();
            match first {
                Some((deadline, id)) if deadline <= host::now() => {
                    self.set(&id, None);
                    return id;
                }
                Some((deadline, _)) => {
                    let _ = tokio::time::timeout(deadline.since(host::now()), self.changed.notified()).await;
                }
                None => self.changed.notified().await,
            }
        }
    }
}
