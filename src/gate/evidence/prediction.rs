//! Compares what a run really changed with what its dry run changed.

use crate::model::{FileChange, FileChangeKind, FileChanges};

/// Marks what the dry run did not predict, and lists what only the dry run changed.
pub fn flag_unpredicted(real: &mut FileChanges, predicted: &FileChanges) {
    for file in &mut real.files {
        file.unpredicted = !includes(predicted, file);
    }
    for directory in &mut real.directories {
        directory.unpredicted = directory.count > count_under(predicted, &directory.path, directory.change);
    }
    // What could not be read may have happened all the same.
    if real.incomplete.is_none() {
        let absent = predicted.files.iter().filter(|file| !is_changed(real, &file.path, file.change));
        real.only_predicted = absent.map(|file| file.path.clone()).collect();
    }
}

fn includes(changes: &FileChanges, file: &FileChange) -> bool {
    match changes.files.iter().find(|other| other.path == file.path) {
        Some(other) => {
            other.change == file.change
                && other.losses == file.losses
                && other.permissions == file.permissions
        }
        None => file.losses.is_empty() && is_changed(changes, &file.path, file.change),
    }
}

fn is_changed(changes: &FileChanges, path: &str, change: FileChangeKind) -> bool {
    changes.files.iter().any(|file| file.path == path && file.change == change)
        || changes
            .directories
            .iter()
            .any(|directory| directory.change == change && path.starts_with(&directory.path))
}

fn count_under(changes: &FileChanges, directory: &str, change: FileChangeKind) -> u64 {
    let listed =
        changes.files.iter().filter(|file| file.change == change && file.path.starts_with(directory));
    let summed = changes.directories.iter().filter(|other| {
        other.change == change && (other.path.starts_with(directory) || directory.starts_with(&other.path))
    });
    listed.count() as u64 + summed.map(|other| other.count).sum::<u64>()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn changes(files: &[(&str, &str, &[&str])]) -> FileChanges {
        let files = files.iter().map(
            |(change, path, losses)| json!({"path": path, "change": change, "detail": "", "losses": losses}),
        );
        serde_json::from_value(json!({"files": Vec::from_iter(files), "unlisted": 0})).unwrap()
    }

    #[test]
    fn other_paths_other_kinds_of_change_and_other_losses_are_flagged() {
        let predicted =
            changes(&[("added", "/a", &[]), ("modified", "/b", &[]), ("modified", "/db", &["1 row"])]);
        let mut real = changes(&[
            ("added", "/a", &[]),
            ("deleted", "/b", &[]),
            ("added", "/c", &[]),
            ("modified", "/db", &["9 rows"]),
        ]);
        flag_unpredicted(&mut real, &predicted);
        assert_eq!(Vec::from_iter(real.files.iter().map(|file| file.unpredicted)), [false, true, true, true]);
        assert_eq!(real.only_predicted, ["/b"]);
    }
}
