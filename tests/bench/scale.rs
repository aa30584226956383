//! What many VMs cost: idle forks in memory, and ten thousand sleeping ones in time.

use crate::common::*;
use crate::contest::{contest, runs, timed};
use crate::wake::{settle, wake};
use crate::{Target, figure, mebibytes, proc_file, report};

#[test]
#[ignore = "a benchmark"]
fn idle_forks() {
    let home = Home::new();
    home.ok(&["create", "parent"]);
    home.ok(&["hibernate", "parent"]);
    let forks = home.list(&["fork", "parent", "--count", "20"]);
    forks.iter().for_each(|fork| drop(home.sh(&text(&fork["name"]), "true")));
    let total: u64 =
        forks.iter().map(|fork| figure(&proc_file(&fork["pid"], "smaps_rollup"), "Pss:") << 10).sum();
    let most = if backend() == "qemu" { 40.0 } else { 15.0 };
    report("memory of an idle fork (PSS), over 20", mebibytes(total) / 20.0, "MiB", Target::AtMost(most));
}

#[test]
#[ignore = "a benchmark"]
fn ten_thousand_sleeping_forks() {
    let [hundred, thousand, myriad] = ["100", "1000", "10000"].map(|count| {
        let home = Home::new();
        home.ok(&["create", "parent"]);
        home.sh("parent", "/bin/echo awake");
        home.ok(&["hibernate", "parent"]);
        home.ok(&["fork", "parent", "--count", count, "--hibernated"]);
        home.ok(&["restore", "parent-1"]);
        home.ok(&["hibernate", "parent-1"]);
        eventually("it is warm", || home.show("parent-1")["tier"] == "warm");
        home
    });
    let [few, many] = contest(
        "Warm wake among sleeping forks",
        runs(31, 7),
        [
            ("Torpor, 100", &mut || wake(&hundred, "parent-1", "warm")),
            ("Torpor, 10,000", &mut || wake(&myriad, "parent-1", "warm")),
        ],
    );
    report("wake among 10,000 / among 100", many / few, "", Target::AtMost(1.1));

    let list = |home: &Home| timed(|| home.ok(&["ls"]));
    let [few, many] = contest(
        "ls",
        5,
        [("Torpor, 1,000", &mut || list(&thousand)), ("Torpor, 10,000", &mut || list(&myriad))],
    );
    report("ls of 10,000 / of 1,000", many / few, "", Target::AtMost(10.0));
    let peak = figure(&proc_file(&myriad.json(&["status"])["pid"], "status"), "VmHWM:") << 10;
    report("orchestrator's peak memory with 10,000", mebibytes(peak), "MiB", Target::AtMost(150.0));

    let start = |home: &Home| {
        home.ok(&["stop"]);
        eventually("it has ended", || home.processes().is_empty());
        let took = timed(|| home.ok(&["logs", "parent"]));
        settle(home);
        took
    };
    let [few, many] = contest(
        "Start-up, to the first answer",
        5,
        [("Torpor, 1,000", &mut || start(&thousand)), ("Torpor, 10,000", &mut || start(&myriad))],
    );
    report("start-up with 10,000 / with 1,000", many / few, "", Target::AtMost(10.0));
}

#[test]
#[ignore = "a benchmark"]
fn later_forks_and_litter_cost_no_time() {
    let [tidy, littered] = [(); 2].map(|()| Home::new());
    for (parent, earlier) in [("new", "0"), ("old", "9")] {
        tidy.ok(&["create", parent]);
        tidy.ok(&["hibernate", parent]);
        tidy.run(&["fork", parent, "--count", earlier]);
    }
    let fork = |parent: &str| {
        settle(&tidy);
        let took = timed(|| tidy.ok(&["fork", parent, "--prefix", "child"]));
        tidy.ok(&["rm", "child-1", "--purge", "--yes"]);
        took
    };
    let [first, tenth] =
        contest("Fork", 7, [("Torpor, first", &mut || fork("new")), ("Torpor, tenth", &mut || fork("old"))]);
    report("tenth fork / first", tenth / first, "", Target::None);

    let start = |directories: u32| {
        littered.ok(&["stop"]);
        eventually("it has ended", || littered.processes().is_empty());
        (0..directories)
            .for_each(|it| std::fs::create_dir_all(littered.path.join(format!("vms/vm-{it:012x}"))).unwrap());
        let took = timed(|| littered.ok(&["actions"]));
        eventually("it is cleared", || {
            std::fs::read_dir(littered.path.join("vms")).unwrap().next().is_none()
        });
        took
    };
    let [clean, stale] = contest(
        "Start-up",
        7,
        [("Torpor", &mut || start(0)), ("Torpor, over 5,000 stale directories", &mut || start(5000))],
    );
    report("start-up over litter / over none", stale / clean, "", Target::None);
}
