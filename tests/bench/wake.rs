//! How long a user waits for a sleeping VM, beside the bare VMM.

use std::io::{BufRead, BufReader};
use std::process::Child;
use std::time::Duration;

use crate::bare::Bare;
use crate::common::*;
use crate::contest::{contest, runs, timed};
use crate::{Target, filling, report};

/// Its VMMs run as an ordinary user's do, and as the bare one does: with no jail.
pub fn unconfined(config: &str) -> Home {
    let mut home = Home::with_config(config);
    home.env.push(("TORPOR_UNCONFINED".into(), "1".into()));
    home
}

/// Waits for the work that follows a hibernation, which a later wake would not meet.
pub fn settle(home: &Home) {
    let mut before = home.json(&["status"]);
    loop {
        std::thread::sleep(Duration::from_millis(800));
        let now = home.json(&["status"]);
        if std::mem::replace(&mut before, now.clone()) == now {
            return;
        }
    }
}

/// A `torpor exec` that has printed its command's output. It is waited for when it is dropped.
struct Answered(Child);

impl Drop for Answered {
    fn drop(&mut self) {
        assert!(self.0.wait().unwrap().success());
    }
}

fn first_output(home: &Home, vm: &str) -> Answered {
    let mut client = home.spawn(&["exec", vm, "--", "/bin/echo", "awake"]);
    let mut line = String::new();
    BufReader::new(client.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert_eq!(line, "awake\n", "{:?}", client.wait_with_output());
    Answered(client)
}

/// A guest touches only some of its pages, so without this every later wake would count as cold too.
fn read_back_warm_files(home: &Home) {
    for path in home.files("warm").iter().filter(|path| path.ends_with("memory")) {
        if let Ok(mut file) = std::fs::File::open(path) {
            std::io::copy(&mut file, &mut std::io::sink()).unwrap();
        }
    }
}

pub fn wake(home: &Home, vm: &str, temperature: &str) -> f64 {
    home.ok(&["hibernate", vm, "--cold"][..if temperature == "cold" { 3 } else { 2 }]);
    settle(home);
    let took = timed(|| first_output(home, vm));
    let last = &home.show(vm)["last_wake"];
    if last["temperature"] != temperature {
        println!("a wake of {vm} was {} and is repeated: the host took its pages back", last["temperature"]);
        read_back_warm_files(home);
        return wake(home, vm, temperature);
    }
    if std::env::var_os("TORPOR_BENCH_PHASES").is_some() {
        println!("{took:.1} ms: {}", last["phases"]);
    }
    // Nothing of this wake may run beside the next entrant.
    home.ok(&["hibernate", vm]);
    settle(home);
    took
}

/// A guest that has run its command before, as the bare one has.
pub fn create(home: &Home, vm: &str, memory: &str, script: &str) {
    home.ok(&["create", vm, "--memory", memory]);
    home.sh(vm, &format!("{script}/bin/echo awake"));
}

#[test]
#[ignore = "a benchmark"]
fn an_idle_guest() {
    let home = unconfined("");
    create(&home, "small", "256MiB", "");
    let bare = Bare::new(&home, "small", 256, "");
    create(&home, "large", "4GiB", "");
    home.ok(&["hibernate", "small", "large"]);
    let [warm, baseline, large, _] = contest(
        "Idle guest, 256 MiB",
        runs(21, 5),
        [
            ("Torpor, warm", &mut || wake(&home, "small", "warm")),
            ("bare VMM, mapped", &mut || bare.cached("memory").time(Bare::restore)),
            ("Torpor, warm, with 4 GiB", &mut || wake(&home, "large", "warm")),
            ("Torpor, cold", &mut || wake(&home, "small", "cold")),
        ],
    );
    report("warm wake / the bare VMM", warm / baseline, "", Target::AtMost(1.0));
    report("warm wake at 4 GiB / at 256 MiB", large / warm, "", Target::AtMost(1.2));
}

#[test]
#[ignore = "a benchmark"]
fn a_full_guest() {
    const TITLE: &str = "1 GiB guest, 700 MiB in use";
    let home = unconfined("");
    create(&home, "agent", "1GiB", &filling("bulk", 700));
    let (mut warm, mut cold) = (|| wake(&home, "agent", "warm"), || wake(&home, "agent", "cold"));
    if backend() == "firecracker" {
        let working_set = home.path.join(format!("vms/{}/working-set", text(&home.show("agent")["id"])));
        let mut unprepared = || {
            let recorded = std::fs::read(&working_set).unwrap();
            std::fs::remove_file(&working_set).unwrap();
            let took = wake(&home, "agent", "cold");
            std::fs::write(&working_set, recorded).unwrap();
            took
        };
        // The first cold wake records what it touches.
        cold();
        let [warm, cold, _] = contest(
            TITLE,
            3,
            [
                ("Torpor, warm", &mut warm),
                ("Torpor, cold", &mut cold),
                ("Torpor, cold, with no working set", &mut unprepared),
            ],
        );
        report("cold / warm wake", cold / warm, "", Target::AtMost(2.0));
        home.ok(&["stop"]);
        home.configure("store.page_lazily_above = \"1GiB\"");
        contest(TITLE, 1, [("Torpor, cold, with no pager", &mut || wake(&home, "agent", "cold"))]);
        return;
    }
    let bare = Bare::new(&home, "agent", 1024, &filling("bulk", 700));
    bare.shell("zstd -q memory -o memory.zst");
    let mut unpack_and_restore = || {
        let took = bare.cached("memory.zst").time(|bare| {
            bare.shell("exec zstd -qd memory.zst -o unpacked");
            bare.restore_from("unpacked")
        });
        bare.shell("rm unpacked");
        took
    };
    let [warm, stream, cold, unpacked] = contest(
        TITLE,
        9,
        [
            ("Torpor, warm", &mut warm),
            ("QEMU's ordinary restore", &mut || bare.cached("stream").time(Bare::restore_from_stream)),
            ("Torpor, cold", &mut cold),
            ("zstd -d, then bare QEMU", &mut unpack_and_restore),
        ],
    );
    report("QEMU's ordinary restore / warm wake", stream / warm, "", Target::AtLeast(2.0));
    report("cold wake / zstd -d and the bare restore", cold / unpacked, "", Target::AtMost(0.7));

    let mut hibernate = || {
        first_output(&home, "agent");
        settle(&home);
        timed(|| home.ok(&["hibernate", "agent"]))
    };
    let mut save = || {
        let (guest, mut monitor) = bare.restore_from_stream();
        let took = timed(|| {
            monitor.save(&bare.path("saved"));
            drop(guest);
        });
        bare.shell("rm saved");
        took
    };
    let [ours, theirs] = contest(
        "The same, going to sleep",
        5,
        [("Torpor, hibernate", &mut hibernate), ("QEMU's ordinary save, synced", &mut save)],
    );
    report("hibernating / QEMU's ordinary save", ours / theirs, "", Target::AtMost(0.3));
}

/// The time until the last of them has answered.
fn at_once<T: Send>(vms: &[String], wake: impl Fn(&str) -> T + Sync) -> f64 {
    timed(|| {
        std::thread::scope(|scope| {
            let threads: Vec<_> = vms.iter().map(|vm| scope.spawn(|| wake(vm))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<T>>()
        })
    })
}

#[test]
#[ignore = "a benchmark"]
fn sixteen_at_once() {
    let home = unconfined("");
    create(&home, "agent", "256MiB", "");
    let bare = Bare::new(&home, "agent", 256, "");
    let vms: Vec<String> =
        home.list(&["fork", "agent", "--count", "16"]).iter().map(|it| text(&it["name"])).collect();
    home.ok(&["rm", "agent", "--purge", "--yes"]);
    let hibernate = || {
        home.ok(&[vec!["hibernate"], vms.iter().map(String::as_str).collect()].concat());
        eventually("all are warm", || home.list(&["ls"]).iter().all(|vm| vm["tier"] == "warm"));
        settle(&home);
    };
    hibernate();
    let mut torpor = || {
        let took = at_once(&vms, |vm| first_output(&home, vm));
        hibernate();
        took
    };
    let [ours, theirs] = contest(
        "Slowest of 16 wakes at once",
        runs(9, 3),
        [
            ("Torpor, warm", &mut torpor),
            ("bare VMM, mapped", &mut || {
                let bare = bare.cached("memory");
                at_once(&vms, |_| bare.restore())
            }),
        ],
    );
    report("slowest of 16 / the same with the bare VMM", ours / theirs, "", Target::AtMost(1.0));
}

#[test]
#[ignore = "a benchmark"]
fn a_command_beside_a_flood_of_output() {
    let [looping, flooding] = ["while :; do :; done", "yes a line"].map(|main_command| {
        let home = Home::new();
        home.ok(&["create", "a", "--run", main_command]);
        home
    });
    let command = |home: &Home| timed(|| home.ok(&["exec", "a", "--", "true"]));
    let [beside_loop, beside_flood] = contest(
        "A command in a busy guest",
        runs(15, 5),
        [
            ("Torpor, beside a loop", &mut || command(&looping)),
            ("Torpor, beside a flood", &mut || command(&flooding)),
        ],
    );
    report(
        "command beside a flood of output / beside a loop",
        beside_flood / beside_loop,
        "",
        Target::AtMost(2.0),
    );
}
