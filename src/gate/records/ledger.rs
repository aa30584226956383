//! The one place where an action's step is committed, audited and published.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::block_in_place;

use super::audit::{AuditLog, Entry};
use super::inputs::Inputs;
use super::machine::{Note, Now, Step, take_step};
use super::record::{Audience, Record};
use super::table::ActionTable;
use super::webhooks;
use crate::fleet::Fleet;
use crate::gate::secrets::Redacted;
use crate::gate::subject::Subject;
use crate::host::digest::Digest;
use crate::host::{self, failpoint::failpoint};
use crate::model::*;
use crate::store::{ActionRow, ActionSelection};

const EARLIER_RUNS_LOOKED_AT: u32 = 200;

type OpenActions = BTreeMap<ActionId, Record>;

pub struct Ledger {
    fleet: Arc<Fleet>,
    pub audit: AuditLog,
    pub inputs: Inputs,
    table: ActionTable,
    /// The catalog's open actions. The lock is held from reading an action until its change is published.
    open: Mutex<OpenActions>,
    changed: watch::Sender<()>,
}

pub enum Admission {
    New,
    /// The request repeats this action, by its key or while it waits.
    Repeats(ActionId),
}

/// A record as it is to be committed.
struct Update {
    before: Option<Record>,
    after: Record,
    note: Option<Note>,
}

