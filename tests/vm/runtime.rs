//! VMMs on hosts that are short of descriptors, or whose programs and devices are not as expected.

use std::process::{Command, Stdio};

use crate::common::*;

#[test]
fn a_restart_that_runs_out_of_descriptors_leaves_a_running_vm_untouched() {
    let home = Home::new();
    let ports: Vec<String> = (8000..8064).map(|port| format!("--publish=0:{port}")).collect();
    let mut create = vec!["create", "agent"];
    create.extend(ports.iter().map(String::as_str));
    let pid = home.json(&create)["pid"].as_u64().unwrap();
    let keeper = home.start_keeper("agent");
    let socket = home.path.join("torpor.sock");
    home.kill_orchestrator();

    // Each limit is reached at another point of the start, which may fail or may go on without some ports.
    for limit in (12..=24).chain([64]) {
        let _ = std::fs::remove_file(&socket);
        let mut starved = Command::new("sh")
            .args(["-c", &format!("ulimit -n {limit}; exec \"$0\" serve"), TORPOR])
            .envs(home.environment())
            .stdin(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        eventually("the start ends or is complete", || {
            starved.try_wait().unwrap().is_some() || socket.exists()
        });
        starved.kill().unwrap();
        starved.wait().unwrap();
        assert!(home.vmms().contains(&pid), "the VMM was ended under a limit of {limit}");
    }

    let vm = home.show("agent");
    assert_eq!((text(&vm["state"]), vm["pid"].as_u64()), ("running".into(), Some(pid)));
    assert_eq!(home.ask_keeper("agent"), keeper);
}
