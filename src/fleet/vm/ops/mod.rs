//! The operations of a VM's actor. `decide` has already found that each applies to the VM's state.

mod archive;
mod boot;
mod capture;
mod checks;
mod fetch;
mod fork;
mod guest;
mod load;
mod main_command;
mod reimage;
mod removal;
mod rollback;
mod settings;
mod sleep;
mod snapshots;
mod standby;
mod timer;
mod wake;
mod warm;

pub use boot::{check_labels, check_sizes};
pub use guest::{fail, machine_ended};
pub use main_command::shell;
pub use standby::standby_ended;

use super::driver::Driver;
use crate::fleet::request::{Outcome, Request};
use crate::model::{Error, Result};

pub async fn perform(vm: &mut Driver, request: Request) -> Result<Outcome> {
    let has_ended_standby = !standby::outlasts(&request) && standby::cancel(vm).await;
    let outcome = dispatch(vm, request).await;
    if has_ended_standby {
        standby::mend_warm_copy(vm).await;
    }
    outcome
}

async fn dispatch(vm: &mut Driver, request: Request) -> Result<Outcome> {
    let restored = |restore| Outcome::Restore(Box::new(restore));
    let taken = |snapshot| Outcome::Snapshot(Box::new(snapshot));
    let done = |()| Outcome::Done;
    match request {
        Request::Create => boot::create(vm).await.map(done),
        Request::Adopt(adoption) => archive::adopt(vm, *adoption).await.map(done),
        Request::Wake(arrival) => wake::wake(vm, arrival).await.map(restored),
        Request::Connect(connect) => wake::connect(vm, connect).await,
        Request::Recheck(arrival) => wake::recheck(vm, arrival).await.map(restored),
        Request::Unblock => guest::unblock(vm).await.map(done),
        Request::Hibernate(how) => sleep::hibernate(vm, how).await.map(done),
        Request::AutoSleep(reason) => sleep::auto_sleep(vm, reason).await.map(done),
        Request::Snapshot(cause) => snapshots::take(vm, cause).await.map(taken),
        Request::SnapshotAsEvidence => snapshots::take_as_evidence(vm).await.map(taken),
        Request::KeepAsEvidence(ids) => snapshots::keep_as_evidence(vm, &ids).await.map(done),
        Request::AddWorkspaceSnapshot(stored) => snapshots::add_workspace(vm, *stored).await.map(taken),
        Request::DeleteSnapshots(ids) => snapshots::delete(vm, ids).await.map(Outcome::DeletedSnapshots),
        Request::Fork(request, purpose) => fork::fork(vm, request, purpose).await.map(Outcome::Forks),
        Request::MakePermanent => fork::make_permanent(vm).await.map(done),
        Request::RollBack(id, arrival) => rollback::roll_back(vm, id, arrival).await.map(restored),
        Request::Reboot(request) => rollback::reboot(vm, request).await.map(done),
        Request::Set(request) => settings::set(vm, &request).await.map(done),
        Request::SetRunnerTerms(terms) => settings::set_runner_terms(vm, terms).await.map(done),
        Request::Rename(name) => settings::rename(vm, name).await.map(done),
        Request::Retain(request) => settings::retain(vm, request).await.map(done),
        Request::NoteMain { status, .. } => main_command::note(vm, status).await.map(done),
        Request::Hold => sleep::hold(vm).await.map(done),
        Request::Release => settings::release(vm).await.map(done),
        Request::Remove => removal::remove(vm).await.map(done),
        Request::Purge => removal::purge(vm).await.map(|vm| Outcome::Vm(Box::new(vm))),
        Request::Recover(name) => removal::recover(vm, name).await.map(done),
        Request::Archive(step) => archive::perform(vm, step).await.map(done),
        Request::Timer(timer) => timer::fire(vm, timer).await,
        Request::PauseForDisk => guest::pause_for_disk(vm).await.map(done),
        Request::ClearDirectory => {
            vm.clear_directory();
            Ok(Outcome::Done)
        }
        Request::SetSchedule(_) => Err(Error::failed("that request is answered without an operation")),
    }
}
