//! A VM's commands and console, and the ways past a failed wake check.

use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, stream};

use super::Fleet;
use super::roster::Entry;
use super::views::CONSOLE_BYTES;
use crate::model::*;
use crate::vmm;

const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);
/// As much of what a follower has read as it takes to find its place again.
const BOOKMARK_BYTES: usize = 512;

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

    /// The console from its kept start until the VM is removed. It reads a file, so the guest never notices.
    pub fn follow_console(self: &Arc<Self>, vm: &VmRef) -> Result<impl Stream<Item = Vec<u8>> + use<>> {
        let id = self.roster.lock().find(vm)?.record.id.clone();
        let state = (self.clone(), id, Follower::default());
        Ok(stream::unfold(state, |(fleet, id, mut follower)| async move {
            loop {
                let state = fleet.roster.lock().entries.get(&id).map(|entry| entry.record.state);
                let news = follower.read(&fleet.directory(&id).join(vmm::CONSOLE_LOG)).unwrap_or_default();
                if !news.is_empty() {
                    return Some((news, (fleet, id, follower)));
                }
                state.filter(|state| *state != VmState::Removed)?;
                tokio::time::sleep(FOLLOW_INTERVAL).await;
            }
        }))
    }
}

/// A place in a log that grows at its end and is now and then cut down to its tail.
#[derive(Default)]
struct Follower {
    offset: u64,
    /// The bytes just before `offset`.
    bookmark: Vec<u8>,
}

impl Follower {
    fn read(&mut self, path: &Path) -> std::io::Result<Vec<u8>> {
        let mut file = std::fs::File::open(path)?;
        let mut read_from = |offset| {
            let mut bytes = Vec::new();
            file.seek(SeekFrom::Start(offset))?;
            file.by_ref().take(4 * CONSOLE_BYTES).read_to_end(&mut bytes).map(|_| bytes)
        };
        let (mut start, mut known) = (self.offset - self.bookmark.len() as u64, self.bookmark.len());
        let mut bytes = read_from(start)?;
        if !bytes.starts_with(&self.bookmark) {
            (start, bytes) = (0, read_from(0)?);
            // It is being written afresh at this moment.
            if bytes.is_empty() {
                return Ok(bytes);
            }
            known = bytes.windows(known).rposition(|it| it == self.bookmark).map_or(0, |at| at + known);
        }
        self.offset = start + bytes.len() as u64;
        self.bookmark = bytes[bytes.len().saturating_sub(BOOKMARK_BYTES)..].to_vec();
        Ok(bytes.split_off(known))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_follower_sees_each_line_once_although_the_log_is_cut_down() {
        let (file, mut follower) = (tempfile::NamedTempFile::new().unwrap(), Follower::default());
        let lines = |range: std::ops::Range<u32>| range.map(|it| format!("line {it}\n")).collect::<String>();
        let mut seen = Vec::new();
        for kept in [0..100, 0..100, 0..400, 0..0, 300..410, 300..420, 330..900] {
            std::fs::write(file.path(), lines(kept)).unwrap();
            seen.extend(follower.read(file.path()).unwrap());
        }
        assert_eq!(String::from_utf8(seen).unwrap(), lines(0..900));
    }
}
