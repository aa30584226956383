//! Ties an approval to files, and finds those that are no longer as they were.

use super::changes::Pair;
use super::reading::{DIGESTS, fingerprint, is_directory, read_files};
use crate::gate::records::{Binding, Job};
use crate::guest::{FileKind, Find, Found, Guest};
use crate::model::{Result, text};

const NAMED: usize = 3;
const LONGEST_NAME: usize = 200;
/// Every fork has its own of these, so they would always seem to have changed.
const PER_VM_FILES: [&str; 3] = ["/etc/hostname", "/etc/hosts", "/etc/machine-id"];
const TORPORS_DIRECTORIES: [&str; 2] = ["/run/torpor/", "/.torpor/"];

pub fn bind(path: &str, find: Find, found: Option<&Found>) -> Binding {
    let fingerprint = fingerprint(found, false);
    Binding { path: path.into(), find, fingerprint, after_action: None, with_entries: false }
}

pub fn paths_of(bindings: &[Binding]) -> Vec<(String, Find)> {
    bindings.iter().map(|binding| (binding.path.clone(), binding.find)).collect()
}

pub fn is_torpors_own(path: &str) -> bool {
    TORPORS_DIRECTORIES.iter().any(|directory| path.starts_with(directory))
}

/// Ties the approval to a file that the dry run changed, as it was before.
pub fn bind_changed(pair: &Pair) -> Option<Binding> {
    if !pair.differs() || PER_VM_FILES.contains(&pair.path.as_str()) || is_torpors_own(&pair.path) {
        return None;
    }
    let with_entries = !pair.after.as_ref().is_some_and(is_directory);
    let fingerprint = fingerprint(pair.before.as_ref(), with_entries);
    Some(Binding {
        path: pair.path.clone(),
        find: Find::Exact,
        fingerprint,
        after_action: None,
        with_entries,
    })
}

/// Whether the dry run changed a log, or only added to a file. Other processes may do so all the time,
/// and would then void the approval for ever.
pub fn is_like_a_log(pair: &Pair) -> bool {
    let content = |found: &Option<Found>| {
        found
            .as_ref()
            .filter(|found| found.entry.kind == FileKind::File)
            .and_then(|file| file.content.clone())
    };
    let was_appended_to = content(&pair.before).zip(content(&pair.after));
    pair.path.ends_with(".log")
        || was_appended_to
            .is_some_and(|(before, after)| after.len() > before.len() && after.starts_with(&before))
}

/// The bound files that are no longer as they were.
pub async fn changed_files(guest: &Guest, job: &Job, bindings: &[Binding]) -> Result<Vec<String>> {
    if bindings.is_empty() {
        return Ok(Vec::new());
    }
    let mut files = guest.files(job.subject.cwd()).await?;
    let found = read_files(&mut files, &paths_of(bindings), DIGESTS).await?;
    let mut changed = Vec::new();
    for (binding, found) in bindings.iter().zip(found) {
        let now = fingerprint(found.as_ref(), binding.with_entries);
        if now != binding.fingerprint && (now.is_none() || now != binding.after_action) {
            changed.push(found.map_or(binding.path.clone(), |found| found.entry.path));
        }
    }
    changed.sort();
    changed.dedup();
    Ok(changed)
}

/// Names the first few paths, as in `/a, /b, /c and 2 more`.
pub fn name_a_few(paths: &[String]) -> String {
    let named =
        Vec::from_iter(paths.iter().take(NAMED).map(|path| text::shorten(path, LONGEST_NAME))).join(", ");
    if paths.len() <= NAMED { named } else { format!("{named} and {} more", paths.len() - NAMED) }
}
