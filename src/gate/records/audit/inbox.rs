//! Entries from verbs that work on the home's files, with no orchestrator to ask. Each waits in a file
//! until an orchestrator adds it to the log.

use std::path::{Path, PathBuf};

use super::entry::{Entry, Operation};
use crate::gate::secrets::Redactor;
use crate::host::{self, digest::Digest, facts, files};
use crate::model::units::MIB;
use crate::model::{AuditEvent, Result};

const EXTENSION: &str = ".json";

fn directory(home: &Path) -> PathBuf {
    home.join("audit-inbox")
}

/// Records that this process's user has carried out an operation.
pub fn leave_for_audit(home: &Path, operation: &Operation) -> Result<()> {
    let uid = rustix::process::getuid().as_raw();
    let from = format!("uid {uid}, pid {}, on the home's files", std::process::id());
    let entry = Entry::new(AuditEvent::Operation, Some(facts::user_name(uid)), Some(&from));
    let entry = entry.about_operation(operation, &Redactor::default());
    files::create_private_dir(&directory(home))?;
    let name = format!("{:020}-{:.16}{EXTENSION}", host::now().millis(), Digest(host::random()));
    files::write_atomically(&directory(home).join(name), &serde_json::to_vec(&entry)?)
}

/// The waiting entries with their files, oldest first.
pub fn waiting(home: &Path) -> Vec<(PathBuf, Entry)> {
    let mut found = files::entries(&directory(home));
    found.retain(|(name, _)| name.ends_with(EXTENSION));
    found.sort();
    let mut entries = Vec::new();
    for (_, path) in found {
        match files::read_limited(&path, MIB).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)) {
            Ok(entry) => entries.push((path, entry)),
            Err(error) => tracing::warn!("cannot add {} to the audit log: {error}", path.display()),
        }
    }
    entries
}
