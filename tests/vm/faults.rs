//! Full disks, damaged files and VMMs that die.

use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::process::Signal;

use crate::common::*;

fn flip(file: &Path, offset: u64) {
    let (file, mut byte) = (std::fs::OpenOptions::new().read(true).write(true).open(file).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[!byte[0]], offset).unwrap();
}

#[test]
fn too_little_disk_is_found_first_and_a_later_failure_leaves_the_guest_running() {
    let home = Home::with_config("[store]\nreserve = \"900TiB\"");
    let pid = home.json(&["create", "agent"])["pid"].clone();
    let keeper = home.start_keeper("agent");
    home.arm("capture.frozen", "crash");
    for verb in ["hibernate", "snapshot", "fork"] {
        let error = home.fails(&[verb, "agent"]);
        assert!(error.contains("the snapshot needs") && error.contains("still running"), "{error}");
    }
    assert!(home.fails(&["stop"]).contains("the snapshot needs"));
    assert!(home.is_armed("capture.frozen"), "the guest was stopped");

    home.configure("");
    home.kill_orchestrator();
    std::fs::remove_file(home.scratch("failpoints/capture.frozen")).unwrap();
    home.ok(&["snapshot", "agent"]);
    let mut lines = Vec::new();
    for (turn, point) in
        ["capture.frozen", "capture.paused", "capture.staged", "pack.written", "pack.named", "capture.stored"]
            .iter()
            .enumerate()
    {
        lines.push(*point);
        home.sh("agent", &format!("echo {point} | tee -a disk >> /tmp/memory; sync"));
        home.arm(point, "fail");
        let error = home.fails(&[["hibernate", "snapshot"][turn % 2], "agent"]);
        assert!(error.contains(point) && error.contains("still running and nothing was lost"), "{error}");
        assert_eq!((home.ask_keeper("agent"), &home.show("agent")["pid"]), (keeper.clone(), &pid));
    }
    // What changed before a failed capture is in the next good one.
    home.ok(&["hibernate", "agent", "--cold"]);
    assert_eq!(
        home.sh("agent", "echo 3 > /proc/sys/vm/drop_caches; cmp disk /tmp/memory; cat disk"),
        lines.join("\n")
    );
}

#[test]
fn damage_is_named_mended_where_a_copy_exists_and_never_restored_as_zeros() {
    // The guest is unpacked whole before it runs. `speed` has the test of damage that a pager meets.
    let home = Home::with_config("store.page_lazily_above = \"1GiB\"");
    home.ok(&["create", "agent"]);
    let keeper = home.start_keeper("agent");
    let warm = |part: &str| home.files("warm").into_iter().find(|file| file.ends_with(part)).unwrap();
    let largest_pack = || home.packs().into_iter().max_by_key(|pack| pack.metadata().unwrap().len()).unwrap();

    type Harm = fn(&Path);
    let harms: [(&str, Harm); 3] = [
        ("memory", |file| std::fs::remove_file(file).unwrap()),
        ("memory", |file| flip(file, 20 * MIB)),
        ("disk", |file| std::fs::File::create(file).map(drop).unwrap()),
    ];
    for (part, harm) in harms {
        home.ok(&["hibernate", "agent"]);
        let file = warm(part);
        harm(&file);
        assert_eq!(home.ask_keeper("agent"), keeper);
        assert!(home.log().contains(&format!("the warm file {}", file.display())), "{}", home.log());
    }

    home.ok(&["hibernate", "agent"]);
    home.ok(&["prune"]);
    let pack = largest_pack();
    flip(&pack, pack.metadata().unwrap().len() / 2);
    let report = home.json(&["verify"]);
    assert_eq!(report["problems"][0]["repaired"], true, "{report}");
    home.ok(&["hibernate", "agent", "--cold"]);
    home.ok(&["prune"]);
    assert_eq!(home.json(&["verify"])["problems"], serde_json::json!([]));

    let (pack, aside) = (largest_pack(), home.scratch("aside"));
    let (name, middle) = (pack.file_name().unwrap().to_str().unwrap(), pack.metadata().unwrap().len() / 2);
    std::fs::copy(&pack, &aside).unwrap();
    for is_missing in [false, true] {
        if is_missing {
            std::fs::remove_file(&pack).unwrap()
        } else {
            flip(&pack, middle)
        }
        let error = home.fails(&["restore", "agent"]);
        assert!(error.contains(name) && error.contains("still hibernated"), "{error}");
        let verify = home.run(&["verify"]);
        assert!(verify.status.code() == Some(1) && String::from_utf8_lossy(&verify.stdout).contains(name));
        assert_eq!((home.state("agent"), home.vmms()), ("hibernated".into(), vec![]));
    }
    std::fs::copy(&aside, &pack).unwrap();
    home.arm("wake.answered", "fail");
    assert!(home.fails(&["restore", "agent"]).contains("still hibernated"));
    assert!(home.vmms().is_empty());
    assert_eq!(home.ask_keeper("agent"), keeper);
}

