//! What the suite itself promises: it leaves the developer's own fleet alone, and it hides no skip.
//!
//! These tests run this test program again, in an environment of their making.

use std::io::{ErrorKind, Write};
use std::os::unix::net::UnixListener;
use std::process::{Command, Stdio};

use crate::common::*;

fn this_program(test: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test]);
    command
}

/// Whether it succeeded, and both of its streams.
fn outcome(command: &mut Command) -> (bool, String) {
    let output = command.output().unwrap();
    (output.status.success(), String::from_utf8([output.stderr, output.stdout].concat()).unwrap())
}

#[test]
fn no_process_of_a_test_inherits_a_way_to_another_fleet() {
    if let Ok(decoy) = std::env::var("TORPOR_TEST_DECOY") {
        let (_, inherited) = outcome(Command::new("env").env_remove("TORPOR_TEST_DECOY"));
        assert!(!inherited.contains(&decoy), "the decoy is still named");
        // A command that a test forgot to give a home has none.
        assert!(!outcome(Command::new(TORPOR).arg("ls")).0);
        // With no file in its home, a script would read the user's configuration.
        let home = Home::new();
        std::fs::remove_file(home.path.join("config.toml")).unwrap();
        let (succeeded, said) =
            outcome(Command::new("sh").args(["-c", "\"$0\" ls", TORPOR]).envs(home.environment()));
        return assert!(succeeded, "{said}");
    }

    let decoy = tempfile::tempdir().unwrap();
    let path = |name: &str| decoy.path().join(name);
    let socket = UnixListener::bind(path("socket")).unwrap();
    socket.set_nonblocking(true).unwrap();
    std::fs::create_dir(path("torpor")).unwrap();
    std::fs::write(path("torpor/config.toml"), "not a configuration").unwrap();
    let mut child = this_program("harness::no_process_of_a_test_inherits_a_way_to_another_fleet");
    for name in
        ["TORPOR_TEST_DECOY", "TORPOR_HOME", "TORPOR_TOKEN", "TORPOR_URL", "XDG_CONFIG_HOME", "XDG_DATA_HOME"]
    {
        child.env(name, decoy.path());
    }
    for name in ["TORPOR_SOCKET", "NOTIFY_SOCKET", "AWS_ENDPOINT"] {
        child.env(name, path("socket"));
    }
    let (succeeded, said) = outcome(&mut child);
    assert!(succeeded && said.contains("1 passed"), "{said}");
    assert_eq!(socket.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(files_under(decoy.path()).len(), 2);
}

#[test]
fn a_skip_is_counted_and_printed_at_the_end_and_in_ci_it_fails() {
    // With no PATH, it cannot find systemd-analyze.
    let name = "service::unit::systemd_finds_no_fault_in_the_unit";
    let (succeeded, said) = outcome(this_program(name).env("PATH", "/nonexistent").env("CI", "true"));
    assert!(!succeeded && said.contains("no test may skip in CI"), "{said}");

    let (succeeded, said) = outcome(this_program(name).env("PATH", "/nonexistent").env_remove("CI"));
    assert!(succeeded, "{said}");
    let mut tally = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tally"));
    let mut tally = tally.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    tally.stdin.take().unwrap().write_all(said.as_bytes()).unwrap();
    let tallied = String::from_utf8(tally.wait_with_output().unwrap().stdout).unwrap();
    let end =
        format!("SKIPPED: {name}: systemd-analyze is not installed\ntotal: 0 passed, 0 failed, 1 skipped,");
    assert!(tallied.contains(&end), "{tallied}");
}
