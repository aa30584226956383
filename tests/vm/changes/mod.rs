//! Changing a VM without losing it, sharing data with it, and working in it.

mod commit;
mod main_command;
mod mounts;
mod reimage;
mod settings;
mod ssh;

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::Value;

use crate::common::*;

/// The audit log's entries for one verb.
fn audited(home: &Home, verb: &str) -> Vec<Value> {
    let log = home.ok(&["audit", "--json"]);
    let entries = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    entries.filter(|entry| entry["event"] == "operation" && entry["verb"] == verb).collect()
}

#[track_caller]
fn assert_says(said: &str, expected: &str) {
    assert!(said.contains(expected), "no {expected:?} in: {said}");
}

/// Imports, or replaces, an image of the built-in one's BusyBox and of these files.
fn import_busybox(home: &Home, name: &str, files: &[(&str, &str)]) {
    let root = tempfile::tempdir_in(home.scratch("")).unwrap();
    let bin = root.path().join("bin");
    std::fs::create_dir(&bin).unwrap();
    let program = home.scratch("busybox");
    if !program.exists() {
        home.ok(&["create", "donor"]);
        home.ok(&["cp", "donor:/bin/busybox", program.to_str().unwrap()]);
        home.ok(&["rm", "donor", "--purge", "--yes"]);
    }
    std::fs::copy(&program, bin.join("busybox")).unwrap();
    let applets = std::process::Command::new(&program).arg("--list").output().unwrap().stdout;
    for applet in String::from_utf8(applets).unwrap().lines().filter(|applet| *applet != "busybox") {
        std::os::unix::fs::symlink("busybox", bin.join(applet)).unwrap();
    }
    import_files(home, name, root.path(), files);
}

/// Writes the files into `root`, and imports that directory.
fn import_files(home: &Home, name: &str, root: &Path, files: &[(&str, &str)]) {
    for (path, contents) in files {
        let path = root.join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
    }
    std::fs::set_permissions(root, std::fs::Permissions::from_mode(0o755)).unwrap();
    home.ok(&["image", "import", name, root.to_str().unwrap(), "--replace"]);
}
