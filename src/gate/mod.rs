//! The risk gate: what a command may do, and who must agree before it runs.
//!
//! [`Gate`] is all that the rest of Torpor sees, and it only passes requests on. The modules below import
//! each other in this order and never the other way:
//!
//! 1. `workflow` takes an action from its request to its end.
//! 2. `evidence` dry-runs it, binds its approval, and finds what it changed.
//! 3. `records` commits each of its steps, with the audit log.
//! 4. `policy` rates it.
//! 5. `subject` says what it is, and `secrets` what of that may be kept.

mod evidence;
mod policy;
mod records;
mod secrets;
mod subject;
#[cfg(test)]
mod tests;
mod workflow;

use std::sync::Arc;

use futures_util::stream::BoxStream;
pub use policy::{Place, PolicyFile, Rules};
use records::{Audience, Entry, Record};
pub use records::{Operation, leave_for_audit};
pub use workflow::Actor;
use workflow::{
    Services, answers, arrivals, boundary, compensation, guest_verbs, intake, places, race, rollback, views,
};

use crate::fleet::Fleet;
use crate::host;
use crate::model::*;
use crate::store::ActionSelection;

pub struct Gate {
    services: Arc<Services>,
}

impl Gate {
    /// Takes up the actions that an earlier orchestrator left open. While the catalog is behind it only reads.
    pub fn open(fleet: Arc<Fleet>) -> Result<Arc<Self>> {
        let services = Arc::new(Services::open(fleet.clone())?);
        let ledger = services.ledger.clone();
        if fleet.store.health().is_ok() {
            records::close_actions_in_doubt(&ledger, &fleet.store)?;
            ledger.audit.collect_inbox();
            for record in ledger.open_records() {
                ledger.publish(&record);
                if !fleet.is_unreadable(&record.action.vm_id) {
                    arrivals::resume(&services, record);
                }
            }
            fleet.carry_actions_with(Arc::new(arrivals::GateRecords(services.clone())));
            guest_verbs::offer(&services);
            services.policy.watch();
            tokio::spawn(records::sweep_forever(ledger.clone()));
            tokio::spawn(async move { ledger.audit.sync_forever().await });
        }
        fleet.tunnels().set_reviewer(Arc::new(boundary::GateReviewer(services.clone())));
        Ok(Arc::new(Self { services }))
    }

    /// Makes the audit log durable, before the store is closed.
    pub fn close(&self) {
        self.services.ledger.audit.sync();
    }

    // Asking.

    pub async fn classify(&self, request: ClassifyRequest) -> Result<Rating> {
        let fleet = &self.services.fleet;
        let place = match &request.vm {
            Some(name) => {
                let name = FullName { namespace: request.namespace.clone(), name: name.clone() };
                places::likely_place_of(fleet, &fleet.vm(&VmRef::Name(name))?)
            }
            None => Place::new(request.namespace.clone(), ImageConfig::default()),
        };
        let policy = self.services.policy.clone();
        host::blocking(move || policy.rules().rate(&place, &request)).await
    }

    /// Records an action and returns at once. The action goes on by itself.
    pub async fn submit(&self, vm: &VmRef, request: ActRequest, actor: &Actor) -> Result<ActionId> {
        intake::submit(&self.services, vm, request, actor).await
    }

    /// An operator may race anything. Anyone else may race what needs no approval, and owns the winner.
    pub async fn race(&self, vm: &VmRef, mut request: RaceRequest, caller: &Caller) -> Result<Race> {
        if !caller.may(Permission::Operate, &self.services.fleet.vm(vm)?.namespace) {
            race::check(&self.services, vm, &request).await.with_context(|| format!("cannot race {vm}"))?;
            request.owner = Some(caller.name.clone());
        }
        self.services.fleet.race(vm, request).await
    }

    /// Wakes a VM, or rolls it back with a warning of what that cannot undo.
    pub async fn restore(&self, vm: &VmRef, request: RestoreRequest, actor: &Actor) -> Result<Restore> {
        rollback::restore(&self.services, vm, request, actor).await
    }

