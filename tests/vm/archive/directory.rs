//! With a directory for an archive, whose objects a test can count and damage.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde_json::json;

use super::*;

struct Place(tempfile::TempDir);

impl Place {
    fn new() -> Self {
        Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    fn config(&self, more: &str) -> String {
        format!("[archive]\nurl = {:?}\npoll = \"1s\"\n{more}\n", self.0.path())
    }

    fn host(&self, more: &str) -> Home {
        Home::with_config(&self.config(more))
    }

    fn objects(&self, extension: &str) -> BTreeSet<PathBuf> {
        files_under(self.0.path())
            .into_iter()
            .filter(|it| it.extension().is_some_and(|it| it == extension))
            .collect()
    }

    fn pack_bytes(&self) -> u64 {
        self.objects("pack").iter().filter_map(|it| it.metadata().ok()).map(|it| it.len()).sum()
    }
}

/// Flips a bit, or flips it back.
fn damage(file: &std::path::Path) {
    let mut bytes = std::fs::read(file).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(file, bytes).unwrap();
}

#[test]
fn an_archived_vm_costs_this_host_nothing_and_survives_crashes_and_damage_on_the_way() {
    let (place, home) = (Place::new(), Home::new());
    let whole = start_agent(&home, &[]);
    assert!(home.fails(&["hibernate", "a", "--archive"]).contains("set archive.url"));
    if !has("own-kernel") {
        // Without a kernel it has too little memory to fill two packs.
        home.sh("a", "head -c 20000000 /dev/urandom > /dev/shm/filler");
    }
    assert_eq!(home.state("a"), "running");
    home.configure(&place.config(""));
    home.ok(&["reload"]);
    let snapshot = text(&home.json(&["snapshot", "a"])["id"]);

    // An upload that is cut off goes on where it stopped, and does not trust what has gone bad since.
    home.arm("archive.packed", "crash");
    home.fails(&["hibernate", "a", "--archive"]);
    let packs = place.objects("pack");
    home.arm("archive.written", "crash");
    home.fails(&["hibernate", "a", "--archive"]);
    assert!(packs.len() > 1 && !home.is_armed("archive.written"), "{packs:?}");
    assert_eq!(place.objects("pack"), packs);
    assert_ne!(home.show("a")["tier"], "archive");
    [packs.first().unwrap(), place.objects("piece").first().unwrap()].into_iter().for_each(|it| damage(it));
    home.arm("archive.left", "crash");
    home.fails(&["hibernate", "a", "--archive"]);
    eventually("it is at rest", || entry(&home, "a")["is_at_rest"] == true && holds_no_data(&home));
    let vm = home.show("a");
    assert_eq!(
        (&vm["state"], &vm["tier"], &vm["stored_bytes"]),
        (&json!("hibernated"), &json!("archive"), &json!(0))
    );
    assert_eq!(home.json(&["verify"])["problems"], json!([]));

    // Damage in the archive is named, and a wake can be tried again.
    let pack = place.objects("pack").into_iter().find(|it| !packs.contains(it)).unwrap();
    let pack_name = pack.file_name().unwrap().to_str().unwrap();
    damage(&pack);
    assert!(home.fails(&["restore", "a"]).contains(pack_name));
    damage(&pack);
    std::fs::rename(&pack, home.scratch("aside")).unwrap();
    assert!(String::from_utf8(home.run(&["verify"]).stdout).unwrap().contains(pack_name));
    std::fs::rename(home.scratch("aside"), &pack).unwrap();
    home.arm("archive.claimed", "crash");
    home.fails(&["restore", "a"]);
    let wake = &home.list(&["restore", "a"])[0];
    assert_eq!((&wake["conditions"]["tier"], &wake["temperature"]), (&json!("archive"), &json!("cold")));
    assert_eq!(contents(&home, "a"), whole);

    // A share that is no longer mounted is not taken for an empty archive.
    let mounted = place.0.path().with_extension("mounted");
    std::fs::rename(place.0.path(), &mounted).unwrap();
    std::fs::create_dir(place.0.path()).unwrap();
    assert!(home.fails(&["hibernate", "a", "--archive"]).contains("mount it again"));
    home.kill_orchestrator();
    assert!(home.fails(&["hibernate", "a", "--archive"]).contains("mount it again"));
    std::fs::rename(mounted, place.0.path()).unwrap();

    // A second visit and a fork add only what differs. Every snapshot comes back.
    let before = place.pack_bytes();
    home.sh("a", "echo more > work2");
    home.ok(&["fork", "a", "--hibernated"]);
    home.ok(&["hibernate", "a", "a-1", "--archive"]);
    assert!(place.pack_bytes() < before + before / 2, "{before} grew to {}", place.pack_bytes());
    home.ok(&["restore", "a", "--snapshot", &snapshot]);
    assert_eq!(contents(&home, "a"), whole);
    home.ok(&["rm", "a", "--purge", "--yes"]);
    eventually("its entry is gone", || home.list(&["adopt"]).len() == 1);
    home.ok(&["fork", "a-1"]);
    assert_eq!(home.sh("a-1-1", "cat work2"), "more");
    home.ok(&["rm", "a-1", "a-1-1", "--purge", "--yes"]);
    eventually("the archive is empty", || files_under(place.0.path()).len() == 1);
}

#[test]
fn another_host_takes_over_a_mirrored_vm_whose_host_is_lost_and_then_owns_it_alone() {
    let place = Place::new();
    let keys = tempfile::tempdir().unwrap();
    let key = |name: &str, secret: &str| {
        std::fs::write(keys.path().join(name), secret).unwrap();
        format!("encryption_key_file = {:?}", keys.path().join(name))
    };
    let secret = "Zm9ydHktZm91ciBjaGFyYWN0ZXJzIG9mIHNlY3JldCE=";
    let first = place.host(&format!("mirror = true\n{}", key("unix", &format!("{secret}\n"))));
    let root = first.scratch("root");
    first.ok(&["create", "donor"]);
    std::fs::create_dir(&root).unwrap();
    first.ok(&["cp", "donor:/bin", root.to_str().unwrap()]);
    first.ok(&["rm", "donor", "--purge", "--yes"]);
    first.ok(&["image", "import", "tools", root.to_str().unwrap()]);
    let flags = ["--image", "tools", "--retain", "90d", "--label", "team=confidential"];
    let whole = start_agent(&first, &flags);
    assert_eq!(first.show("a")["last_safe_at"], json!(null));
    // Checkpoints that come faster than the host can take them would leave it no time to upload one.
    first.ok(&["set", "a", "--checkpoint-every", &format!("{}s", 2 * slowness() * slowness())]);
    eventually("a timed checkpoint is mirrored", || first.show("a")["last_safe_at"].is_string());
    first.ok(&["set", "a", "--checkpoint-every", "never"]);
    assert!(first.show("a")["state"] == "running" && !first.packs().is_empty());
    first.kill_orchestrator();
    for object in files_under(place.0.path()) {
        let bytes = std::fs::read(object).unwrap();
        let shows =
            |plain: &[u8]| bytes[..bytes.len().min(1 << 16)].windows(plain.len()).any(|it| it == plain);
        assert!(!shows(b"confidential") && !shows(b"torpor pack") && !shows(b"hsqs"));
    }

    let second = place.host("");
    assert!(second.fails(&["adopt"]).contains("set archive.encryption_key_file"));
    for (config, refusal) in
        [(key("other", &"x".repeat(32)), "another key"), (key("short", "hunter2"), "shorter")]
    {
        second.configure(&place.config(&config));
        second.ok(&["reload"]);
        assert!(second.fails(&["adopt"]).contains(refusal));
    }
    second.configure(&place.config(&key("windows", &format!("\u{feff}{secret}\r\n"))));
    second.ok(&["reload"]);
    assert!(second.ok(&["adopt"]).contains("a copy"));
    assert!(second.fails(&["adopt", "a"]).contains("--yes"));
    assert!(second.fails(&["adopt", "nobody", "--yes"]).contains("no such VM"));
    second.arm("adopt.claimed", "crash");
    second.fails(&["adopt", "a", "--yes"]);
    assert!(second.list(&["ls"]).is_empty());
    let vm = second.json(&["adopt", "a", "--yes", "--as", "b"]);
    assert_eq!(
        (&vm["state"], &vm["retain"], &vm["labels"]["team"]),
        (&json!("hibernated"), &json!("90d"), &json!("confidential"))
    );
    assert_eq!(contents(&second, "b"), whole);
    assert_eq!(second.list(&["image", "ls"])[1]["name"], "tools");
    assert!(second.fails(&["adopt", text(&vm["id"]).as_str()]).contains("already"));

    // The first host was only cut off. It gives the VM up, and keeps what it had.
    eventually("it learns of the adoption", || {
        first.show("a")["adopted_by"].is_string() && first.state("a") == "hibernated"
    });
    assert!(first.fails(&["exec", "a", "--", "true"]).contains("has adopted it"));
    first.ok(&["fork", "a"]);
    assert_eq!(contents(&first, "a-1"), whole);
    first.ok(&["rm", "a", "a-1", "--purge", "--yes"]);

    // The age rule moves it, to a shelf that owes the first host nothing.
    second.configure(&place.config(&format!("after = \"1s\"\n{}", key("unix", secret))));
    second.ok(&["reload"]);
    second.ok(&["hibernate", "b"]);
    eventually("it is moved", || second.show("b")["tier"] == "archive" && holds_no_data(&second));
    assert_eq!(contents(&second, "b"), whole);
}

#[test]
fn a_waiting_action_moves_with_its_input_and_runs_on_the_new_host_alone() {
    let place = Place::new();
    let (first, second) = (place.host(""), place.host(""));
    first.ok(&["create", "a", "--memory", "128MiB"]);
    let ask = ["--json", "act", "a", "--risk", "high", "--no-wait", "--stdin", "--", "cat >> /tmp/runs"];
    let mut asking = first.spawn(&ask);
    std::io::Write::write_all(&mut asking.stdin.take().unwrap(), b"once").unwrap();
    let asked: Value = serde_json::from_slice(&asking.wait_with_output().unwrap().stdout).unwrap();
    let id = text(&asked["id"]);
    first.ok(&["hibernate", "a", "--archive"]);
    second.ok(&["adopt", "a"]);

    first.run(&["approve", &id, "--yes"]);
    eventually("it cannot start there", || {
        first.json(&["action", &id])["detail"].to_string().contains("adopted")
    });
    assert_eq!(second.action_state(&id), "pending");
    second.ok(&["approve", &id, "--yes"]);
    eventually("it has run", || second.action_state(&id) == "succeeded");
    assert_eq!(second.sh("a", "cat /tmp/runs"), "once");
}

#[test]
fn a_home_restored_from_a_backup_does_not_overwrite_the_newer_vm_in_the_archive() {
    let place = Place::new();
    let (home, restored) = (place.host("mirror = true"), Home::new());
    start_agent(&home, &[]);
    home.ok(&["stop"]);
    eventually("it has ended", || home.processes().is_empty());
    let copy = std::process::Command::new("cp").arg("-aT").args([&home.path, &restored.path]).status();
    assert!(copy.unwrap().success());
    home.sh("a", "echo later > work2");
    let newer = contents(&home, "a");
    home.ok(&["hibernate", "a"]);
    eventually("it is mirrored", || home.show("a")["is_safe"] == true);
    drop(home);

    restored.ok(&["set", "a", "--label", "from=backup"]);
    eventually("it gives way", || restored.show("a")["adopted_by"].is_string());
    restored.ok(&["rm", "a", "--purge", "--yes"]);
    restored.ok(&["adopt", "a", "--yes"]);
    assert_eq!(contents(&restored, "a"), newer);
}
