//! What a VMM is left with when root starts it.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::common::*;

fn proc(home: &Home, vm: &str) -> PathBuf {
    format!("/proc/{}", home.show(vm)["pid"]).into()
}

fn status(proc: &std::path::Path, key: &str) -> String {
    let status = std::fs::read_to_string(proc.join("status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix(key)).unwrap().trim().into()
}

#[test]
fn under_root_each_vmm_has_a_user_of_its_own_and_firecracker_a_jail_with_limits() {
    if !rustix::process::geteuid().is_root() {
        return skip_loudly("only root confines its VMMs");
    }
    let home = Home::new();
    home.ok(&["create", "a"]);
    if home.log().contains("VMMs run as root") {
        return skip_loudly("this container cannot confine a process");
    }
    assert!(home.ok(&["doctor"]).contains("boots a guest"));
    home.ok(&["fork", "a"]);
    let vmms = ["a", "a-1"].map(|vm| proc(&home, vm));
    let ids = BTreeSet::from_iter(vmms.iter().flat_map(|it| [status(it, "Uid:"), status(it, "Gid:")]));
    assert!(ids.len() == 2 && !ids.iter().any(|it| it.split('\t').any(|id| id == "0")), "{ids:?}");
    assert!(vmms.iter().all(|it| status(it, "CapPrm:") == "0000000000000000"));
    if backend() == "qemu" {
        return assert_eq!(status(&vmms[0], "Seccomp:"), "2");
    }

    let inside = |path: &str| vmms[1].join("root").join(path).exists();
    assert!(inside("disk") && inside("dev/kvm") && !inside("etc") && !inside("proc"));
    let is_writable = |path: &str| vmms[1].join("root").join(path).metadata().unwrap().mode() & 0o022 != 0;
    assert!(is_writable("disk") && ![".", "memory", "state", "base"].into_iter().any(is_writable));
    if !std::path::Path::new("/sys/fs/cgroup/cgroup.controllers").exists() {
        return skip_loudly("this host has no cgroup v2");
    }
    let membership = std::fs::read_to_string(vmms[1].join("cgroup")).unwrap();
    let group = PathBuf::from(membership.trim().replace("0::", "/sys/fs/cgroup"));
    let limits =
        ["memory.max", "cpu.max", "pids.max"].map(|it| std::fs::read_to_string(group.join(it)).unwrap());
    assert_eq!(limits.concat(), format!("{}\n200000 100000\n33\n", 640 * MIB));
    home.ok(&["hibernate", "a-1"]);
    assert!(!group.exists() && !home.files("vms").iter().any(|it| it.ends_with("firecracker")));
}
