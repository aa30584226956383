//! What is done just before a command starts: a snapshot, and a look at whether it is still what was rated
//! and approved.

use super::permit::Permit;
use super::places::likely_place_of;
use super::services::Services;
use super::write_turns::WriteTurn;
use crate::gate::evidence::{DIGESTS, Survey, changed_files, name_a_few, read_files, upload_input};
use crate::gate::records::{Binding, Drift, Job, Record};
use crate::gate::secrets::Exact;
use crate::gate::subject::{FileWrite, Subject, Work};
use crate::guest::{Find, Guest, Want};
use crate::host::digest::Digest;
use crate::model::*;

pub enum Clearance {
    Ready(Box<Ready>),
    Drifted(Drift),
    /// An edit's file is no longer as it was read, so the edit can never run.
    Outdated,
}

pub struct Ready {
    pub guest: Guest,
    pub epoch: u64,
    pub permit: Permit,
    pub snapshot: Option<SnapshotId>,
    /// Watches the whole guest, if the snapshot is a full one.
    pub survey: Option<Survey>,
    /// A write holds this until it has ended.
    pub write_turn: Option<WriteTurn>,
}

pub async fn clear(services: &Services, record: &Record, job: &Job) -> Result<Clearance> {
    let fleet = &services.fleet;
    let action = &record.action;
    let vm = &action.vm_id;
    let epoch = fleet.check_can_act(vm)?;
    let guest = fleet.guest_in_epoch(vm, epoch).await?;
    let mut needs_full_snapshot = job.needs_full_snapshot;
    if action.risk == Risk::Medium && !record.needs_approval() {
        needs_full_snapshot |= check_links(services, record, job, &guest).await?;
    }
    let snapshot = take_snapshot(services, record, job, needs_full_snapshot).await?;
    // A capture may have moved the guest to a new session.
    let guest = fleet.guest_in_epoch(vm, epoch).await?;

    let drifted = |detail: String, new_code: Vec<Binding>| {
        let detail = record.redactor(services.redactor()).text(&detail);
        snapshot.clone().map(|(snapshot, _)| Clearance::Drifted(Drift { snapshot, detail, new_code }))
    };
    let changed_drift = |changed: Vec<String>| {
        let detail = format!("{} changed after the evidence was gathered", name_a_few(&changed));
        if changed.is_empty() { None } else { drifted(detail, Vec::new()) }
    };
    let bindings = record.bindings();
    if let (Some((snapshot, _)), Some(_)) = (&snapshot, &job.observed) {
        // The files are looked at first, because that is cheap and names the cause.
        if let Some(drift) = changed_drift(changed_files(&guest, job, &bindings).await?) {
            return Ok(drift);
        }
        if let Some((detail, new_code)) = find_other_code(services, record, job, snapshot, &guest).await?
            && let Some(drift) = drifted(detail, new_code)
        {
            return Ok(drift);
        }
    }

    let permit = Permit::issue(fleet, &action.namespace, &job.allowance).await?;
    let guest = fleet.guest_in_epoch(vm, epoch).await?;
    if let Some(input) = services.input_of(record, job)? {
        upload_input(&guest, &action.id, &input).await?;
    }
    let mut survey = None;
    if let Some((_, Depth::Full)) = snapshot {
        survey = Some(Survey::start(&guest, Some("/".into())).await?);
    }
    let mut write_turn = None;
    if let Work::WriteFile(write) = &job.subject.work {
        write_turn = Some(services.write_turns.take(vm, write.path.expose()).await);
    }
    // These come last, so that as little time as can be lies between the look and the start.
    if let Some(drift) = changed_drift(changed_files(&guest, job, &bindings).await?) {
        return Ok(drift);
    }
    if let Work::WriteFile(FileWrite { path, replaces: Some(digest), .. }) = &job.subject.work
        && !has_digest(&guest, path, *digest).await?
    {
        return Ok(Clearance::Outdated);
    }
    fleet.check_can_act(vm)?;
    let snapshot = snapshot.map(|(snapshot, _)| snapshot);
    Ok(Clearance::Ready(Box::new(Ready { guest, epoch, permit, snapshot, survey, write_turn })))
}

