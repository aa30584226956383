//! Starts, lists and attaches to the commands in a guest. Each of these wakes a sleeping VM.

use crate::fleet::request::{Connect, Connection, Request};
use crate::fleet::shared::Shared;
use crate::guest::SpawnOptions;
use crate::model::idle::WakeCause;
use crate::model::{Command, CommandEntry, CommandSpec, Context, Error, Result, Timestamp, VmRef};

async fn connect(shared: &Shared, vm: &VmRef, despite_checks: bool) -> Result<Connection> {
    let connect = Connect { despite_checks, ..Connect::waking(WakeCause::Command) };
    shared.ask(&shared.registry.find(vm)?.id, Request::Connect(connect)).await
}

/// The connection is held until the command has started, so no hibernation slips in between.
pub async fn spawn(
    shared: &Shared,
    vm: &VmRef,
    spec: &CommandSpec,
    options: SpawnOptions,
) -> Result<Command> {
    let connection = connect(shared, vm, spec.force).await?;
    connection.guest.spawn(spec, options).await.with_context(|| format!("cannot run a command in {vm}"))
}

/// Oldest first.
pub async fn list(shared: &Shared, vm: &VmRef) -> Result<Vec<CommandEntry>> {
    let connection = connect(shared, vm, true).await?;
    let entries = connection.guest.commands().await?.into_iter().map(|command| CommandEntry {
        id: command.id,
        argv: command.argv,
        started_at: Timestamp::from_millis(command.started_unix_ms),
        exit_code: command.status,
        attached: command.attached,
        main: command.main,
        gated: command.gated,
        pty: command.pty,
    });
    Ok(entries.collect())
}

/// Replays the output that the guest kept, and follows the command to its end.
pub async fn attach(shared: &Shared, vm: &VmRef, id: u64) -> Result<Command> {
    shared.registry.find(vm)?;
    let attached = async {
        let connection = connect(shared, vm, true).await?;
        // A gated command's input is part of what was approved.
        if connection.guest.commands().await?.iter().any(|command| command.id == id && command.gated) {
            return Err(Error::conflict("it belongs to an approved action").hint("torpor actions"));
        }
        connection.guest.attach(id).await.map_err(|error| error.hint(format!("torpor commands {vm}")))
    };
    attached.await.with_context(|| format!("cannot attach to command {id} in {vm}"))
}
