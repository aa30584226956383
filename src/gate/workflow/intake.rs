//! From a request to a recorded action: its limits, its subject, and repeated keys.

use std::sync::Arc;

use bytes::Bytes;

use super::draft::Draft;
use super::services::{Actor, Services};
use super::{driver, places};
use crate::gate::policy::{Place, resolve};
use crate::gate::records::{Admission, Record};
use crate::gate::secrets::{Exact, Redacted};
use crate::gate::subject::{FileWrite, Input, Subject, Work};
use crate::host;
use crate::host::digest::Digest;
use crate::model::units::{Size, Span};
use crate::model::*;

const LONGEST_REMARK: usize = 4 << 10;
const LONGEST_PROMPT: usize = 64 << 10;
const LONGEST_KEY: usize = 256;
const LONGEST_SOURCE: usize = 4 << 10;
const MOST_SOURCES: usize = 64;

/// Records an action and returns at once. The action goes on by itself.
pub async fn submit(
    services: &Arc<Services>,
    vm: &VmRef,
    request: ActRequest,
    actor: &Actor,
) -> Result<ActionId> {
    let vm = services.fleet.vm(vm)?;
    let submitted = try_submit(services, &vm, request, actor).await;
    submitted
        .map_err(|error| error.context(format!("cannot act on {}", vm.full_name())).safe("nothing was run"))
}

async fn try_submit(
    services: &Arc<Services>,
    vm: &Vm,
    mut request: ActRequest,
    actor: &Actor,
) -> Result<ActionId> {
    check(&request)?;
    services.rate_limit.check(&services.fleet, &vm.id)?;
    let place = places::place_of(&services.fleet, vm).await?;
    let lineage = services.fleet.lineage(&vm.id);
    let services = services.clone();
    let vm = vm.clone();
    let actor = actor.clone();
    // This is one blocking task, which ends even if the caller goes away.
    host::blocking(move || {
        let (subject, input) = take_subject(&mut request, &place)?;
        // A retry gets its answer whatever has become of the VM and the policy.
        if let Some(key) = &request.key
            && let Some(first) =
                services.ledger.first_with_key(&vm.id, Digest::of(key.as_bytes()), &subject)?
        {
            return Ok(first);
        }
        let restored = request.restore_workspace.clone();
        let draft = Draft {
            subject,
            input: input.clone(),
            request,
            verdict: None,
            by: actor.name(),
            by_operator: actor.caller.may(Permission::Operate, &vm.namespace),
            amends: None,
            vm_id: vm.id.clone(),
            vm: vm.name,
            place,
            lineage,
        };
        let record = make_record(&services, draft)?;
        services.fleet.check_can_act(&vm.id)?;
        if let Some(snapshot) = &restored {
            services.fleet.check_workspace(&vm.id, snapshot)?;
        }
        start(&services, record, input, |record| services.ledger.admit(record, &actor.from), driver::drive)
    })
    .await
}

/// Puts a new action in the place of one that waits. The new one is rated and dry-run afresh.
pub async fn amend(
    services: &Arc<Services>,
    id: &ActionId,
    amendment: AmendRequest,
    actor: &Actor,
) -> Result<ActionId> {
    let original = services.ledger.record(id)?;
    let note = checked_remark(services, &original, amendment.note)?;
    let action = &original.action;
    if action.is_at_boundary() {
        return Err(Error::conflict("only a command can be amended")
            .hint(format!("torpor deny {id} --reason WHAT_TO_CHANGE")));
    }
    let job = match &original.job {
        Some(job) if action.is_waiting() => job,
        _ => return Err(Error::conflict(format!("its state is {}", action.state))),
    };
    let vm = services.fleet.vm(&action.vm_id.clone().into())?;
    services.fleet.check_can_act(&vm.id)?;
    let place = places::place_of(&services.fleet, &vm).await?;
    let request = ActRequest {
        cwd: action.cwd.clone(),
        risk: original.raised_to,
        compensate: amendment
            .compensate
            .or(original.undo.as_ref().map(|undo| undo.subject.work.line().expose().into())),
        reason: action.reason.clone(),
        prompt: action.prompt.clone(),
        sources: action.sources.clone(),
        timeout: job.timeout.map(Span),
        ..ActRequest::default()
    };
    check(&request)?;
    // A file's content is no command's stdin.
    let input =
        if let Work::Command(_) = job.subject.work { services.input_of(&original, job)? } else { None };
    let cwd = if action.cwd.is_some() { job.subject.cwd() } else { None };
    let subject = place.subject(cwd.as_deref(), Work::Command(amendment.command.into()))?;
    let draft = Draft {
        subject: Subject { input: input.as_deref().map(Input::of), ..subject },
        input: input.clone(),
        request,
        verdict: None,
        by: action.requested_by.clone(),
        by_operator: original.asked_by_operator,
        amends: Some(Amendment { action: id.clone(), by: actor.name() }),
        lineage: services.fleet.lineage(&vm.id),
        vm_id: vm.id,
        vm: vm.name,
        place,
    };
    let services = services.clone();
    let actor = actor.clone();
    host::blocking(move || {
        let mut record = make_record(&services, draft)?;
        record.action.also_requested_by = original.action.also_requested_by;
        let admit = |record| {
            services.ledger.amend(&original.action.id, record, actor.name(), note, &actor.from)?;
            Ok(Admission::New)
        };
        start(&services, record, input, admit, driver::drive)
    })
    .await
}

