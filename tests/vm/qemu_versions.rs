//! A host's QEMU is upgraded under its VMs. `make test-qemu-versions` fetches each version, and names them
//! in `TORPOR_TEST_QEMU_VERSIONS`.

use crate::common::*;
use crate::stand_ins::path_with;

#[test]
#[ignore = "needs several versions of QEMU; make test-qemu-versions runs it"]
fn one_vm_lives_through_every_version_of_qemu_in_turn() {
    let versions =
        std::env::var("TORPOR_TEST_QEMU_VERSIONS").expect("run this through make test-qemu-versions");
    let mut home = Home::new();
    let mut keeper = None;
    let mut history = Vec::new();
    for version in versions.split(' ') {
        let programs = target_directory().join(format!("qemu/{version}/bin"));
        home.env = vec![("PATH".into(), path_with(&programs))];
        let keeper = keeper.get_or_insert_with(|| {
            home.ok(&["create", "agent"]);
            home.start_keeper("agent")
        });

        // After the first round, this wakes what the version before captured.
        assert_eq!(&home.ask_keeper("agent"), keeper, "on QEMU {version}");
        let mapped = std::fs::read_to_string(format!("/proc/{}/maps", home.show("agent")["pid"])).unwrap();
        assert!(mapped.contains(&format!("/qemu/{version}/tree/")), "it does not run on QEMU {version}");
        history.push(version);
        home.sh("agent", &format!("echo {version} | tee -a on-disk >> /tmp/in-memory"));

        home.ok(&["hibernate", "agent", "--cold"]);
        for file in ["on-disk", "/tmp/in-memory"] {
            let read = format!("sync; echo 3 > /proc/sys/vm/drop_caches; cat {file}");
            assert_eq!(home.sh("agent", &read), history.join("\n"));
        }
        home.ok(&["stop"]);
        eventually("the orchestrator has ended", || home.processes().is_empty());
    }
    assert!(history.len() > 1);
    assert_eq!(home.json(&["verify"])["problems"], serde_json::json!([]));
}
