//! One VM's log of connections. Open ones are in memory, and ended ones in a file in the VM's directory, so
//! that a sleeping VM's log costs no memory and outlives the orchestrator.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::host::{self, files};
use crate::model::{ConnectionOutcome, Destination, LoggedConnection, Result, text};

const FILE: &str = "connections.log";
/// How many ended connections are listed.
const KEPT: usize = 200;
/// The file is cut to the entries that are listed whenever it passes this size.
const LARGEST_FILE: u64 = 256 << 10;
const LONGEST_REASON: usize = 200;

pub struct ConnectionLog {
    file: PathBuf,
    /// The lock also puts the writes to the file in order.
    open: Mutex<OpenConnections>,
}

#[derive(Default)]
struct OpenConnections {
    by_number: BTreeMap<u64, LoggedConnection>,
    ever_opened: u64,
}

/// An allowed connection. It is listed as open until this is dropped.
pub struct OpenEntry {
    log: Arc<ConnectionLog>,
    number: u64,
}

impl ConnectionLog {
    pub fn new(vm_directory: &Path) -> Self {
        Self { file: vm_directory.join(FILE), open: Mutex::default() }
    }

    pub fn open(self: &Arc<Self>, to: &Destination) -> OpenEntry {
        let mut open = self.open.lock();
        open.ever_opened += 1;
        let number = open.ever_opened;
        open.by_number.insert(number, entry(to, ConnectionOutcome::Allowed));
        OpenEntry { log: self.clone(), number }
    }

    /// Records a connection that was refused, or that failed.
    pub fn never_opened(&self, to: &Destination, outcome: ConnectionOutcome, reason: &str) {
        let reason = Some(text::shorten(reason, LONGEST_REASON).into_owned());
        let _in_order = self.open.lock();
        self.end(LoggedConnection { reason, ..entry(to, outcome) });
    }

    /// The open connections and the latest ended ones, oldest first.
    pub fn list(&self) -> Vec<LoggedConnection> {
        let open = self.open.lock();
        let mut connections = self.latest_ended();
        connections.extend(open.by_number.values().cloned());
        connections.sort_by_key(|connection| connection.at);
        connections
    }

    /// A line that a crash or a full disk cut short is left out.
    fn latest_ended(&self) -> Vec<LoggedConnection> {
        let lines = files::tail(&self.file, LARGEST_FILE);
        let entries = lines.lines().rev().filter_map(|line| serde_json::from_str(line).ok());
        let mut latest: Vec<LoggedConnection> = entries.take(KEPT).collect();
        latest.reverse();
        latest
    }

    fn end(&self, mut connection: LoggedConnection) {
        connection.ended_at = Some(host::now());
        if let Err(error) = self.append(&connection) {
            tracing::debug!("cannot write {}: {error}", self.file.display());
        }
    }

    fn append(&self, connection: &LoggedConnection) -> Result<()> {
        let mut options = File::options();
        // A confined VMM can write to this directory, so a link there is not followed.
        options.append(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
        let mut file = options.open(&self.file)?;
        let mut entries = Vec::new();
        if file.metadata()?.len() > LARGEST_FILE {
            entries = self.latest_ended();
            file.set_len(0)?;
        }
        let mut lines = String::new();
        for entry in entries.iter().chain([connection]) {
            lines += &format!("{}\n", serde_json::to_string(entry)?);
        }
        Ok(file.write_all(lines.as_bytes())?)
    }
}

fn entry(to: &Destination, outcome: ConnectionOutcome) -> LoggedConnection {
    LoggedConnection {
        host: to.host.to_string(),
        port: to.port,
        outcome,
        reason: None,
        at: host::now(),
        ended_at: None,
        sent_bytes: 0,
        received_bytes: 0,
    }
}

impl OpenEntry {
    pub fn set_outcome(&self, outcome: ConnectionOutcome, reason: &str) {
        self.update(|connection| {
            connection.outcome = outcome;
            connection.reason = Some(text::shorten(reason, LONGEST_REASON).into_owned());
        });
    }

    pub fn count_sent(&self, bytes: usize) {
        self.update(|connection| connection.sent_bytes += bytes as u64);
    }

    pub fn count_received(&self, bytes: usize) {
        self.update(|connection| connection.received_bytes += bytes as u64);
    }

    fn update(&self, change: impl FnOnce(&mut LoggedConnection)) {
        self.log.open.lock().by_number.entry(self.number).and_modify(change);
    }
}

impl Drop for OpenEntry {
    fn drop(&mut self) {
        let mut open = self.log.open.lock();
        if let Some(connection) = open.by_number.remove(&self.number) {
            self.log.end(connection);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn to(port: u16) -> Destination {
        Destination { host: "db.test".parse().unwrap(), port }
    }

    #[test]
    fn the_log_keeps_the_latest_connections_within_its_size() {
        let directory = tempfile::tempdir().unwrap();
        let log = Arc::new(ConnectionLog::new(directory.path()));
        for port in 1..=5000 {
            log.never_opened(&to(port), ConnectionOutcome::Refused, "no egress rule allows it");
        }
        let ports = Vec::from_iter(log.list().iter().map(|connection| connection.port));
        assert_eq!(ports, Vec::from_iter(4801..=5000));
        assert!(log.file.metadata().unwrap().len() < LARGEST_FILE + 1024);
    }

    #[test]
    fn a_connection_is_listed_while_it_is_open_and_by_a_later_orchestrator() {
        let directory = tempfile::tempdir().unwrap();
        let log = Arc::new(ConnectionLog::new(directory.path()));
        let open = log.open(&to(5432));
        open.count_sent(3);
        open.count_received(7);
        assert_eq!((log.list()[0].sent_bytes, log.list()[0].ended_at), (3, None));
        drop(open);
        let later = ConnectionLog::new(directory.path()).list();
        assert!(later.len() == 1 && later[0].received_bytes == 7 && later[0].ended_at.is_some());
    }
}