    // Looking.

    pub fn namespace_of(&self, id: &ActionId) -> Result<Name> {
        Ok(self.services.ledger.record(id)?.action.namespace)
    }

    pub fn vm_of(&self, id: &ActionId) -> Result<VmId> {
        Ok(self.services.ledger.record(id)?.action.vm_id)
    }

    /// Whether one of the VM's actions, or a compensation, has started and not ended.
    pub fn is_acting_in(&self, vm: &VmId) -> bool {
        self.services.ledger.open_records_of(vm).iter().any(|record| record.launch.is_some())
    }

    pub async fn wait(&self, id: &ActionId, until: Until, caller: &Caller) -> Result<Action> {
        let record = self.services.ledger.wait_for(id, |record| until.is_met_by(&record.action)).await?;
        Ok(self.shown(&record, caller))
    }

    fn shown(&self, record: &Record, caller: &Caller) -> Action {
        views::shown(&self.services, record, caller)
    }

    /// The actions that the caller sees, oldest first. Each is read as it is reached.
    pub fn list(
        &self,
        filter: &ActionFilter,
        caller: Caller,
    ) -> Result<impl Iterator<Item = Action> + Send + use<>> {
        let selection = ActionSelection {
            state: filter.state,
            vm: filter.vm.as_deref().map(str::parse).transpose()?,
            namespaces: caller.visible_namespaces(),
            before: filter.before.clone(),
            limit: filter.limit,
        };
        let is_brief = filter.brief;
        let actions =
            self.services.ledger.select(selection)?.map(move |record| views::listed(&record, &caller));
        Ok(actions.map(move |action| if is_brief { action.in_brief() } else { action }))
    }

    /// Every open action and the latest `recent` of all, oldest first, as anyone may see them.
    pub fn open_and_recent(&self, recent: u32) -> Result<Vec<Action>> {
        Ok(self
            .services
            .ledger
            .open_and_recent(recent)?
            .iter()
            .map(|record| record.view(Audience::Anyone))
            .collect())
    }

    /// An action from an event or an overview, as this caller may see it.
    pub fn reveal(&self, action: Action, caller: &Caller) -> Action {
        views::revealed(&self.services, action, caller)
    }

