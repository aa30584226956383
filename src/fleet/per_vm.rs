//! State that a VM has only while something uses it, so that a sleeping VM costs nothing.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::model::VmId;

pub struct PerVm<T>(Mutex<HashMap<VmId, Weak<T>>>);

impl<T> Default for PerVm<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> PerVm<T> {
    /// The state that the VM's other users hold, or else a new one.
    pub fn get_or_insert(&self, id: &VmId, new: impl FnOnce() -> T) -> Arc<T> {
        let mut states = self.0.lock();
        if let Some(state) = states.get(id).and_then(Weak::upgrade) {
            return state;
        }
        if states.len() == states.capacity() {
            states.retain(|_, state| state.strong_count() > 0);
        }
        let state = Arc::new(new());
        states.insert(id.clone(), Arc::downgrade(&state));
        state
    }

    pub fn in_use(&self) -> Vec<Arc<T>> {
        self.0.lock().values().filter_map(Weak::upgrade).collect()
    }
}
