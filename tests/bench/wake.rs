//! How long a user waits for a sleeping VM, beside the bare VMM.
//!
//! Torpor's warm and cold wakes take a VMM from its pool, and the bare VMM is started afresh. `means` has
//! the warm wake without a pool.

use crate::api::Connection;
use crate::bare::Bare;
use crate::common::*;
use crate::contest::{contest, runs, timed};
use crate::sleeper::{Sleep, Via, create, first_output, settle, unconfined, wake};
use crate::{Target, filling, is_trial, report};

const BARE: &str = "bare VMM, started afresh";

/// Reports a ratio for both ways of calling, and holds the one that this backend is judged by to the target.
fn report_both(measure: &str, by_exec: f64, by_api: f64, most: f64) {
    for (via, ratio) in [(Via::Exec, by_exec), (Via::Api, by_api)] {
        let target = if via == Via::judged() { Target::AtMost(most) } else { Target::None };
        report(&format!("{measure}, {}", via.name()), ratio, "", target);
    }
}

#[test]
#[ignore = "a benchmark"]
fn an_idle_guest() {
    let home = unconfined("");
    create(&home, "small", "256MiB", "");
    let bare = Bare::new(&home, "small", 256, "");
    create(&home, "large", "4GiB", "");
    home.ok(&["hibernate", "small", "large"]);
    let [hot_exec, hot_api, baseline, warm_exec, warm_api, large] = contest(
        "Idle guest, 256 MiB",
        runs(11, 5),
        [
            ("Torpor, hot, by exec", &mut || wake(&home, "small", Sleep::Standby, Via::Exec)),
            ("Torpor, hot, by API", &mut || wake(&home, "small", Sleep::Standby, Via::Api)),
            (BARE, &mut || bare.cached("memory").time(Bare::restore)),
            ("Torpor, warm, pooled VMM, by exec", &mut || wake(&home, "small", Sleep::Warm, Via::Exec)),
            ("Torpor, warm, pooled VMM, by API", &mut || wake(&home, "small", Sleep::Warm, Via::Api)),
            ("Torpor, warm, with 4 GiB", &mut || wake(&home, "large", Sleep::Warm, Via::judged())),
        ],
    );
    report_both("hot wake / the bare VMM", hot_exec / baseline, hot_api / baseline, 0.4);
    report_both("warm wake / the bare VMM", warm_exec / baseline, warm_api / baseline, 1.0);
    let small = if Via::judged() == Via::Exec { warm_exec } else { warm_api };
    report("warm wake at 4 GiB / at 256 MiB", large / small, "", Target::AtMost(1.2));
}

#[test]
#[ignore = "a benchmark"]
fn a_cold_guest() {
    let home = unconfined("");
    let via = Via::judged();
    for vm in ["warm", "cold"] {
        create(&home, vm, "256MiB", "");
        home.ok(&["hibernate", vm]);
    }
    // Only a cold wake records a working set.
    report("a VM's first cold wake", wake(&home, "cold", Sleep::Cold, via), "ms", Target::None);
    let [warm, in_cache, cold] = contest(
        &format!("Idle guest, 256 MiB, {}", via.name()),
        runs(5, 3),
        [
            ("Torpor, warm", &mut || wake(&home, "warm", Sleep::Warm, via)),
            ("Torpor, cold, packs cached", &mut || wake(&home, "cold", Sleep::ColdInCache, via)),
            ("Torpor, cold", &mut || wake(&home, "cold", Sleep::Cold, via)),
        ],
    );
    let target = if backend() == "firecracker" { Target::AtMost(2.5) } else { Target::None };
    report("cold / warm wake at 256 MiB", cold / warm, "", target);
    report("the same with the packs cached", in_cache / warm, "", Target::None);
}

#[test]
#[ignore = "a benchmark"]
fn a_full_guest() {
    let mebibytes = if is_trial() { 16 } else { 700 };
    let title = format!("1 GiB guest, {mebibytes} MiB in use");
    let home = unconfined("");
    create(&home, "agent", "1GiB", &filling("bulk", mebibytes));
    if backend() == "firecracker" {
        full_on_firecracker(&home, &title);
    } else {
        full_on_qemu(home, &title, mebibytes);
    }
}

