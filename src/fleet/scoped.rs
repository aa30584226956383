//! The fleet's totals as they would be if only some namespaces existed.

use std::collections::HashSet;

use super::Fleet;
use crate::host::{digest::Digest, files};
use crate::model::{Name, Status};
use crate::store::Part;

impl Fleet {
    pub fn status_within(&self, is_seen: impl Fn(&Name) -> bool) -> Status {
        let totals = self.housekeeping.totals().namespaces;
        let totals = totals.iter().filter(|(namespace, _)| is_seen(namespace)).map(|it| it.1);
        let manifests: HashSet<Digest> = {
            let roster = self.roster.lock();
            let entries = roster.entries.values().filter(|entry| is_seen(&entry.record.namespace));
            entries.flat_map(|entry| &entry.snapshots).map(|held| held.record.manifest).collect()
        };
        let warm = manifests.iter().filter_map(|manifest| self.store.warm.find(manifest));
        let warm_files = warm.flat_map(|warm| Part::ALL.iter().map(move |&part| warm.path(part)));
        // Spelt out, so that a total added to the status cannot pass through here unnoticed.
        let Status { pid, backend, accelerator, version, host, host_memory_bytes, warm_budget_bytes, .. } =
            self.status();
        Status {
            pool: Default::default(),
            pid,
            backend,
            accelerator,
            version,
            host,
            host_memory_bytes,
            warm_budget_bytes,
            stored_bytes: totals.clone().map(|it| it.stored_bytes).sum(),
            logical_bytes: totals.map(|it| it.logical_bytes).sum(),
            warm_bytes: warm_files.map(|file| files::allocated_bytes(&file)).sum(),
        }
    }
}
