//! The whole life of a coding agent in a real Debian image, as `examples/coding-agent` tells it.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::common::*;
use crate::stand_ins::path_with_torpor;

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/coding-agent");

/// Built once, and kept in the tests' cache.
pub fn debian_rootfs() -> Option<PathBuf> {
    if let Some(given) = std::env::var_os("TORPOR_TEST_ROOTFS") {
        return Some(given.into());
    }
    let kept = cache().join("test-debian-rootfs.tar");
    if !kept.exists() {
        Command::new("mmdebstrap").arg("--version").output().ok()?;
        std::fs::create_dir_all(cache()).unwrap();
        let built = Command::new(Path::new(EXAMPLE).join("make-rootfs.sh")).arg(&kept).output().unwrap();
        assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    }
    Some(kept)
}

#[test]
fn a_debian_agent_clones_sleeps_wakes_on_a_request_and_races_to_the_one_fix() {
    let Some(rootfs) = debian_rootfs() else {
        return skip_loudly("the Debian image needs mmdebstrap, or TORPOR_TEST_ROOTFS");
    };
    let home = Home::new();
    let output = Command::new(Path::new(EXAMPLE).join("run.sh"))
        .args([&rootfs, &home.path])
        .envs(home.environment())
        .env("PATH", path_with_torpor())
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{printed}{}", String::from_utf8_lossy(&output.stderr));

    let answers: Vec<Vec<&str>> = printed
        .lines()
        .filter(|line| line.starts_with("visit "))
        .map(|it| it.split(", ").collect())
        .collect();
    let [before, after] = &answers[..] else { panic!("{printed}") };
    assert_eq!([before[0], before[2]], ["visit 1", "token monday"]);
    assert_eq!([after[0], after[1], after[2]], ["visit 2", before[1], "token tuesday"]);
    let lines: Vec<String> =
        printed.lines().map(|it| Vec::from_iter(it.split_whitespace()).join(" ")).collect();
    for expected in
        ["state hibernated", "woken by connection", "+ return (ordered[middle] + ordered[~middle]) / 2"]
    {
        assert!(lines.iter().any(|line| line == expected), "no {expected:?} in {printed}");
    }
    let names: Vec<String> = home.list(&["ls", "--removed"]).iter().map(|vm| text(&vm["name"])).collect();
    assert_eq!(names, ["coder", "coder-4"]);
    assert_eq!(home.sh("coder", "git -C app status --short"), "");
}