pub fn make_record(services: &Services, draft: Draft) -> Result<Record> {
    let rules = services.policy.rules();
    draft.into_record(&rules, &services.fleet.settings().config, services.redactor(), services.ledger.now())
}

/// Stores the input, has `admit` commit the record, and has `drive` take the action on.
pub fn start<Driver: Future<Output = ()> + Send + 'static>(
    services: &Arc<Services>,
    record: Record,
    input: Option<Bytes>,
    admit: impl FnOnce(Record) -> Result<Admission>,
    drive: impl FnOnce(Arc<Services>, ActionId) -> Driver,
) -> Result<ActionId> {
    let id = record.action.id.clone();
    if let Some(input) = &input {
        services.ledger.inputs.put(&id, input)?;
    }
    let admission = admit(record);
    if let Ok(Admission::New) = admission {
        tokio::spawn(drive(services.clone(), id.clone()));
    } else if input.is_some() {
        services.ledger.inputs.discard(&id);
    }
    match admission? {
        Admission::New => Ok(id),
        Admission::Repeats(first) => Ok(first),
    }
}

/// Takes the work and its input out of a request.
fn take_subject(request: &mut ActRequest, place: &Place) -> Result<(Subject, Option<Bytes>)> {
    let command = Work::Command(std::mem::take(&mut request.command).into());
    let mut subject = place.subject(request.cwd.as_deref(), command)?;
    let mut content = request.stdin.take();
    if let Some(snapshot) = &request.restore_workspace {
        // The workspace itself may be what has gone.
        subject = place.subject(Some("/"), Work::RestoreWorkspace(snapshot.clone()))?;
    }
    if let Some(write) = request.write_file.take() {
        guest_path(&write.path)?;
        let path = Exact::new(resolve(&subject.cwd().unwrap_or_default(), &write.path));
        let replaces = write.replaces.map(|digest| digest.parse()).transpose()?;
        subject.work = Work::WriteFile(FileWrite { path, append: write.append, replaces });
        content = Some(write.content);
    }
    let input = content.map(Content::into_bytes).transpose()?;
    subject.input = input.as_deref().map(Input::of);
    Ok((subject, input.map(Bytes::from)))
}

fn check(request: &ActRequest) -> Result<()> {
    check_length("the reason", request.reason.as_ref(), LONGEST_REMARK)?;
    check_length("the prompt", request.prompt.as_ref(), LONGEST_PROMPT)?;
    check_length("the key", request.key.as_ref(), LONGEST_KEY)?;
    for source in &request.sources {
        check_length("a source", Some(source), LONGEST_SOURCE)?;
    }
    let is_blank = |text: &Option<String>| text.as_ref().is_some_and(|text| text.trim().is_empty());
    let kinds_of_work =
        [!request.command.is_empty(), request.restore_workspace.is_some(), request.write_file.is_some()];
    let fault = if request.sources.len() > MOST_SOURCES {
        &format!("it names {} sources, and the limit is {MOST_SOURCES}", request.sources.len())
    } else if kinds_of_work.into_iter().filter(|&is_asked_for| is_asked_for).count() > 1 {
        "it asks for more than one of a command, a file write and a workspace restore"
    } else if request.stdin.is_some() && request.command.is_empty() {
        "only a command takes stdin"
    } else if is_blank(&request.key) {
        "the key is empty"
    } else if is_blank(&request.compensate) {
        "the compensating command is empty"
    } else if request.timeout.is_some_and(|span| span.0.is_zero()) {
        "the timeout is zero"
    } else {
        return Ok(());
    };
    Err(Error::invalid(fault))
}

fn check_length(what: &str, text: Option<&String>, limit: usize) -> Result<()> {
    match text {
        Some(text) if text.len() > limit => Err(Error::invalid(format!(
            "{what} has {} bytes, and the limit is {}",
            text.len(),
            Size(limit as u64)
        ))),
        _ => Ok(()),
    }
}

/// A person's reason or note about an action, fit to be stored.
pub fn checked_remark(
    services: &Services,
    record: &Record,
    remark: Option<String>,
) -> Result<Option<Redacted>> {
    check_length("the reason or note", remark.as_ref(), LONGEST_REMARK)?;
    Ok(remark.map(|remark| record.redactor(services.redactor()).text(&remark)))
}
