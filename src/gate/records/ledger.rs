//! The one place where an action's step is committed, audited and published.

use std::collections::BTreeMap;

use crate::fleet::Message;
use crate::gate::Gate;
use crate::gate::no_such_action;
use crate::gate::records::audit::{self, Audit};
use crate::gate::records::machine::{Input, Note, Now};
use crate::gate::records::record::{Record, redacted};
use crate::gate::records::repair::as_known;
use crate::gate::records::webhooks::news;
use crate::host::{self, failpoint::failpoint};
use crate::model::*;
use crate::store::ActionRow;

/// How much of a command the audit log repeats in each entry after the first.
const REPEATED_COMMAND: usize = 200;

/// Its lock is held from reading an action until the change is committed and published.
pub struct Ledger {
    pub audit: Audit,
    /// The catalog's open actions.
    pub open: BTreeMap<ActionId, Record>,
}

impl Gate {
    pub(in crate::gate) fn now(&self) -> Now {
        Now { date: host::now(), moment: self.fleet.moment() }
    }

    pub(in crate::gate) fn record(&self, id: &ActionId) -> Result<Record> {
        self.read(&self.ledger.lock(), id)
    }

    fn read(&self, ledger: &Ledger, id: &ActionId) -> Result<Record> {
        match ledger.open.get(id) {
            Some(record) => Ok(record.clone()),
            None => as_known(self, self.fleet.store.catalog.action(id)?.ok_or_else(|| no_such_action(id))?),
        }
    }

    pub(in crate::gate) fn apply(&self, id: &ActionId, input: Input) -> Result<Record> {
        tokio::task::block_in_place(|| self.apply_in(&mut self.ledger.lock(), id, input))
    }

    pub(in crate::gate) fn apply_in(
        &self,
        ledger: &mut Ledger,
        id: &ActionId,
        input: Input,
    ) -> Result<Record> {
        let before = self.read(ledger, id)?;
        let mut record = before.clone();
        let note = record.step(input, self.now())?;
        if record == before && note.is_none() {
            return Ok(record);
        }
        let news = self.fleet.has_receivers().then(|| news(&before, &record)).flatten();
        self.commit(ledger, &record, note, news)?;
        if record.secret_commands() < before.secret_commands() {
            self.fleet.store.catalog.forget_history().unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        self.publish(&record.action);
        if record.action.state != before.action.state || record.launches != before.launches {
            self.tell_relatives(ledger, &record);
        }
        Ok(record)
    }

    pub(in crate::gate) fn commit(
        &self,
        ledger: &mut Ledger,
        record: &Record,
        note: Option<Note>,
        news: Option<Message>,
    ) -> Result<()> {
        let action = &record.action;
        let row = ActionRow {
            id: &action.id,
            vm: &action.vm_id,
            open: action.is_open(),
            key: record.key,
            likeness: action.started_at.map(|_| record.likeness),
            due: record.deadline.or(record.forget_at).filter(|_| !action.is_open()),
        };
        let step = note.as_ref().map_or(action.state.as_str(), |note| note.event.as_str());
        let entry = self.fleet.store.catalog.commit(|transaction| {
            transaction.put_action(&row, record)?;
            news.iter().try_for_each(|message| self.fleet.queue(transaction, message))?;
            let Some(note) = note else { return Ok(None) };
            let shown = redacted(action);
            let mut entry = entry_of(&shown, note);
            ledger.audit.append(transaction, &mut entry)?;
            Ok(Some(entry))
        })?;
        failpoint(&format!("action.{step}")).unwrap_or_default();
        entry.iter().for_each(|entry| ledger.audit.committed(entry));
        match action.is_open() {
            true => ledger.open.insert(action.id.clone(), record.clone()),
            false => ledger.open.remove(&action.id),
        };
        let news = format!("the action {} on {}: {step}, now {}", action.id, action.vm_name(), action.state);
        if action.risk >= Risk::High {
            tracing::info!("{news}");
        } else {
            tracing::debug!("{news}");
        }
        Ok(())
    }

    pub(in crate::gate) fn publish(&self, action: &Action) {
        let reason = action.is_open().then(|| format!("the action {} is open", action.id));
        self.fleet.pin(&action.vm_id, action.id.as_str(), reason);
        self.fleet.bus.publish(Change::Action(Box::new(action.clone())));
        self.changed.send_replace(());
    }

    /// Two forks may both be waiting to do the same thing. Whoever decides on the second must see the first.
    fn tell_relatives(&self, ledger: &mut Ledger, ran: &Record) {
        let Some(run) = earlier_run(&ran.action) else { return };
        let is_waiting = |it: &&Record| it.action.approvals_needed > 0 && it.action.is_waiting();
        let twins = ledger.open.values().filter(is_waiting);
        let twins = twins.filter(|it| it.likeness == ran.likeness && it.is_related_to(ran));
        for id in Vec::from_iter(twins.map(|it| it.action.id.clone())) {
            if let Err(error) = self.apply_in(ledger, &id, Input::RanElsewhere(run.clone())) {
                tracing::warn!("cannot update {id}: {error}");
            }
        }
    }

    /// Audits what is no step of an action.
    pub(in crate::gate) fn audit_aside(&self, mut entry: AuditEntry) {
        let ledger = &mut *self.ledger.lock();
        match self.fleet.store.catalog.commit(|transaction| ledger.audit.append(transaction, &mut entry)) {
            Ok(()) => ledger.audit.committed(&entry),
            Err(error) => tracing::error!("cannot write the audit log: {error}"),
        }
    }
}

pub fn earlier_run(action: &Action) -> Option<EarlierRun> {
    let (id, vm) = (action.id.clone(), action.vm.clone());
    Some(EarlierRun { action: id, vm, state: action.state, started_at: action.started_at? })
}

fn entry_of(action: &Action, Note { event, by, detail }: Note) -> AuditEntry {
    let is_undo = matches!(event, AuditEvent::CompensationStarted | AuditEvent::CompensationEnded);
    let (command, exit_code) = match action.compensation.as_ref().filter(|_| is_undo) {
        Some(undo) => (&undo.command, undo.exit_code),
        None => (&action.command, action.exit_code),
    };
    let is_first = matches!(event, AuditEvent::Requested | AuditEvent::CompensationStarted);
    AuditEntry {
        namespace: Some(action.namespace.clone()),
        vm: Some(action.vm.clone()),
        vm_id: Some(action.vm_id.clone()),
        action: Some(action.id.clone()),
        risk: Some(action.risk),
        state: Some(action.state),
        revision: Some(action.revision),
        command: Some(
            text::shorten(command, if is_first { usize::MAX } else { REPEATED_COMMAND }).into_owned(),
        ),
        exit_code,
        ..audit::entry(event, by, detail)
    }
}
