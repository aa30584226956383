//! Reads and follows a guest's console log. That is a file, so the guest never notices.

use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, stream};

use crate::fleet::shared::Shared;
use crate::host::files;
use crate::model::{VmId, VmState};
use crate::runtime::{CONSOLE_BYTES, CONSOLE_LOG};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);
/// How much of what it has read a follower keeps, in order to find its place again.
const BOOKMARK_BYTES: usize = 512;

pub fn read(shared: &Shared, id: &VmId) -> String {
    files::tail(&shared.directory(id).join(CONSOLE_LOG), CONSOLE_BYTES)
}

/// The console from its kept start until the VM is removed.
pub fn follow(shared: Arc<Shared>, id: VmId) -> impl Stream<Item = Vec<u8>> {
    stream::unfold((shared, id, Follower::default()), |(shared, id, mut follower)| async move {
        loop {
            let is_removed =
                !shared.registry.record(&id).is_ok_and(|record| record.state() != VmState::Removed);
            let news = follower.read(&shared.directory(&id).join(CONSOLE_LOG)).unwrap_or_default();
            if !news.is_empty() {
                return Some((news, (shared, id, follower)));
            }
            if is_removed {
                return None;
            }
            tokio::time::sleep(FOLLOW_INTERVAL).await;
        }
    })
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
        let mut known = self.bookmark.len();
        let mut start = self.offset - known as u64;
        let mut bytes = read_from(start)?;
        if !bytes.starts_with(&self.bookmark) {
            start = 0;
            bytes = read_from(0)?;
            // The log is being written afresh at this moment.
            if bytes.is_empty() {
                return Ok(bytes);
            }
            known =
                bytes.windows(known).rposition(|window| window == self.bookmark).map_or(0, |at| at + known);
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
        let lines =
            |range: std::ops::Range<u32>| range.map(|number| format!("line {number}\n")).collect::<String>();
        let mut seen = Vec::new();
        for kept in [0..100, 0..100, 0..400, 0..0, 300..410, 300..420, 330..900] {
            std::fs::write(file.path(), lines(kept)).unwrap();
            seen.extend(follower.read(file.path()).unwrap());
        }
        assert_eq!(String::from_utf8(seen).unwrap(), lines(0..900));
    }
}