    pub async fn output(&self, id: &ActionId, caller: &Caller) -> Result<BoxStream<'static, OutputPiece>> {
        views::output(&self.services, id, caller).await
    }

    /// Returns one of an action's scripts. Only a decider may have it, because the text is not redacted.
    pub async fn script(&self, id: &ActionId, request: ScriptRequest) -> Result<Script> {
        let record = self.services.ledger.record(id)?;
        let fetched = match &record.job {
            Some(job) if record.action.request.is_some() => {
                views::whole_body(&self.services, &record, job, &request.path)
            }
            Some(job) => self.services.rehearsal(&record, job).fetch_script(&request.path).await,
            None => Err(Error::conflict("it has ended, so its exact scripts are no longer kept")),
        };
        fetched.with_context(|| format!("cannot show a script of {id}"))
    }

    // Answering.

    pub fn approve(&self, id: &ActionId, request: ApproveRequest, actor: &Actor) -> Result<Action> {
        let record = answers::approve(&self.services, id, request, actor)
            .with_context(|| format!("cannot approve {id}"))?;
        Ok(self.shown(&record, &actor.caller))
    }

    pub fn deny(&self, id: &ActionId, request: DenyRequest, actor: &Actor) -> Result<Action> {
        let record =
            answers::deny(&self.services, id, request, actor).with_context(|| format!("cannot deny {id}"))?;
        Ok(self.shown(&record, &actor.caller))
    }

    /// Returns the new action once its evidence has been gathered.
    pub async fn amend(&self, id: &ActionId, request: AmendRequest, actor: &Actor) -> Result<Action> {
        let amended = intake::amend(&self.services, id, request, actor).await;
        let new =
            amended.map_err(|error| error.context(format!("cannot amend {id}")).safe("it is as it was"))?;
        self.wait(&new, Until::Prepared, &actor.caller).await
    }

    pub async fn cancel(&self, id: &ActionId, request: DenyRequest, actor: &Actor) -> Result<Action> {
        let cancelled = answers::cancel(&self.services, id, request, actor).await;
        Ok(self.shown(&cancelled.with_context(|| format!("cannot cancel {id}"))?, &actor.caller))
    }

    /// Runs an action's compensating command, and returns when that has ended.
    pub async fn compensate(&self, id: &ActionId, actor: &Actor) -> Result<Action> {
        let services = self.services.clone();
        let own_id = id.clone();
        let own_actor = actor.clone();
        let compensated =
            host::finish(async move { compensation::compensate(&services, &own_id, &own_actor).await });
        compensated.await.with_context(|| format!("cannot compensate {id}"))?;
        self.wait(id, Until::Recorded, &actor.caller).await
    }

    pub async fn renew(&self, id: &ActionId, actor: &Actor) -> Result<Action> {
        let renewed = answers::renew(&self.services, id, actor).await;
        Ok(self.shown(&renewed.with_context(|| format!("cannot renew the evidence of {id}"))?, &actor.caller))
    }

    /// Deletes the records of a VM that another host has adopted, and which has them now.
    pub fn forget(&self, vm: &VmId) -> Result<()> {
        tokio::task::block_in_place(|| self.services.ledger.forget(vm))
    }

    // The audit log.

    /// Records a verb that is about to be carried out. `by` is absent if nobody is known to have asked.
    pub fn audit_operation(&self, operation: &Operation, by: Option<String>, from: &str) {
        self.services.audit_operation(operation, by, from);
    }

    pub fn audit_failure(&self, operation: &Operation, actor: &Actor, error: &Error) {
        let redactor = self.services.redactor();
        let entry = Entry::new(AuditEvent::OperationFailed, Some(actor.name()), Some(&actor.from));
        let entry = entry.about_operation(operation, &redactor).with_detail(redactor.text(&error.message));
        self.services.ledger.audit.append_lazily(entry);
    }

    /// Records a request from the network that had no valid token.
    pub fn audit_failed_login(&self, from: &str, detail: &str) {
        let operation = Operation { verb: "authenticate".into(), ..Operation::default() };
        let entry = Entry::new(AuditEvent::OperationFailed, None, Some(from));
        let redactor = self.services.redactor();
        let entry = entry.about_operation(&operation, &redactor).with_detail(redactor.text(detail));
        self.services.ledger.audit.append_lazily(entry);
    }

    /// Some of the audit log's lines after `after`, each with its number. There are none at the end.
    pub fn audit_lines(&self, after: u64) -> Result<Vec<(u64, String)>> {
        self.services.ledger.audit.collect_inbox();
        self.services.ledger.audit.lines(after)
    }

    pub async fn drop_audit_entries(&self, last: AuditPosition, actor: Actor) -> Result<()> {
        let ledger = self.services.ledger.clone();
        let dropped =
            host::blocking(move || ledger.audit.drop_through(last, actor.name(), &actor.from)).await;
        dropped
            .map_err(|error| error.context("cannot drop entries of the audit log").safe("none was dropped"))
    }

    /// Checks the fleet's store, and then the audit log.
    pub async fn verify(&self) -> Result<VerifyReport> {
        let mut report = self.services.fleet.verify().await?;
        let ledger = self.services.ledger.clone();
        let (problems, declared_losses) = match host::blocking(move || ledger.audit.verify()).await {
            Ok(findings) => (findings.problems, findings.declared_losses),
            Err(error) => (vec![format!("the audit log is unreadable: {error}")], Vec::new()),
        };
        report.ok &= problems.is_empty();
        for (details, repaired) in [(problems, false), (declared_losses, true)] {
            let problem = |detail| Problem { snapshot: None, vm: None, detail, repaired };
            report.problems.extend(details.into_iter().map(problem));
        }
        Ok(report)
    }
}