/// The entrants do not take turns, because making a warm copy after each cold wake would take minutes.
fn full_on_firecracker(home: &Home, title: &str) {
    let time = |sleep| wake(home, "agent", sleep, Via::Api);
    let [warm] = contest(title, 5, [("Torpor, warm", &mut || time(Sleep::Warm))]);
    report("its first cold wake", time(Sleep::Cold), "ms", Target::None);
    let [cold] = contest(title, 3, [("Torpor, cold", &mut || time(Sleep::Cold))]);
    report("cold / warm wake at 1 GiB", cold / warm, "", Target::AtMost(2.5));
}

fn full_on_qemu(home: Home, title: &str, mebibytes: u64) {
    let time = |sleep| wake(&home, "agent", sleep, Via::Exec);
    let bare = Bare::new(&home, "agent", 1024, &filling("bulk", mebibytes));
    bare.shell("zstd -q memory -o memory.zst");
    let mut unpack_and_restore = || {
        let took = bare.cached("memory.zst").time(|bare| {
            bare.shell("exec zstd -qd memory.zst -o unpacked");
            bare.restore_from("unpacked")
        });
        bare.shell("rm unpacked");
        took
    };
    let [warm, stream, _, in_cache, unpacked] = contest(
        title,
        5,
        [
            ("Torpor, warm", &mut || time(Sleep::Warm)),
            ("QEMU's ordinary restore", &mut || bare.cached("stream").time(Bare::restore_from_stream)),
            ("Torpor, cold", &mut || time(Sleep::Cold)),
            ("Torpor, cold, packs cached", &mut || time(Sleep::ColdInCache)),
            ("zstd -d, cached, then bare QEMU", &mut unpack_and_restore),
        ],
    );
    report("QEMU's ordinary restore / warm wake", stream / warm, "", Target::AtLeast(2.0));
    report(
        "cold wake / zstd -d and the bare restore, both cached",
        in_cache / unpacked,
        "",
        Target::AtMost(0.7),
    );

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

/// The time until the last of the calls has been answered.
fn at_once<Caller: Send, T: Send>(callers: Vec<Caller>, call: impl Fn(Caller) -> T + Sync) -> f64 {
    timed(|| {
        std::thread::scope(|scope| {
            let threads: Vec<_> = callers.into_iter().map(|caller| scope.spawn(|| call(caller))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<T>>()
        })
    })
}

#[test]
#[ignore = "a benchmark"]
fn sixteen_at_once() {
    let count = if is_trial() { 2 } else { 16 };
    let via = Via::judged();
    let home = unconfined("memory.standby_budget = \"1GiB\"");
    create(&home, "agent", "256MiB", "");
    let bare = Bare::new(&home, "agent", 256, "");
    let forks = home.list(&["fork", "agent", "--count", &count.to_string()]);
    let names = Vec::from_iter(forks.iter().map(|fork| text(&fork["name"])));
    let vms = Vec::from_iter(names.iter().map(String::as_str));
    home.ok(&["rm", "agent", "--purge", "--yes"]);
    let hibernate = |flags: &[&str]| {
        home.ok(&[&["hibernate"], flags, &vms].concat());
        eventually("all are warm", || home.list(&["ls"]).iter().all(|vm| vm["tier"] == "warm"));
        settle(&home);
    };
    hibernate(&[]);
    let wake_all = || {
        let took = match via {
            Via::Exec => at_once(vms.clone(), |vm| first_output(&home, vm)),
            Via::Api => {
                let callers = vms.iter().map(|vm| (Connection::open(&home), vm)).collect();
                at_once(callers, |(connection, vm)| connection.first_output(vm))
            }
        };
        hibernate(&[]);
        took
    };
    let mut from_standby = || {
        hibernate(&["--standby"]);
        assert_eq!(home.json(&["status"])["standby"]["processes"], count);
        wake_all()
    };
    let [warm, theirs, hot] = contest(
        &format!("Slowest of {count} wakes at once, {}", via.name()),
        runs(5, 3),
        [
            ("Torpor, warm, pooled VMMs", &mut || wake_all()),
            (BARE, &mut || {
                let bare = bare.cached("memory");
                at_once(vms.clone(), |_| bare.restore())
            }),
            ("Torpor, hot", &mut from_standby),
        ],
    );
    report(
        &format!("slowest of {count}, warm / the same with the bare VMM"),
        warm / theirs,
        "",
        Target::AtMost(1.0),
    );
    report(
        &format!("slowest of {count}, hot / the same with the bare VMM"),
        hot / theirs,
        "",
        Target::AtMost(1.0),
    );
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
