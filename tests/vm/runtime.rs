//! VMMs on hosts that are short of descriptors, or whose programs and devices are not as expected.

use std::process::{Command, Stdio};

use crate::common::*;
use crate::stand_ins::shadow;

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

/// What `doctor` prints when it finds that no VM can be created.
#[track_caller]
fn failed_diagnosis(home: &Home) -> String {
    let doctor = home.run(&["doctor"]);
    let diagnosis = String::from_utf8_lossy(&doctor.stdout).into_owned();
    assert_eq!(doctor.status.code(), Some(1), "{diagnosis}");
    diagnosis
}

#[test]
fn a_vmm_that_is_too_old_is_refused_with_the_version_needed() {
    let mut home = Home::new();
    let (program, banner, needed) = match backend().as_str() {
        "firecracker" => ("firecracker", "Firecracker v1.12.1", "needs 1.13 or later"),
        _ => ("qemu-system-x86_64", "QEMU emulator version 6.2.0 (Debian 1:6.2)", "needs 7.1 or later"),
    };
    shadow(&mut home, program, &format!("echo '{banner}'"));
    for refusal in [home.fails(&["create", "agent"]), home.fails(&["setup"]), failed_diagnosis(&home)] {
        assert!(refusal.contains(needed), "{refusal}");
    }
    assert!(home.list(&["ls"]).is_empty());
}

#[test]
fn setup_and_doctor_refuse_a_qemu_that_boots_guests_and_cannot_restore_them() {
    if backend() != "qemu" {
        return not_for_this_backend("it shadows QEMU");
    }
    let mut home = Home::new();
    let script = r#"case "$*" in *-incoming*) echo 'no migrations here' >&2; exit 1 ;; esac
        PATH=${PATH#*:} exec qemu-system-x86_64 "$@""#;
    shadow(&mut home, "qemu-system-x86_64", script);
    for refusal in [home.fails(&["setup"]), failed_diagnosis(&home)] {
        assert!(refusal.contains("cannot restore it") && refusal.contains("no migrations here"), "{refusal}");
    }
}

#[test]
fn a_new_qemu_guest_has_no_mergeable_memory_performance_counters_or_nested_virtualisation() {
    if backend() != "qemu" {
        return not_for_this_backend("these are QEMU's defaults");
    }
    let home = Home::new();
    let pid = home.json(&["create", "agent"])["pid"].clone();
    let mappings = std::fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap();
    let mut of_memory = mappings.lines().skip_while(|line| !line.ends_with("/memory"));
    let flags = of_memory.find(|line| line.starts_with("VmFlags:")).unwrap();
    assert!(!flags.split(' ').any(|flag| flag == "mg"), "{flags}");

    // An emulated processor is not the host's, and whatever it offers is QEMU's own code.
    if home.show("agent")["accelerator"] == "kvm" {
        let features = home.sh("agent", "grep -m 1 ^flags /proc/cpuinfo");
        let hidden = ["vmx", "svm", "arch_perfmon"];
        assert!(!features.split(' ').any(|feature| hidden.contains(&feature)), "{features}");
    }
}

#[test]
fn doctor_names_a_closed_userfaultfd_and_a_missing_cgroup2_mount() {
    if backend() != "firecracker" {
        return not_for_this_backend("only Firecracker pages lazily and has a jailer");
    }
    if !rustix::process::geteuid().is_root() || !std::path::Path::new("/dev/userfaultfd").exists() {
        return skip_loudly("it needs root and /dev/userfaultfd");
    }
    let mut home = Home::new();
    // With an empty cache, `doctor` boots nothing.
    home.cache = home.scratch("cache");
    // The change is made in a mount namespace that ends with the command.
    let diagnose_after = |change: &str| {
        let mut doctor = Command::new("unshare");
        doctor.args(["--mount", "sh", "-ec", &format!("{change}; exec \"$0\" doctor"), TORPOR]);
        String::from_utf8(doctor.envs(home.environment()).output().unwrap().stdout).unwrap()
    };
    let cases = [
        ("true", "runs while its memory is unpacked"),
        ("mount -o bind,nodev /dev/userfaultfd /dev/userfaultfd", "/dev/userfaultfd is closed"),
        ("umount -a -l -t cgroup2", "the jailer needs cgroup v2"),
    ];
    for (change, expected) in cases {
        let diagnosis = diagnose_after(change);
        assert!(diagnosis.contains(expected), "after {change}: {diagnosis}");
    }
}
