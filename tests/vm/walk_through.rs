//! The example that the README points to.

use crate::common::*;
use crate::stand_ins::path_with_torpor;

#[test]
fn the_hibernate_and_wake_example_runs() {
    let home = Home::new();
    let output =
        std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/hibernate-and-wake.sh"))
            .envs(home.environment())
            .env("PATH", path_with_torpor())
            .output()
            .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{printed}{}", String::from_utf8_lossy(&output.stderr));
    let answers: Vec<&str> = printed.lines().filter(|line| line.starts_with("process ")).collect();
    assert!(answers.len() == 3 && answers.iter().all(|answer| *answer == answers[0]), "{printed}");
    assert!(home.list(&["ls", "--removed"]).is_empty());
}
