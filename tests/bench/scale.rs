//! What many VMs cost: idle forks in memory, and up to a hundred thousand sleeping ones in time.

use std::process::Command;
use std::time::{Duration, Instant};

use crate::common::*;
use crate::contest::{contest, runs, timed};
use crate::sleeper::{Sleep, Via, settle, wake};
use crate::{Target, figure, mebibytes, median, proc_file, report};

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
            ("Torpor, 100", &mut || wake(&hundred, "parent-1", Sleep::Warm, Via::Exec)),
            ("Torpor, 10,000", &mut || wake(&myriad, "parent-1", Sleep::Warm, Via::Exec)),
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
    report("orchestrator's peak memory with 10,000", peak_memory(&myriad), "MiB", Target::AtMost(150.0));

    let [few, many] = contest(
        "Start-up, to the first answer",
        5,
        [("Torpor, 1,000", &mut || start(&thousand)), ("Torpor, 10,000", &mut || start(&myriad))],
    );
    report("start-up with 10,000 / with 1,000", many / few, "", Target::AtMost(10.0));
}

#[test]
#[ignore = "a benchmark"]
fn hundred_thousand_sleeping_vms() {
    const BATCH: usize = 10_000;
    const ALL: usize = 10 * BATCH;
    let [small, large] = [(); 2].map(|()| {
        let home = Home::new();
        home.ok(&["create", "parent"]);
        home.ok(&["hibernate", "parent"]);
        settle(&home);
        home
    });
    let fork_batch = |home: &Home, prefix: &str| {
        home.ok(&["fork", "parent", "--count", &BATCH.to_string(), "--hibernated", "--prefix", prefix])
    };
    let forking = timed(|| fork_batch(&small, "fork"));
    report("forking 10,000", forking, "ms", Target::None);

    // Forks inherit this retention. Its first three quarters, before any warning of expiry, must last
    // through the forking and through all that is measured at rest.
    let retention = Duration::from_secs(50 + (forking * 20.0 / 1000.0) as u64);
    large.ok(&["retain", "parent", &format!("{}s", retention.as_secs())]);
    let first_forked_at = Instant::now();
    for batch in 0..ALL / BATCH {
        fork_batch(&large, &format!("batch{batch}"));
    }
    let all_overdue_at = Instant::now() + retention;
    large.ok(&["retain", "parent", "30d"]);
    assert_eq!(large.ok(&["ls"]).matches("hibernated").count(), ALL + 1);
    report(
        "orchestrator's peak memory with 100,000, and ls",
        peak_memory(&large),
        "MiB",
        Target::AtMost(300.0),
    );

    let show = || timed(|| large.ok(&["show", "batch5-5000"]));
    let at_rest = median((0..31).map(|_| show()).collect());
    report("show among 100,000", at_rest, "ms", Target::None);
    let [few, many] = contest(
        "Start-up of a large fleet, to the first answer",
        3,
        [("Torpor, 10,000", &mut || start(&small)), ("Torpor, 100,000", &mut || start(&large))],
    );
    report("start-up with 100,000 / with 10,000", many / few, "", Target::AtMost(10.0));
    assert!(first_forked_at.elapsed() < retention * 3 / 4, "expiry began too early; lengthen the retention");
    stop(&large);

    let names: Vec<String> = (1..=BATCH).map(|number| format!("fork-{number}")).collect();
    let mut purge = vec!["rm", "--purge", "--yes"];
    purge.extend(names.iter().map(String::as_str));
    let purging = timed(|| small.ok(&purge));
    assert_eq!(small.list(&["ls", "--removed"]).len(), 1);
    report("purging 10,000 / forking them", purging / forking, "", Target::AtMost(5.0));
    drop(small);

    // Nothing expires while no orchestrator runs, so the next one finds every fork overdue.
    std::thread::sleep(all_overdue_at.saturating_duration_since(Instant::now()));
    large.ok(&["logs", "parent"]);
    let expiry_began_at = Instant::now();
    let mut while_expiring = Vec::new();
    let mut slowest = 0.0_f64;
    loop {
        let round = [show(), show(), show()];
        slowest = round.into_iter().fold(slowest, f64::max);
        // A round counts only if some forks had still to expire when it ended.
        if expired_count(&large) == ALL {
            break;
        }
        while_expiring.extend(round);
        assert!(expiry_began_at.elapsed() < patience(), "the forks did not all expire");
    }
    report("expiring 100,000", expiry_began_at.elapsed().as_secs_f64(), "s", Target::None);
    report("slowest show while they expire", slowest, "ms", Target::None);
    assert!(!while_expiring.is_empty(), "all had expired before three shows ended, so there is no ratio");
    let measure = format!("show while 100,000 expire / before, over {} runs", while_expiring.len());
    report(&measure, median(while_expiring) / at_rest, "", Target::AtMost(10.0));
    report("orchestrator's peak memory while they expire", peak_memory(&large), "MiB", Target::AtMost(300.0));
}

/// In MiB.
fn peak_memory(home: &Home) -> f64 {
    mebibytes(figure(&proc_file(&home.json(&["status"])["pid"], "status"), "VmHWM:") << 10)
}

fn stop(home: &Home) {
    home.ok(&["stop"]);
    eventually("it has ended", || home.processes().is_empty());
}

/// Restarts the orchestrator, and times its first answer.
fn start(home: &Home) -> f64 {
    stop(home);
    let took = timed(|| home.ok(&["logs", "parent"]));
    settle(home);
    took
}

/// From the metrics, since listing so many VMs would take longer than they take to expire.
fn expired_count(home: &Home) -> usize {
    let request = ["-fsS", "--noproxy", "*", "--unix-socket", "torpor.sock", "http://torpor/v1/metrics"];
    let page = Command::new("curl").args(request).current_dir(&home.path).output().unwrap().stdout;
    figure(&String::from_utf8(page).unwrap(), r#"torpor_vms{namespace="default",state="expired"}"#) as usize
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
