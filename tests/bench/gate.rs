//! What the gate adds to an action.

use crate::common::*;
use crate::contest::{contest, runs, timed};
use crate::{Target, report};

const DIRECTORIES: usize = 500;
const FILES_IN_DIRECTORY: usize = 100;

/// Fills a workspace with small files from one archive, because starting processes in a guest is slow.
fn fill_workspace(home: &Home, vm: &str) {
    let path = home.scratch("files.tar");
    let mut archive = tar::Builder::new(std::io::BufWriter::new(std::fs::File::create(&path).unwrap()));
    for number in 0..DIRECTORIES * FILES_IN_DIRECTORY {
        let content = format!("file {number}\n");
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        let name = format!("directory-{}/file-{number}", number / FILES_IN_DIRECTORY);
        archive.append_data(&mut header, name, content.as_bytes()).unwrap();
    }
    drop(archive);
    let mut untar = home.command(&["exec", vm, "--", "sh", "-ec", "tar x; sync"]);
    assert!(untar.stdin(std::fs::File::open(path).unwrap()).status().unwrap().success());
}

#[test]
#[ignore = "a benchmark"]
fn medium_action_in_a_large_workspace() {
    let homes = [Home::new(), Home::new()];
    for home in &homes {
        home.ok(&["create", "a"]);
    }
    fill_workspace(&homes[1], "a");
    let [mut empty, mut large] = homes.each_ref().map(|home| {
        move || {
            timed(|| {
                let action = home.json(&["act", "a", "--", "echo x >> note"]);
                assert_eq!(action["changes"]["files"][0]["path"], "/workspace/note", "{action:#}");
            })
        }
    });
    empty();
    report("the first medium action in a workspace of 50,000 files", large(), "ms", Target::None);
    let [empty, large] = contest(
        "Medium action",
        runs(15, 5),
        [("Torpor, in an empty workspace", &mut empty), ("Torpor, among 50,000 files", &mut large)],
    );
    report(
        "a medium action among 50,000 files / in an empty workspace",
        large / empty,
        "",
        Target::AtMost(2.0),
    );
}
