//! `set`: changes to a living VM's settings, made all together or not at all.

use super::Driver;
use super::boot::check_labels;
use crate::fleet::roster::Changes;
use crate::model::lifecycle::Verb;
use crate::model::{Error, Result, SetRequest, Vm, check_checkpoint_interval, idle, retention, text};
use crate::store::VmRow;

impl Driver {
    pub async fn set(&mut self, request: SetRequest) -> Result<Vm> {
        self.admit(Verb::Set)?;
        if let Err(error) = self.try_set(&request).await {
            self.fleet.sync_ports(&self.record.id);
            return Err(self.explain(Verb::Set, error).safe("none of its settings was changed"));
        }
        self.entry(|entry| entry.egress.clone()).inspect(|egress| egress.rules_changed(&request.allow));
        if request.idle.is_some() {
            self.note_activity();
        }
        if request.retain.is_some() {
            self.warned_for = None;
            self.warn_of_long_absences();
        }
        log::info!("changed the settings of {}", self.name());
        self.view()
    }

    async fn try_set(&mut self, request: &SetRequest) -> Result<()> {
        let mut record = self.with_settings(request)?;
        self.fleet.bind_ports(&record.id, &mut record.network.ports)?;
        let former = self.record.clone();
        let committed = async {
            self.tell_guest(&former, &record).await?;
            let changes = request.retain.map_or(Changes::default(), |_| self.restarting_snapshots(&record));
            self.commit(record.clone(), changes)
        };
        let committed = committed.await;
        if committed.is_err() {
            // The first error is the one to report, and the next wake sends the former settings anyway.
            let _ = self.tell_guest(&record, &former).await;
        }
        committed
    }

    fn with_settings(&self, request: &SetRequest) -> Result<VmRow> {
        let mut record = self.record.clone();
        if let Some(retain) = request.retain {
            record = self.entering(record.state);
            record.retain = retention::check(retain, &self.fleet.settings.config.retention)?;
        }
        record.renew = request.renew.unwrap_or(record.renew);
        record.schedule.idle = idle::check(request.idle.unwrap_or(record.schedule.idle))?;
        record.checkpoint_every =
            check_checkpoint_interval(request.checkpoint_every.unwrap_or(record.checkpoint_every))?;
        for key in &request.unlabel {
            let missing = || Error::not_found(format!("it has no label {}", text::quote(key)));
            record.labels.remove(key).ok_or_else(missing)?;
        }
        record.labels.extend(request.labels.clone());
        check_labels(&record.labels)?;
        record.network = record.network.changed(request)?;
        Ok(record)
    }

    /// A sleeping guest is told when it wakes.
    async fn tell_guest(&self, from: &VmRow, to: &VmRow) -> Result<()> {
        let (from, to) = (self.wake_message(from, true), self.wake_message(to, true));
        match self.live.as_ref().filter(|live| !live.guest.is_closed()) {
            Some(live) if (&from.env, &from.forwards) != (&to.env, &to.forwards) => {
                live.guest.configure(&to.env, &to.forwards).await
            }
            _ => Ok(()),
        }
    }
}
