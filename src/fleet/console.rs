//! A guest's console log: following it, and keeping it bounded.

use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, stream};

use super::Fleet;
use crate::host::files;
use crate::model::{Result, VmRef, VmState};
use crate::runtime::{self, CONSOLE_BYTES};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);
/// As much of what a follower has read as it takes to find its place again.
const BOOKMARK_BYTES: usize = 512;

impl Fleet {
    pub fn console_log(&self, vm: &VmRef) -> Result<String> {
        let id = self.roster.lock().find(vm)?.record.id.clone();
        Ok(files::tail(&self.directory(&id).join(runtime::CONSOLE_LOG), CONSOLE_BYTES))
    }

    /// The console from its kept start until the VM is removed. It reads a file, so the guest never notices.
    pub fn follow_console(self: &Arc<Self>, vm: &VmRef) -> Result<impl Stream<Item = Vec<u8>> + use<>> {
        let id = self.roster.lock().find(vm)?.record.id.clone();
        let state = (self.clone(), id, Follower::default());
        Ok(stream::unfold(state, |(fleet, id, mut follower)| async move {
            loop {
                let state = fleet.roster.lock().entries.get(&id).map(|entry| entry.record.state);
                let news =
                    follower.read(&fleet.directory(&id).join(runtime::CONSOLE_LOG)).unwrap_or_default();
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
