//! The kernel's modules.

use super::debian::{self, sh_as};
use crate::common::*;

#[test]
fn modules_load_at_their_first_use_even_in_a_cold_fork() {
    let home = Home::new();
    home.ok(&["create", "a"]);
    home.ok(&["hibernate", "a", "--cold"]);
    home.ok(&["fork", "a"]);
    let loaded =
        || home.sh("a-1", "cut -d ' ' -f 1 /proc/modules | grep -xE 'fuse|loop|bridge|veth|dummy' | sort");
    assert_eq!(loaded(), "");

    home.sh("a-1", "truncate -s 4M disk; mke2fs -F disk; mount -o loop disk /mnt; echo text > /mnt/file");
    home.sh("a-1", "ip link add br0 type bridge; ip link add type veth; ip link set veth0 master br0");
    home.ok(&["exec", "a-1", "--user", "nobody", "--", "sh", "-ec", ": <> /dev/fuse <> /dev/net/tun"]);
    assert_eq!(loaded(), "bridge\nfuse\nloop\nveth");

    home.ok(&["exec", "a-1", "--", "modprobe", "-a", "overlay", "ext4", "nf-tables"]);
    home.ok(&["exec", "a-1", "--", "modprobe", "dummy", "numdummies=2"]);
    assert_eq!(home.sh("a-1", "cd /sys/class/net; echo dummy*"), "dummy0 dummy1");
    let unknown = home.run(&["exec", "a-1", "--", "modprobe", "nonesuch"]);
    let said = String::from_utf8_lossy(&unknown.stderr);
    assert!(unknown.status.code() == Some(1) && said.contains("there is no module nonesuch"), "{said}");
    // The modules arrive whole, with their signatures.
    assert_eq!(home.sh("a-1", "cat /sys/module/*/taint"), "");
}

#[test]
#[ignore = "slow: make test-debian"]
fn debians_own_tools_can_use_fuse_tap_devices_and_overlays() {
    let Some(home) = debian::home_with_vm(&[]) else { return };
    home.sh("a", "mkdir real view; bindfs --no-allow-other real view; echo text > view/file");
    home.ok(&["hibernate", "a"]);
    assert_eq!(home.sh("a", "cat view/file real/file; fusermount -u view"), "text\ntext");
    sh_as(&home, "root", "ip tuntap add tap0 mode tap; ip link set tap0 up");
    super::filesystems::check_overlay("/srv", |script| sh_as(&home, "root", script));
}
