//! `--mount`.

use serde_json::json;

use super::*;

fn import_data(home: &Home, name: &str, contents: &str) {
    let root = tempfile::tempdir_in(home.scratch("")).unwrap();
    import_files(home, name, root.path(), &[("in/file", contents)]);
}

/// Reads from the disk, and not from what the guest remembers of it.
#[track_caller]
fn read_afresh(home: &Home, vm: &str, files: &str) -> String {
    home.sh(vm, &format!("echo 3 > /proc/sys/vm/drop_caches; cat {files}"))
}

fn kept_images(home: &Home) -> usize {
    home.files("artifacts").iter().filter(|file| file.ends_with("base.squashfs")).count()
}

#[test]
fn a_mount_is_stored_once_and_follows_its_vm_through_sleep_fork_archive_and_adopt() {
    let archive = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let config = format!("[archive]\nurl = {:?}\n", archive.path());
    let home = Home::with_config(&config);
    import_data(&home, "data", "first");
    let shown =
        home.json(&["create", "a", "--mount", "data:/srv/my data/", "--run", "cat '/srv/my data/in/file'"]);
    assert_eq!(shown["mounts"], json!([{ "image": "data", "path": "/srv/my data" }]));
    let file = "'/srv/my data/in/file'";
    assert_eq!(
        home.sh("a", "cd '/srv/my data'; ls -A; touch new 2>&1 || true"),
        "in\ntouch: new: Read-only file system"
    );
    eventually("the main command saw it", || home.ok(&["logs", "a"]).contains("first"));

    // The second starts from the first one's template, and the third from one without mounts.
    home.ok(&["create", "b", "--mount", "data:/srv/my data"]);
    home.ok(&["create", "plain"]);
    assert_eq!(read_afresh(&home, "b", file), "first");
    assert_eq!(home.sh("plain", "echo $(ls /sys/block | grep vd)"), "vda vdb");
    assert_eq!(kept_images(&home), 2);

    // Each wakes in a process that waited for its own kind of machine.
    import_data(&home, "data", "second");
    home.ok(&["hibernate", "a", "plain"]);
    eventually("two processes wait", || home.json(&["status"])["pool"]["processes"] == 2);
    home.ok(&["restore", "plain"]);
    assert_eq!(read_afresh(&home, "a", file), "first");
    assert_says(&home.ok(&["show", "a"]), "has been replaced");
    home.ok(&["fork", "a", "--as", "child"]);
    assert_eq!(read_afresh(&home, "child", file), "first");
    assert_says(&home.fails(&["image", "rm", "data"]), "it is used by a, b, child");

    home.ok(&["hibernate", "child", "--archive"]);
    let other = Home::with_config(&config);
    other.ok(&["adopt", "child"]);
    assert_eq!(read_afresh(&other, "child", file), "first");
    other.ok(&["reboot", "child"]);
    assert_eq!(read_afresh(&other, "child", file), "first");
}

#[test]
fn a_reboot_changes_mounts_up_to_the_limit_and_a_bad_one_leaves_the_vm_as_it_was() {
    let home = Home::new();
    let mounts = Vec::from_iter((1..=9).map(|number| format!("--mount=d{number}:/mnt/{number}")));
    let mounts = Vec::from_iter(mounts.iter().map(String::as_str));
    for number in 1..=9 {
        import_data(&home, &format!("d{number}"), &number.to_string());
    }
    home.ok(&["create", "a"]);
    let keeper = home.start_keeper("a");
    for (flags, cause) in [
        (&["--mount=d1:/"][..], "a guest needs that directory"),
        (&["--mount=d1:/proc"], "/proc belongs to"),
        (&["--mount=d1:/a", "--mount=d2:/a/b"], "overlap"),
        (&["--mount=absent:/data"], "there is no image named absent"),
        (&["--mount=d1:/var/run/x"], "/var/run is a symbolic link"),
        (&mounts, "at most 8 mounts"),
    ] {
        assert_says(&home.fails(&[&["reboot", "a"], flags].concat()), cause);
        assert_says(&home.fails(&[&["create", "b"], flags].concat()), cause);
    }
    assert_says(&home.fails(&["reboot", "a", "--unmount", "/data"]), "it has no mount on");
    assert_eq!((home.ask_keeper("a"), home.list(&["ls"]).len()), (keeper, 1));

    home.ok(&[&["reboot", "a"], &mounts[..8]].concat());
    home.ok(&["hibernate", "a", "--cold"]);
    assert_eq!(read_afresh(&home, "a", "/mnt/*/in/file"), "12345678");
    home.ok(&["reboot", "a", "--unmount", "/mnt/1/", "--mount", "d9:/mnt/2"]);
    assert_eq!(read_afresh(&home, "a", "/mnt/*/in/file"), "9345678");

    let snapshot = text(&home.show("a")["snapshot"]);
    assert_says(&home.fails(&["image", "rm", "d1"]), &format!("the snapshot {snapshot} of a"));
    home.ok(&["restore", "a", "--snapshot", &snapshot]);
    assert_eq!(read_afresh(&home, "a", "/mnt/*/in/file"), "12345678");
    home.ok(&["rm", "a", "--purge", "--yes"]);
    home.ok(&["image", "rm", "d1"]);
    eventually("the home lets go of the images", || kept_images(&home) == 0);
}
