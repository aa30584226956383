//! What is on the disk, and what a reboot keeps of it.

use std::io::{BufRead, BufReader, Write};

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

/// Mounts an overlay whose directories are all in `place`, changes it, and mounts it again.
pub fn check_overlay(place: &str, sh: impl Fn(&str) -> String) {
    let mount = "mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work merged";
    let script = format!(
        "mkdir -p {place}; cd {place}; mkdir lower upper work merged; echo old | tee lower/kept > lower/gone
        test ! -e upper/kept; {mount}; echo new >> merged/kept; rm merged/gone
        umount merged; {mount}; ls merged; cat upper/kept lower/kept"
    );
    assert_eq!(sh(&script), "kept\nold\nnew\nold", "in {place}");
}

#[test]
fn an_overlay_can_keep_its_upper_directory_anywhere_that_the_image_has_no_files() {
    let home = Home::new();
    home.ok(&["create", "a"]);
    for place in ["/", "/workspace/deep", "/tmp", "/var/lib/docker"] {
        check_overlay(place, |script| home.sh("a", script));
    }

    let mounts = home.sh("a", "mkdir /up /spare; cat /proc/mounts");
    for (options, cause) in [
        (
            "lowerdir=/lower,workdir=/spare,upperdir=/etc",
            "cannot use /etc as upperdir: it holds files of the image",
        ),
        ("lowerdir=/absent,upperdir=/up,workdir=/spare", "No such file"),
    ] {
        let said = home.sh("a", &format!("! mount -t overlay overlay -o {options} /mnt 2>&1"));
        assert!(said.contains(cause), "{said}");
        assert_eq!(home.sh("a", "cat /proc/mounts"), mounts);
    }
}

#[test]
fn a_guest_whose_disk_is_full_boots_and_can_make_room() {
    let home = Home::new();
    home.ok(&["create", "a", "--disk", "64MiB"]);
    // With `/tmp` gone, the boot has to make it anew.
    home.sh("a", "umount /tmp; rmdir /tmp; ! cat /dev/zero > fill; sync; ! cat /dev/zero >> fill");
    home.ok(&["reboot", "a"]);
    assert_eq!(home.sh("a", "rm fill; echo text > /tmp/file; cat /tmp/file"), "text");
}

#[test]
fn a_dry_run_sees_programs_in_the_directories_that_are_mounted_from_the_disk() {
    let home = Home::new();
    home.ok(&["create", "a"]);
    let programs = ["/tmp/job", "/var/lib/docker/job"];
    home.sh(
        "a",
        &format!("for job in {}; do echo '#!/bin/sh' > $job; chmod +x $job; done", programs.join(" ")),
    );
    let mut agent = home.spawn(&["exec", "a", "--", "torpor-guest", "files"]);
    let mut requests = agent.stdin.take().unwrap();
    let mut replies = BufReader::new(agent.stdout.take().unwrap()).lines();
    let mut ask = |request: &str| {
        writeln!(requests, "{request:?}").unwrap();
        serde_json::from_str::<serde_json::Value>(&replies.next().unwrap().unwrap()).unwrap()
    };
    assert_eq!([ask("mark"), ask("observe")], ["done", "done"]);
    // The module is loaded while every open is held up.
    home.sh("a", &format!("{}; : < /dev/fuse", programs.join("; ")));
    let observed = ask("observed")["observed"]["programs"].take();
    for program in programs {
        assert!(observed.as_array().unwrap().contains(&program.into()), "{observed}");
    }
    drop(requests);
    assert!(agent.wait().unwrap().success());
}
