//! What is on the disk, and what a reboot keeps of it.

use crate::common::*;

#[test]
fn tmp_is_on_the_disk_and_is_the_only_part_of_it_that_a_reboot_empties() {
    let home = Home::new();
    home.ok(&["create", "a"]);
    home.sh("a", "dd if=/dev/zero of=/tmp/large bs=1M count=200 2>&1");
    assert_eq!(home.sh("a", "stat -c '%s' /tmp/large; stat -c %a /tmp"), format!("{}\n1777", 200 * MIB));

    // The second file is written as it was before that directory had a mount of its own.
    home.sh(
        "a",
        "echo 1 > /var/lib/docker/new; umount /var/lib/containerd; echo 2 > /var/lib/containerd/old",
    );
    home.ok(&["reboot", "a"]);
    assert_eq!(home.sh("a", "ls -A /tmp; cat /var/lib/docker/new /var/lib/containerd/old"), "1\n2");
    let mounts = home.sh("a", "awk '$3 == \"ext4\" { print $2 }' /proc/mounts");
    assert_eq!(mounts, "/tmp\n/var/lib/docker\n/var/lib/containerd\n/var/lib/containers/storage");
}
