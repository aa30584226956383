//! Brings the command that a guest runs by itself into line with the VM's record, and records its exits.

use crate::fleet::registry::WarningSource;
use crate::fleet::vm::driver::Driver;
use crate::guest::{CommandInfo, Guest, SpawnOptions};
use crate::host::failpoint::failpoint;
use crate::model::{CommandSpec, Context, MainState, MainStatus, Result, Workload};

pub fn shell(line: String) -> Vec<String> {
    vec!["/bin/sh".into(), "-c".into(), line]
}

/// Starts the VM's main command if the guest is not known to have it. It is safe to repeat after a crash,
/// because the guest knows what it has started.
pub async fn start_if_owed(vm: &mut Driver) -> Result<()> {
    let record = vm.record();
    if !record.owes_start || record.lifecycle.blocked().is_some() || record.is_sealed() {
        return Ok(());
    }
    let guest = vm.running()?.guest.clone();
    if !bring_into_line(&guest, &record.workload).await.context("cannot start its command")? {
        let warning = format!(
            "its agent is too old to change or restart its main command, until: torpor reboot {}",
            vm.name()
        );
        vm.shared.registry.set_warning(&vm.id, WarningSource::MainCommand, Some(warning));
        return Ok(());
    }
    clear_warning(vm);
    failpoint("main.started")?;
    vm.recorder.update(|record| record.owes_start = false).await
}

pub fn clear_warning(vm: &Driver) {
    vm.shared.registry.set_warning(&vm.id, WarningSource::MainCommand, None);
}

/// Records how the main command stands, and tells the clients of an exit that is news.
pub async fn note(vm: &Driver, status: Option<MainStatus>) -> Result<()> {
    let mut draft = vm.recorder.draft().await;
    let known_exit = draft.record.main.as_ref().and_then(|known| known.last_exit);
    draft.record.main = status.map(Box::new);
    // The guest says it again in its next session.
    draft.changes.is_lazy = true;
    draft.commit().await?;
    let Some(MainStatus { state, last_exit: Some(exit), .. }) = status else { return Ok(()) };
    if known_exit.is_some_and(|known| known.at >= exit.at) {
        return Ok(());
    }
    let sequel = if state == MainState::Exited { "" } else { ", and is started again" };
    let message = format!("the main command of {} exited with status {}{sequel}", vm.name(), exit.status);
    if exit.status == 0 {
        vm.shared.bus.progress(Some(&vm.id), &message);
    } else {
        vm.warn(message);
    }
    Ok(())
}

/// Returns whether the guest now has what is wanted.
async fn bring_into_line(guest: &Guest, wanted: &Workload) -> Result<bool> {
    if guest.can_supervise() {
        guest.supervise(wanted.run.clone().map(shell), wanted.restart).await?;
        return Ok(true);
    }
    Ok(start_once(guest, wanted).await? && wanted.restart.is_never())
}

/// All that an older agent can do: starts the command unless this boot has had one. Returns whether the
/// guest's command is now the wanted one.
async fn start_once(guest: &Guest, wanted: &Workload) -> Result<bool> {
    let started = guest.commands().await?.into_iter().find(|command| command.main);
    match (started, &wanted.run) {
        (Some(started), Some(line)) => Ok(runs_line(&started, line)),
        (Some(_), None) => Ok(false),
        (None, Some(line)) => {
            let spec = CommandSpec { argv: shell(line.clone()), ..CommandSpec::default() };
            guest.spawn(&spec, SpawnOptions { main: true, ..SpawnOptions::default() }).await?;
            Ok(true)
        }
        (None, None) => Ok(true),
    }
}

/// A guest lists only the start of a long line, with an ellipsis after it.
fn runs_line(command: &CommandInfo, line: &str) -> bool {
    let listed = command.argv.last().map_or("", String::as_str);
    listed == line || listed.strip_suffix('…').is_some_and(|start| line.starts_with(start))
}