async fn take_snapshot(
    services: &Services,
    record: &Record,
    job: &Job,
    is_full: bool,
) -> Result<Option<(SnapshotId, Depth)>> {
    let fleet = &services.fleet;
    let vm = &record.action.vm_id;
    if record.needs_approval() {
        return Ok(Some((fleet.snapshot_as_evidence(vm).await?, Depth::Full)));
    }
    if record.action.risk == Risk::Low {
        return Ok(None);
    }
    if !is_full {
        let spare = if let Work::RestoreWorkspace(id) = &job.subject.work { Some(id.clone()) } else { None };
        match fleet.snapshot_workspace(vm, Cause::Action, spare).await {
            Ok(snapshot) => return Ok(Some((snapshot.id, Depth::Workspace))),
            // A workspace that is too large for a snapshot of its own is kept in a full one.
            Err(error) if error.kind == ErrorKind::Exhausted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(Some((fleet.snapshot(&vm.clone().into(), Cause::Action).await?.id, Depth::Full)))
}

/// Repeats the dry run. If other code would now run, returns what to say of it, and that code.
async fn find_other_code(
    services: &Services,
    record: &Record,
    job: &Job,
    snapshot: &SnapshotId,
    guest: &Guest,
) -> Result<Option<(String, Vec<Binding>)>> {
    let other = services.rehearsal(record, job).find_other_code(snapshot, guest).await?;
    let detail = if !other.now_run.is_empty() {
        format!("{} would now run, and did not in the dry run that was approved", name_a_few(&other.now_run))
    } else if !other.no_longer_run.is_empty() {
        format!(
            "{} ran in the dry run that was approved, and no longer would",
            name_a_few(&other.no_longer_run)
        )
    } else {
        return Ok(None);
    };
    let unbound = |path| Binding {
        path,
        find: Find::Exact,
        fingerprint: None,
        after_action: None,
        with_entries: false,
    };
    Ok(Some((detail, other.now_run.into_iter().map(unbound).collect())))
}

/// A rating reads no files, so the directory that a caller names, or the file that it writes, may really be
/// elsewhere. This rates the subject again as it would run. Returns whether that calls for a full snapshot.
async fn check_links(services: &Services, record: &Record, job: &Job, guest: &Guest) -> Result<bool> {
    let given = match &job.subject.work {
        Work::WriteFile(write) => write.path.expose().to_owned(),
        Work::Command(_) if record.action.cwd.is_some() => job.subject.cwd().unwrap_or_default(),
        _ => return Ok(false),
    };
    let real = real_path(guest, &given).await?;
    if real == given {
        return Ok(false);
    }
    let subject = match &job.subject.work {
        Work::WriteFile(write) => {
            let work = Work::WriteFile(FileWrite { path: Exact::new(&real), ..write.clone() });
            Subject { work, ..job.subject.clone() }
        }
        _ => Subject { cwd: Some(Exact::new(&real)), ..job.subject.clone() },
    };
    let place = likely_place_of(&services.fleet, &services.fleet.vm(&record.action.vm_id.clone().into())?);
    let input = services.input_of(record, job)?;
    let verdict = tokio::task::block_in_place(|| {
        services.policy.rules().verdict(&place, &subject, input.as_deref(), &services.redactor())
    })?;
    if verdict.risk > Risk::Medium {
        let why = format!("{given} leads to {real}, where it is {}: {}", verdict.risk, verdict.reason);
        return Err(Error::conflict(why).hint(format!("the same with {real}")));
    }
    Ok(verdict.needs_full_snapshot)
}

/// Follows the links in as much of an absolute path as exists.
async fn real_path(guest: &Guest, path: &str) -> Result<String> {
    let ends = path.match_indices('/').map(|(slash, _)| slash).filter(|&slash| slash > 0).chain([path.len()]);
    let starts: Vec<(String, Find)> = ends.map(|end| (path[..end].to_owned(), Find::Followed)).collect();
    let mut files = guest.files(Some("/".into())).await?;
    let found = files.read(&starts, Want::default()).await?;
    // A write through a link to nothing would make a file wherever the link points.
    if let Some(None) = found.last()
        && let Some(Some(link)) = files.read(&[(path.into(), Find::Exact)], Want::default()).await?.pop()
        && let Some(target) = link.entry.target
    {
        let why = format!("{path} is a link to {target}, which does not exist");
        return Err(Error::conflict(why).hint(format!("the same with {target}")));
    }
    let longest = starts.iter().zip(found).rev().find_map(|((start, _), found)| Some((start, found?)));
    Ok(longest.map_or(path.into(), |(start, found)| {
        crate::gate::policy::resolve(&found.entry.path, &format!(".{}", &path[start.len()..]))
    }))
}

async fn has_digest(guest: &Guest, path: &Exact, digest: Digest) -> Result<bool> {
    let mut files = guest.files(Some("/".into())).await?;
    let found =
        read_files(&mut files, &[(path.expose().into(), Find::Followed)], DIGESTS).await?.pop().flatten();
    Ok(found.and_then(|found| found.digest) == Some(digest.into()))
}
