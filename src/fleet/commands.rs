//! A VM's commands, and the ways past a failed wake check.

use super::Fleet;
use super::roster::Entry;
use crate::model::*;

impl Fleet {
    /// Oldest first. Only the guest knows them, so this wakes it.
    pub async fn commands(&self, vm: &VmRef) -> Result<Vec<CommandEntry>> {
        let arrival = self.arrival(vm);
        let listed = self.call(vm, move |vm| {
            Box::pin(async move { vm.wake_despite_checks(arrival).await?.commands().await })
        });
        let entries = listed.await?.into_iter().map(|it| CommandEntry {
            id: it.id,
            argv: it.argv,
            started_at: Timestamp::from_millis(it.started_unix_ms),
            exit_code: it.status,
            attached: it.attached,
            main: it.main,
            gated: it.gated,
            pty: it.pty,
        });
        Ok(entries.collect())
    }

    /// Replays the output that the guest kept, and follows the command to its end.
    pub async fn attach(&self, vm: &VmRef, id: u64) -> Result<Command> {
        let (arrival, name) = (self.arrival(vm), vm.to_string());
        self.call(vm, move |vm| {
            Box::pin(async move {
                let attached = async {
                    let guest = vm.wake_despite_checks(arrival).await?;
                    // Its input is part of what was approved.
                    if guest.commands().await?.iter().any(|it| it.id == id && it.gated) {
                        return Err(
                            Error::conflict("it belongs to an approved action").hint("torpor actions")
                        );
                    }
                    guest.attach(id).await.map_err(|error| error.hint(format!("torpor commands {name}")))
                };
                attached.await.with_context(|| format!("cannot attach to command {id} in {name}"))
            })
        })
        .await
    }

    /// A blocked VM must not look healthy.
    pub(super) fn guest_for_probe(&self, vm: &VmRef) -> Result<crate::guest::Guest> {
        let refusal = self.roster.lock().find(vm).map(|Entry { record, .. }| {
            record.blocked.as_ref().map(|blocked| Error::blocked(&record.full_name(), &blocked.reason))
        })?;
        refusal.map_or_else(|| self.running_guest(vm), Err)
    }

    /// Runs the wake checks again, or wakes the VM if it sleeps.
    pub async fn recheck(&self, vm: &VmRef) -> Result<Restore> {
        let arrival = self.arrival(vm);
        self.call(vm, move |vm| Box::pin(vm.recheck(arrival))).await
    }

    /// Overrides a failed wake check.
    pub async fn unblock(&self, vm: &VmRef) -> Result<Vm> {
        self.call(vm, |vm| Box::pin(vm.unblock())).await
    }
}
