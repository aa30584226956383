//! When each running sandbox's time-out comes.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::host;
use crate::model::{Timestamp, VmId};

/// A timer stands still while the host is suspended, so the date is looked at again this often.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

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
        let mut deadlines = self.deadlines.lock();
        if deadlines.by_sandbox.get(id) == deadline.as_ref() {
            return;
        }
        if let Some(former) = deadlines.by_sandbox.remove(id) {
            deadlines.in_order.remove(&(former, id.clone()));
        }
        if let Some(deadline) = deadline {
            deadlines.by_sandbox.insert(id.clone(), deadline);
            deadlines.in_order.insert((deadline, id.clone()));
            self.changed.notify_one();
        }
    }

    /// Waits for the next sandbox whose time is up, and forgets its deadline.
    pub async fn next_due(&self) -> VmId {
        loop {
            let first = self.deadlines.lock().in_order.first().cloned();
            match first {
                Some((deadline, id)) if deadline <= host::now() => {
                    self.set(&id, None);
                    return id;
                }
                Some((deadline, _)) => {
                    let wait = deadline.since(host::now()).min(LONGEST_WAIT);
                    let _ = tokio::time::timeout(wait, self.changed.notified()).await;
                }
                None => self.changed.notified().await,
            }
        }
    }
}