impl Ledger {
    /// While the catalog is behind the store, no action counts as open.
    pub fn open(fleet: Arc<Fleet>) -> Result<Self> {
        let home = &fleet.settings().home;
        let table = ActionTable::new(fleet.store.clone());
        let inputs = Inputs::new(home);
        let mut open = OpenActions::new();
        if fleet.store.health().is_ok() {
            open.extend(
                table.open_and_recent(0)?.into_iter().map(|record| (record.action.id.clone(), record)),
            );
            inputs.discard_all_but(|id| open.contains_key(id));
            // A crash may have come between an action's end and the clearing of its exact text.
            fleet.store.catalog.forget_history().unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        let audit = AuditLog::open(fleet.store.clone(), fleet.history.clone(), home)?;
        Ok(Self { fleet, audit, inputs, table, open: Mutex::new(open), changed: watch::Sender::default() })
    }

    pub fn now(&self) -> Now {
        Now { date: host::now(), moment: self.fleet.moment() }
    }

    // Reading.

    pub fn record(&self, id: &ActionId) -> Result<Record> {
        self.read(&self.open.lock(), id)
    }

    fn read(&self, open: &OpenActions, id: &ActionId) -> Result<Record> {
        if let Some(record) = open.get(id) {
            return Ok(record.clone());
        }
        let missing = || Error::not_found(format!("there is no action {id}")).hint("torpor actions");
        Ok(self.as_known(self.table.get(id)?.ok_or_else(missing)?))
    }

    /// While the catalog is behind nothing can be committed, so a record is shown as a repair will leave it.
    fn as_known(&self, mut record: Record) -> Record {
        if self.fleet.store.health().is_err() {
            let _never_refused = take_step(&mut record, Step::HistoryLost, self.now());
        }
        record
    }

    pub fn open_records(&self) -> Vec<Record> {
        self.open.lock().values().cloned().collect()
    }

    pub fn open_records_of(&self, vm: &VmId) -> Vec<Record> {
        self.open.lock().values().filter(|record| record.action.vm_id == *vm).cloned().collect()
    }

    /// Every open action and the latest `recent` of all, oldest first.
    pub fn open_and_recent(&self, recent: u32) -> Result<Vec<Record>> {
        Ok(self.table.open_and_recent(recent)?.into_iter().map(|record| self.as_known(record)).collect())
    }

    pub fn select(
        self: &Arc<Self>,
        mut selection: ActionSelection,
    ) -> Result<impl Iterator<Item = Record> + Send + use<>> {
        let state = selection.state;
        if self.fleet.store.health().is_err() {
            selection.state = None;
        }
        let ledger = self.clone();
        let records = self.table.select(&selection)?.map(move |record| ledger.as_known(record));
        Ok(records.filter(move |record| state.is_none_or(|state| record.action.state == state)))
    }

    /// A VM's latest actions, newest first.
    pub fn of_vm(&self, vm: &VmId, limit: u32) -> Result<Vec<Record>> {
        self.table.of_vm(vm, limit)
    }

    /// The runs of the same command on this record's VM and its relatives.
    pub fn earlier_runs(&self, record: &Record) -> Result<Vec<EarlierRun>> {
        let alike = self.table.with_command(record.command_digest, EARLIER_RUNS_LOOKED_AT)?;
        Ok(alike
            .iter()
            .filter(|other| other.is_related_to(record))
            .filter_map(Record::as_earlier_run)
            .collect())
    }

    /// The first action with this record's key. The same key for another subject is a conflict.
    pub fn first_with_key(&self, vm: &VmId, key: Digest, subject: &Subject) -> Result<Option<ActionId>> {
        let Some(first) = self.table.with_key(vm, key)? else { return Ok(None) };
        if !first.has_subject(subject) {
            let id = &first.action.id;
            let why = format!(
                "the key belongs to {id}, which has another command, directory or input; this one is not run"
            );
            return Err(Error::conflict(why).hint(format!("another key, or torpor action {id}")));
        }
        Ok(Some(first.action.id))
    }

    /// Waits until `holds` is true of the record.
    pub async fn wait_for(&self, id: &ActionId, holds: impl Fn(&Record) -> bool) -> Result<Record> {
        let mut changed = self.changed.subscribe();
        loop {
            let must_wait = self.open.lock().get(id).is_some_and(|record| !holds(record));
            if !must_wait {
                let record = self.record(id)?;
                // An action that is not open changes no more by itself.
                if holds(&record) || !record.action.is_open() {
                    return Ok(record);
                }
            }
            changed.changed().await.map_err(|_| Error::unavailable("the orchestrator is ending"))?;
        }
    }

    // Changing.

    /// Records a new action, unless it repeats one. `from` says where the request came from. It blocks.
    pub fn admit(&self, record: Record, from: &str) -> Result<Admission> {
        let open = &mut *self.open.lock();
        if let (Some(key), Some(job)) = (record.key, &record.job)
            && let Some(first) = self.first_with_key(&record.action.vm_id, key, &job.subject)?
        {
            return Ok(Admission::Repeats(first));
        }
        let action = &record.action;
        if let Some(waiting) = open.values().find(|other| other.is_duplicate(&record)) {
            let id = waiting.action.id.clone();
            let key = record.key.zip(action.key.as_ref().map(Redacted::trusted));
            self.apply_locked(open, &id, Step::Merge { by: action.requested_by.clone(), key }, Some(from))?;
            return Ok(Admission::Repeats(id));
        }
        // The two kinds are counted apart, so that a queue of approvals does not keep an agent from reading.
        let alike = open.values().filter(|other| {
            other.action.vm_id == action.vm_id && other.needs_approval() == record.needs_approval()
        });
        let limit = self.fleet.settings().config.gate.open_actions;
        if alike.count() >= limit {
            return Err(Error::exhausted(format!("it has {limit} open actions, which is the limit"))
                .hint("torpor actions, and answer or cancel some; or a higher gate.open_actions"));
        }
        let by = action.requested_by.clone();
        self.commit(open, &[Update::requested(record, by)], Some(from))?;
        Ok(Admission::New)
    }

    /// Ends an action and records its replacement in one commit, so that only one of them can ever run. It blocks.
    pub fn amend(
        &self,
        id: &ActionId,
        replacement: Record,
        by: String,
        note: Option<Redacted>,
        from: &str,
    ) -> Result<()> {
        let open = &mut *self.open.lock();
        let step = Step::Amend { by: by.clone(), replacement: replacement.action.id.clone(), note };
        let ended = self.prepare(open, id, step)?;
        self.commit(open, &[ended, Update::requested(replacement, by)], Some(from))
    }

    /// Commits another host's records, each after one step. They replace older ones of the same actions. It blocks.
    pub(super) fn take_in(&self, arrivals: Vec<(Record, Step)>) -> Result<()> {
        let mut updates = Vec::new();
        for (before, step) in arrivals {
            let mut after = before.clone();
            let note = take_step(&mut after, step, self.now())?;
            updates.push(Update { before: Some(before), after, note });
        }
        self.commit(&mut self.open.lock(), &updates, None)
    }

    /// Deletes the records of a VM that another host has adopted. The audit log keeps their steps. It blocks.
    pub fn forget(&self, vm: &VmId) -> Result<()> {
        let open = &mut *self.open.lock();
        let catalog = &self.fleet.store.catalog;
        if self.table.of_vm(vm, 1)?.is_empty() {
            return Ok(());
        }
        catalog.commit(|transaction| transaction.delete_actions_of(vm))?;
        for (id, _) in open.extract_if(.., |_, record| record.action.vm_id == *vm) {
            self.inputs.discard(&id);
            self.fleet.pin(vm, id.as_str(), None);
        }
        self.changed.send_replace(());
        catalog.forget_history()
    }

    /// Takes a step of Torpor's own.
    pub fn apply(&self, id: &ActionId, step: Step) -> Result<Record> {
        block_in_place(|| self.apply_locked(&mut self.open.lock(), id, step, None))
    }

    /// Takes a step that someone asked for.
    pub fn apply_from(&self, id: &ActionId, step: Step, from: &str) -> Result<Record> {
        block_in_place(|| self.apply_locked(&mut self.open.lock(), id, step, Some(from)))
    }

    fn apply_locked(
        &self,
        open: &mut OpenActions,
        id: &ActionId,
        step: Step,
        from: Option<&str>,
    ) -> Result<Record> {
        let update = self.prepare(open, id, step)?;
        if update.before.as_ref() == Some(&update.after) && update.note.is_none() {
            return Ok(update.after);
        }
        self.commit(open, std::slice::from_ref(&update), from)?;
        let Update { before, after, .. } = update;
        if before.is_some_and(|before| {
            before.action.state != after.action.state || before.launches != after.launches
        }) {
            self.tell_relatives(open, &after);
        }
        Ok(after)
    }

    fn prepare(&self, open: &OpenActions, id: &ActionId, step: Step) -> Result<Update> {
        let before = self.read(open, id)?;
        let mut after = before.clone();
        let note = take_step(&mut after, step, self.now())?;
        Ok(Update { before: Some(before), after, note })
    }

    fn commit(&self, open: &mut OpenActions, updates: &[Update], from: Option<&str>) -> Result<()> {
        let entries =
            updates.iter().filter_map(|update| Some(audit_entry(&update.after, update.note.clone()?, from)));
        self.audit.append_with(entries.collect(), |transaction| {
            for Update { before, after, .. } in updates {
                transaction.put_action(&row_of(after), after)?;
                if self.fleet.has_receivers()
                    && let Some(message) =
                        before.as_ref().and_then(|before| webhooks::message_for(before, after))
                {
                    self.fleet.queue(transaction, &message)?;
                }
            }
            Ok(())
        })?;
        for update in updates {
            self.committed(open, update);
        }
        Ok(())
    }

    fn committed(&self, open: &mut OpenActions, Update { before, after, note }: &Update) {
        let action = &after.action;
        let step = note.as_ref().map_or(action.state.as_str(), |note| note.event.as_str());
        failpoint(&format!("action.{step}")).unwrap_or_default();
        if action.is_open() {
            open.insert(action.id.clone(), after.clone());
        } else {
            open.remove(&action.id);
        }
        if after.job.is_none() && action.input_bytes.is_some() {
            self.inputs.discard(&action.id);
        }
        let secrets_held = |record: &Record| record.jobs().filter(|job| job.holds_secret).count();
        if before.as_ref().is_some_and(|before| secrets_held(after) < secrets_held(before)) {
            self.fleet.store.catalog.forget_history().unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        let line = format!("the action {} on {}: {step}, now {}", action.id, action.vm_name(), action.state);
        if after.needs_approval() {
            tracing::info!("{line}");
        } else {
            tracing::debug!("{line}");
        }
        self.publish(after);
        // The others reach the archive with the VM's next snapshot.
        if after.needs_approval() || after.key.is_some() {
            self.fleet.note_changed_actions(&action.vm_id);
        }
    }

    /// Events carry what anyone may see. Whoever passes one on to a decider adds the rest.
    pub fn publish(&self, record: &Record) {
        let action = record.view(Audience::Anyone);
        let reason = action.is_open().then(|| format!("the action {} is open", action.id));
        self.fleet.pin(&action.vm_id, action.id.as_str(), reason);
        self.fleet.bus.publish(Change::Action(Box::new(action)));
        self.changed.send_replace(());
    }

    /// Tells clients what a running action has printed so far. None of it is stored.
    pub fn publish_output(&self, id: &ActionId, stdout: Redacted, stderr: Redacted) {
        let open = self.open.lock();
        if let Some(record) = open.get(id).filter(|record| record.job.is_some()) {
            let action = Action {
                output_hidden_bytes: stdout.hidden_bytes() + stderr.hidden_bytes(),
                stdout: stdout.into(),
                stderr: stderr.into(),
                ..record.view(Audience::Anyone)
            };
            self.fleet.bus.publish(Change::Action(Box::new(action)));
        }
    }

    /// Two forks may both be waiting to do the same thing. Whoever decides on the second must see the first.
    fn tell_relatives(&self, open: &mut OpenActions, ran: &Record) {
        let Some(run) = ran.as_earlier_run() else { return };
        let twins = open.values().filter(|other| {
            other.needs_approval()
                && other.action.is_waiting()
                && other.command_digest == ran.command_digest
                && other.is_related_to(ran)
        });
        for id in Vec::from_iter(twins.map(|twin| twin.action.id.clone())) {
            if let Err(error) = self.apply_locked(open, &id, Step::RanElsewhere(run.clone()), None) {
                tracing::warn!("cannot update {id}: {error}");
            }
        }
    }

    /// Drops the evidence, or the whole record, of up to `limit` actions whose time has come. Returns how many.
    pub(super) fn sweep(&self, limit: u32) -> Result<u32> {
        let open = &mut *self.open.lock();
        let now = self.fleet.moment();
        let due = self.table.due(now, limit)?;
        let (gone, kept): (Vec<&Record>, Vec<&Record>) =
            due.iter().partition(|record| record.forget_at.is_some_and(|at| at <= now));
        for record in kept {
            self.apply_locked(open, &record.action.id, Step::Tick, None)?;
        }
        if !gone.is_empty() {
            let catalog = &self.fleet.store.catalog;
            catalog.commit(|transaction| {
                gone.iter().try_for_each(|record| transaction.delete_action(&record.action.id))
            })?;
            catalog.forget_history()?;
        }
        Ok(due.len() as u32)
    }
}

impl Update {
    fn requested(record: Record, by: String) -> Self {
        let reason = record.action.reason.as_ref().map(Redacted::trusted);
        Self {
            before: None,
            note: Some(Note::new(AuditEvent::Requested).by(by).detail(reason)),
            after: record,
        }
    }
}

fn row_of(record: &Record) -> ActionRow<'_> {
    let action = &record.action;
    ActionRow {
        id: &action.id,
        vm: &action.vm_id,
        open: action.is_open(),
        key: record.key,
        likeness: action.started_at.map(|_| record.command_digest),
        due: if action.is_open() { None } else { record.deadline.or(record.forget_at) },
    }
}

pub fn audit_entry(record: &Record, note: Note, from: Option<&str>) -> Entry {
    let action = &record.action;
    let is_of_compensation =
        matches!(note.event, AuditEvent::CompensationStarted | AuditEvent::CompensationEnded);
    let (command, exit_code) = match &action.compensation {
        Some(compensation) if is_of_compensation => (&compensation.command, compensation.exit_code),
        _ => (&action.command, action.exit_code),
    };
    let mut entry = Entry::new(note.event, note.by, from).about_action(action, exit_code);
    entry.command = Some(Redacted::trusted(command).with_hidden_bytes(action.hidden_bytes));
    entry.detail = note.detail;
    entry
}
