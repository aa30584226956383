//! Reads actions from the catalog.

use std::sync::Arc;

use super::record::Record;
use crate::gate::secrets::Redactor;
use crate::host::digest::Digest;
use crate::model::retention::Moment;
use crate::model::{ActionId, Result, VmId};
use crate::store::{ActionSelection, Store};

/// Records can be large, so a list holds this many in memory at a time.
const PAGE: u32 = 16;

#[derive(Clone)]
pub struct ActionTable {
    store: Arc<Store>,
}

impl ActionTable {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store }
    }

    pub fn get(&self, id: &ActionId) -> Result<Option<Record>> {
        Ok(self.store.catalog.action(id)?.map(upgraded))
    }

    /// Every open action and the latest `recent` of all, oldest first.
    pub fn open_and_recent(&self, recent: u32) -> Result<Vec<Record>> {
        self.store.catalog.actions(recent).map(all_upgraded)
    }

    /// A VM's latest actions, newest first.
    pub fn of_vm(&self, vm: &VmId, limit: u32) -> Result<Vec<Record>> {
        self.store.catalog.actions_of(vm, limit).map(all_upgraded)
    }

    pub fn with_key(&self, vm: &VmId, key: Digest) -> Result<Option<Record>> {
        Ok(self.store.catalog.action_with_key(vm, key)?.map(upgraded))
    }

    /// The latest started actions with this command, newest first.
    pub fn with_command(&self, digest: Digest, limit: u32) -> Result<Vec<Record>> {
        self.store.catalog.actions_like(digest, limit).map(all_upgraded)
    }

    pub fn due(&self, now: Moment, limit: u32) -> Result<Vec<Record>> {
        self.store.catalog.actions_due(now, limit).map(all_upgraded)
    }

    /// The selected actions, oldest first. Each page is read as it is reached.
    pub fn select(&self, selection: &ActionSelection) -> Result<impl Iterator<Item = Record> + Send + use<>> {
        let store = self.store.clone();
        let rows = store.catalog.select_actions(selection)?;
        let pages: Vec<Vec<i64>> = rows.chunks(PAGE as usize).map(<[i64]>::to_vec).collect();
        Ok(pages.into_iter().flat_map(move |page| match store.catalog.actions_in_rows(&page) {
            Ok(records) => all_upgraded(records),
            Err(error) => {
                tracing::warn!("some actions are left out of a list: {error}");
                Vec::new()
            }
        }))
    }
}

/// The first release kept the exact commands of an open action where anyone's view is now.
fn upgraded(mut record: Record) -> Record {
    if record.subject_digest.is_none() && record.job.is_some() {
        record.redact_commands(Redactor::default());
    }
    record
}

fn all_upgraded(records: Vec<Record>) -> Vec<Record> {
    records.into_iter().map(upgraded).collect()
}
