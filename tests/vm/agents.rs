//! A VM's own command, detached commands, reboots, imported images and races.

use std::os::unix::fs::symlink;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::common::*;

fn names(home: &Home) -> Vec<String> {
    home.list(&["ls", "--removed"]).iter().map(|vm| text(&vm["name"])).collect()
}

#[test]
fn a_vms_own_command_starts_once_for_each_boot_and_its_log_and_other_commands_outlast_sleep() {
    let home = Home::new();
    let run = "echo $WORD >> starts; mkfifo /tmp/say; echo up; while read line; do echo said $line; done <> /tmp/say";
    home.arm("main.started", "crash");
    home.fails(&[
        "create",
        "a",
        "--run",
        run,
        "--env",
        "WORD=it's",
        "--memory",
        "128MiB",
        "--disk",
        "128MiB",
    ]);
    assert_eq!(
        home.sh("a", "until test -p /tmp/say; do sleep 0.1; done; cat starts; echo $WORD"),
        "it's\nit's"
    );

    let log = home.scratch("followed");
    let mut follower =
        home.command(&["logs", "-f", "a"]).stdout(std::fs::File::create(&log).unwrap()).spawn().unwrap();
    let followed = |words: &str| std::fs::read_to_string(&log).unwrap().matches(words).count();
    home.sh("a", "echo one > /tmp/say; mkfifo /tmp/go /tmp/stop");
    eventually("the first line is followed", || followed("said one") == 1);
    let id = home.ok(&["exec", "a", "--detach", "--", "sh", "-c", "echo before; cat /tmp/go; exit 7"]);
    let waiting = home.spawn(&["exec", "a", "--", "cat", "/tmp/stop"]);
    let listed = || home.list(&["commands", "a"]);
    let is_waiting = |it: &Value| it["argv"] == json!(["cat", "/tmp/stop"]);
    eventually("the attached command runs", || listed().iter().any(is_waiting));
    home.ok(&["hibernate", "a"]);
    let lost = waiting.wait_with_output().unwrap();
    assert_eq!((lost.status.code(), home.state("a").as_str()), (Some(125), "hibernated"));

    let commands = listed();
    assert_eq!(commands.iter().map(|it| &it["main"]).collect::<Vec<_>>(), [true, false, false]);
    assert_eq!(commands[1]["id"].to_string(), id);
    let way_back = format!("try: torpor attach a {}", commands[2]["id"]);
    assert!(String::from_utf8_lossy(&lost.stderr).contains(&way_back), "{lost:?}");
    home.sh("a", "echo after > /tmp/go; echo two > /tmp/say");
    let attached = home.run(&["attach", "a", &id]);
    assert_eq!((attached.status.code(), attached.stdout.as_slice()), (Some(7), &b"before\nafter\n"[..]));
    assert!(home.fails(&["attach", "a", "999"]).contains("no command 999"));
    eventually("the log is followed after the sleep", || followed("said two") == 1);
    home.ok(&["set", "a", "--idle", "1s"]);
    eventually("a followed VM falls asleep", || home.state("a") == "hibernated");
    home.ok(&["set", "a", "--idle", "never"]);

    let sizes = || {
        let sizes =
            home.sh("a", "awk '/MemTotal/ {print $2}' /proc/meminfo; df -k . | awk 'NR == 2 {print $2}'");
        sizes.lines().map(|it| it.parse::<u64>().unwrap() << 10).collect::<Vec<u64>>()
    };
    let starts = |count: usize| {
        format!("until test $(wc -l < starts) -ge {count}; do sleep 0.1; done; wc -l < starts")
    };
    let before = sizes();
    home.sh("a", "echo running > unflushed");
    home.ok(&["reboot", "a", "--memory", "256MiB", "--disk", "512MiB"]);
    let after = sizes();
    assert!(after[0] > before[0] + 100 * MIB && after[1] > before[1] + 300 * MIB, "{before:?} {after:?}");
    assert_eq!(home.sh("a", &starts(2)), "2");
    home.sh("a", "echo asleep >> unflushed");
    home.ok(&["hibernate", "a"]);
    home.ok(&["reboot", "a", "--disk", "1GiB"]);
    assert_eq!(home.sh("a", &format!("{}; cat unflushed", starts(3))), "3\nrunning\nasleep");
    assert!(sizes()[1] > after[1] + 400 * MIB);

    home.ok(&["rm", "a", "--purge", "--yes"]);
    assert!(follower.wait().unwrap().success());
    assert_eq!((followed("said one"), followed("said two")), (1, 1));
}

