//! Gathers what goes into the history file, and writes it in batches, outside any wake.
//!
//! The history is no part of any commit. If it cannot be written, the work that it tells of still stands.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, watch};
use tokio::task::block_in_place;

use crate::host::{self, requester};
use crate::model::{Error, EventType, FullName, Graphs, Restore, Result, TimelineEntry, VmId};
use crate::store::history::{Batch, HistoryFile, Measurement, Selection};

/// Entries that follow each other this closely share a transaction.
const ENTRY_DELAY: Duration = Duration::from_millis(50);
/// How long the answer to a verb waits for the file.
const LONGEST_WAIT: Duration = Duration::from_millis(10);
/// Measurements wait for this long, so that an idle host writes seldom.
const MEASUREMENT_DELAY: Duration = Duration::from_secs(30);

pub struct History {
    /// Lock it before `unwritten`, so that batches are written in their order.
    file: Mutex<HistoryFile>,
    unwritten: Mutex<Batch>,
    has_entries: Notify,
    /// Changes whenever entries have been written.
    written: watch::Sender<()>,
}

impl History {
    /// Without a home that it may write to, the history lasts only as long as this orchestrator.
    pub fn open(home: Option<&Path>) -> Result<Self> {
        let file = match home.map(HistoryFile::open) {
            Some(Ok(file)) => file,
            Some(Err(error)) => {
                tracing::warn!("the history is kept in memory until the next start: {error}");
                HistoryFile::in_memory()?
            }
            None => HistoryFile::in_memory()?,
        };
        Ok(Self {
            file: Mutex::new(file),
            unwritten: Mutex::default(),
            has_entries: Notify::new(),
            written: watch::Sender::default(),
        })
    }

    /// Adds an entry on behalf of whoever asked for the present work. `message` must hold no secret.
    pub fn note(&self, vm: Option<(FullName, VmId)>, kind: EventType, message: String) {
        let (name, vm_id) = vm.unzip();
        let (namespace, vm) = name.map(|name| (name.namespace, name.name)).unzip();
        let by = requester::current().map(|name| name.to_string());
        self.add(TimelineEntry { id: 0, at: host::now(), vm, namespace, vm_id, kind, by, message });
    }

    pub fn add(&self, entry: TimelineEntry) {
        self.unwritten.lock().entries.push(entry);
        self.has_entries.notify_one();
    }

    pub fn add_wake(&self, wake: Restore) {
        self.unwritten.lock().wakes.push(wake);
    }

    /// It blocks when the measurements that wait are due to be written.
    pub fn add_measurements(&self, measurements: Vec<Measurement>, is_last: bool) {
        let mut unwritten = self.unwritten.lock();
        unwritten.measurements.extend(measurements);
        let oldest = unwritten.measurements.first().map(|measurement| measurement.point.at);
        drop(unwritten);
        let now = host::now();
        if is_last || oldest.is_some_and(|oldest| oldest > now || now.since(oldest) >= MEASUREMENT_DELAY) {
            self.flush();
        }
    }

    pub async fn write_forever(self: Arc<Self>) {
        loop {
            self.has_entries.notified().await;
            tokio::time::sleep(ENTRY_DELAY).await;
            self.flush();
        }
    }

    /// After this, all that has been added outlasts a crash of the orchestrator.
    pub fn flush(&self) {
        block_in_place(|| drop(self.flushed()));
    }

    /// As `flush`, unless a long search has the file. The entries are then written after that.
    pub fn flush_unless_busy(&self) {
        block_in_place(|| drop(self.file.try_lock_for(LONGEST_WAIT).map(|file| self.write_to(file))));
    }

    fn flushed(&self) -> MutexGuard<'_, HistoryFile> {
        self.write_to(self.file.lock())
    }

    fn write_to<'a>(&self, mut file: MutexGuard<'a, HistoryFile>) -> MutexGuard<'a, HistoryFile> {
        let batch = std::mem::take(&mut *self.unwritten.lock());
        if batch.rows() > 0
            && let Err(error) = file.write(&batch, host::now())
        {
            tracing::warn!("the history lacks {} rows: {error}", batch.rows());
        }
        if !batch.entries.is_empty() {
            self.written.send_replace(());
        }
        file
    }

    pub fn entries(&self, selection: &Selection) -> Result<Vec<TimelineEntry>> {
        block_in_place(|| self.flushed().timeline().select(selection))
    }

    /// As `entries`, and waits until there is one.
    pub async fn next_entries(&self, mut selection: Selection) -> Result<Vec<TimelineEntry>> {
        let mut written = self.written.subscribe();
        loop {
            let (entries, latest) = block_in_place(|| {
                let file = self.flushed();
                (file.timeline().select(&selection), file.timeline().latest())
            });
            if !entries.as_ref().is_ok_and(Vec::is_empty) {
                return entries;
            }
            // No entry so far is wanted, so none of them is searched again.
            selection.after = selection.after.max(latest?.map(|(id, _)| id));
            let _ = written.changed().await;
        }
    }

    pub fn graphs(&self, vm: Option<&VmId>, span: Duration) -> Result<Graphs> {
        block_in_place(|| self.flushed().graphs().read(vm, span, host::now()))
    }

    /// Notes this orchestrator's start, and the end of the one before if that could not note it itself.
    pub fn note_start(&self) {
        let found = block_in_place(|| {
            let file = self.file.lock();
            Ok::<_, Error>(file.take_unclean_stop()?.zip(file.timeline().latest()?))
        });
        match found {
            Ok(Some((started_at, (_, last_entry_at)))) => {
                let message = format!(
                    "unclean stop: the orchestrator that started at {started_at} was killed or lost its host, \
                     some time after {last_entry_at}"
                );
                self.note(None, EventType::Orchestrator, message);
            }
            Ok(None) => {}
            Err(error) => tracing::warn!("cannot tell how the last orchestrator ended: {error}"),
        }
        let message = format!(
            "the orchestrator started: Torpor {}, pid {}",
            env!("CARGO_PKG_VERSION"),
            std::process::id()
        );
        self.note(None, EventType::Orchestrator, message);
        self.flush();
    }

    /// From now on, an end without `end_serving` is an unclean stop. A start that fails before this is none.
    pub fn begin_serving(&self) {
        if let Err(error) = block_in_place(|| self.flushed().begin_serving(host::now())) {
            tracing::warn!("cannot note the start in the history: {error}");
        }
    }

    pub fn end_serving(&self) {
        self.note(None, EventType::Orchestrator, "the orchestrator stopped".into());
        if let Err(error) = block_in_place(|| self.flushed().end_serving()) {
            tracing::warn!("cannot note the stop in the history: {error}");
        }
    }
}