#[test]
fn a_vm_whose_vmm_died_keeps_its_disk_and_can_be_rolled_back_or_booted() {
    let home = Home::new();
    home.ok(&["create", "agent"]);
    let keeper = home.start_keeper("agent");
    let snapshot = text(&home.json(&["snapshot", "agent"])["id"]);
    let vmm = || home.show("agent")["pid"].as_u64().unwrap();

    home.sh("agent", "echo after the snapshot > note; sync");
    kill(vmm());
    eventually("it is seen to have failed", || home.state("agent") == "failed");
    assert!(text(&home.show("agent")["reason"]).contains("signal 9"));
    let error = home.fails(&["exec", "agent", "--", "true"]);
    assert!(error.contains("it has failed") && error.contains("torpor reboot agent"), "{error}");

    home.arm("disk.stored", "crash");
    assert!(!home.run(&["restore", "agent", "--snapshot", &snapshot]).status.success());
    home.ok(&["restore", "agent", "--snapshot", &snapshot]);
    assert_eq!((home.ask_keeper("agent"), home.sh("agent", "ls")), (keeper, "".into()));
    let disk = home.list(&["snapshots"]).into_iter().find(|it| it["depth"] == "disk").unwrap();
    home.ok(&["reboot", "agent", "--snapshot", &text(&disk["id"])]);
    assert_eq!(home.sh("agent", "cat note; echo unseen >> note; sync"), "after the snapshot");

    let pid = vmm();
    home.kill_orchestrator();
    kill(pid);
    assert!(text(&home.show("agent")["reason"]).contains("while no orchestrator ran"));
    home.ok(&["reboot", "agent"]);
    assert_eq!(home.sh("agent", "cat note"), "after the snapshot\nunseen");

    home.run(&["exec", "agent", "--", "sh", "-c", "echo c > /proc/sysrq-trigger"]);
    eventually("a kernel panic is seen", || home.state("agent") == "failed");
    assert!(text(&home.show("agent")["reason"]).contains("Kernel panic"), "{}", home.show("agent"));
    assert!(home.vmms().is_empty());
}

#[test]
fn a_vmm_that_hangs_gives_an_error_and_loses_nothing() {
    let home = Home::new();
    let pid = home.json(&["create", "agent"])["pid"].as_u64().unwrap();
    let keeper = home.start_keeper("agent");
    home.kill_orchestrator();
    signal(pid, Signal::STOP);
    home.configure("[timeouts]\nguest = \"500ms\"");
    assert_eq!(home.state("agent"), "running");
    assert!(home.fails(&["hibernate", "agent"]).contains("did not answer"));

    home.kill_orchestrator();
    signal(pid, Signal::CONT);
    home.configure("");
    assert_eq!(home.ask_keeper("agent"), keeper);
}