#[test]
fn an_imported_images_settings_apply_and_it_stays_while_a_vm_uses_it() {
    let home = Home::with_config("[credentials.token]\ncommand = 'echo hush'");
    let (root, saved) = (home.scratch("root"), home.scratch("saved"));
    for directory in [root.join("bin"), root.join("etc"), root.join("srv/app"), saved.clone()] {
        std::fs::create_dir_all(directory).unwrap();
    }
    home.ok(&["create", "donor"]);
    home.ok(&["cp", "donor:/bin/busybox", root.join("bin/busybox").to_str().unwrap()]);
    home.ok(&["rm", "donor", "--purge", "--yes"]);
    ["sh", "id", "cat"].iter().for_each(|applet| symlink("busybox", root.join("bin").join(applet)).unwrap());
    std::fs::write(root.join("etc/passwd"), "root:x:0:0::/root:/bin/sh\nagent:x:1200:1300::/srv:/bin/sh\n")
        .unwrap();
    let pack = |directory: &std::path::Path| {
        let mut archive = tar::Builder::new(Vec::new());
        archive.follow_symlinks(false);
        archive.append_dir_all(".", directory).unwrap();
        archive.into_inner().unwrap()
    };
    let layer = pack(&root);
    let digest = ring::digest::digest(&ring::digest::SHA256, &layer);
    let digest: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    let config = json!({
        "architecture": "amd64",
        "os": "linux",
        "config": {"Env": ["PATH=/bin", "KEPT=image", "REPLACED=image"], "WorkingDir": "/srv/app", "User": "agent"},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{digest}")]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": ["app:1"], "Layers": ["layer.tar"]}]);
    std::fs::write(saved.join("layer.tar"), layer).unwrap();
    std::fs::write(saved.join("config.json"), config.to_string()).unwrap();
    std::fs::write(saved.join("manifest.json"), manifest.to_string()).unwrap();
    std::fs::write(home.scratch("app.tar"), pack(&saved)).unwrap();
    home.ok(&["image", "import", "app", home.scratch("app.tar").to_str().unwrap()]);

    let report = "echo $(id -u):$(id -g) $PWD $KEPT $REPLACED $(cat /run/torpor/credentials/token)";
    home.ok(&[
        "create",
        "a",
        "--image",
        "app",
        "--env",
        "REPLACED=vm",
        "--credential",
        "token",
        "--run",
        report,
    ]);
    let expected = "1200:1300 /srv/app image vm hush";
    assert_eq!(home.sh("a", report), expected);
    eventually("the VM's own command reports the same", || home.ok(&["logs", "a"]).contains(expected));
    assert!(home.fails(&["image", "rm", "app"]).contains("used by a"));
    home.ok(&["rm", "a", "--yes"]);
    assert!(home.fails(&["image", "rm", "app"]).contains("still recoverable"));
    home.ok(&["rm", "a", "--purge", "--yes"]);
    home.ok(&["image", "rm", "app"]);
}

#[test]
fn a_race_keeps_only_its_winner_and_never_changes_the_original() {
    let home = Home::new();
    home.ok(&["create", "a", "--allow", "example.test:443"]);
    let secret = home.start_keeper("a");
    let race = |flags: &[&str], judge: &str, attempt: &str| {
        let args = [&["--json", "race", "a", "--judge", judge], flags, &["--", "sh", "-c", attempt]].concat();
        home.spawn(&args)
    };
    let results = |race: std::process::Child| {
        let output = race.wait_with_output().unwrap();
        let results: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        let verdicts = results["attempts"].as_array().unwrap().iter().map(|it| text(&it["verdict"]));
        (output.status.code().unwrap(), verdicts.collect::<Vec<_>>().join(" "), results)
    };

    let judge = "cat tried; test $(cat tried) != 33";
    let (status, verdicts, scored) =
        results(race(&["--count", "3"], judge, "echo $TORPOR_RACE_INDEX$TORPOR_RACE_COUNT > tried"));
    assert_eq!((status, verdicts.as_str()), (0, "passed passed failed"));
    assert_eq!((&scored["winner"]["name"], &scored["attempts"][1]["score"]), (&json!("a-2"), &json!(23.0)));
    assert_eq!((&scored["egress"], &scored["winner"]["egress"]), (&json!("closed"), &json!([])));
    assert_eq!(names(&home), ["a", "a-2"]);

    let flags = ["--count", "2", "--first", "--inherit-egress", "--prefix", "b"];
    let (status, verdicts, first) =
        results(race(&flags, "true", "test $TORPOR_RACE_INDEX = 2 || sleep 9999"));
    assert_eq!((status, verdicts.as_str()), (0, "stopped passed"));
    assert_eq!(
        (&first["egress"], &first["winner"]["egress"]),
        (&json!("inherited"), &home.show("a")["egress"])
    );
    home.ok(&["rm", "b-2", "--purge", "--yes"]);
    let (status, verdicts, lost) = results(race(&["--count", "1", "--timeout", "1s"], "true", "sleep 9999"));
    assert_eq!((status, verdicts.as_str(), &lost["winner"]), (1, "timed_out", &Value::Null));

    for kills_orchestrator in [false, true] {
        let mut endless = race(&["--count", "2"], "true", "touch tried; sleep 9999");
        eventually("both forks run", || {
            home.list(&["ls", "--label", "torpor.temporary", "--state", "running"]).len() == 2
        });
        match kills_orchestrator {
            true => home.kill_orchestrator(),
            false => signal(endless.id().into(), Signal::INT),
        }
        assert!(!endless.wait().unwrap().success());
        eventually("the forks are gone", || names(&home) == ["a", "a-2"] && home.vmms().len() == 2);
    }
    assert_eq!((home.sh("a", "ls"), home.ask_keeper("a")), (String::new(), secret.clone()));
    assert_eq!((home.sh("a-2", "cat tried"), home.ask_keeper("a-2")), ("23".into(), secret));
}
