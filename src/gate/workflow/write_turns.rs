//! Lets one write at a time at each file, so that two edits cannot both find it as they read it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::model::VmId;

pub type WriteTurn = tokio::sync::OwnedMutexGuard<()>;
type Lock = tokio::sync::Mutex<()>;

#[derive(Default)]
pub struct WriteTurns(Mutex<HashMap<(VmId, String), Weak<Lock>>>);

impl WriteTurns {
    pub async fn take(&self, vm: &VmId, path: &str) -> WriteTurn {
        self.lock_for(vm, path).lock_owned().await
    }

    fn lock_for(&self, vm: &VmId, path: &str) -> Arc<Lock> {
        let mut locks = self.0.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let known = locks.entry((vm.clone(), path.into())).or_default();
        let lock = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&lock);
        lock
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_write_waits_only_for_another_to_the_same_file() {
        let turns = WriteTurns::default();
        let vm = VmId::from_random(crate::host::random());
        let first = turns.take(&vm, "/a").await;
        assert!(turns.take(&vm, "/a").now_or_never().is_none());
        assert!(turns.take(&vm, "/b").now_or_never().is_some());
        drop(first);
        assert!(turns.take(&vm, "/a").now_or_never().is_some());
    }
}
