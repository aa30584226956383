//! Random verbs from several clients at once, for a long time, against the model of `crashes`.

use std::time::{Duration, Instant};

use crate::common::*;
use crate::crashes::{Dice, Model, setting};

const MOST_VMS: usize = 5;

/// One request for each VM, and one that only looks.
fn requests(model: &mut Model, dice: &mut Dice) -> Vec<Vec<String>> {
    if model.snapshots.len() > 3 {
        let (oldest, _) = model.snapshots.remove(0);
        model.home.ok(&["prune", &oldest]);
    }
    let snapshot = &model.snapshots[dice.below(model.snapshots.len())].0;
    let has_room = model.journals.len() + 2 <= MOST_VMS;
    // A fork would otherwise take the name of a VM that is removed in the same round.
    let prefix = format!("f{}", dice.below(1 << 30));
    let mut lines = Vec::from_iter(model.journals.keys().map(|vm| match dice.below(16) {
        0..6 if vm == "a" && has_room => format!("fork a --count 2 --prefix {prefix}"),
        0..2 if vm == "a" => format!("restore a --snapshot {snapshot}"),
        0..2 => format!("rm {vm} --purge --yes"),
        2..4 => format!("hibernate {vm}"),
        4..7 => format!("hibernate {vm} --standby"),
        7..9 => format!("hibernate {vm} --cold"),
        9..11 => format!("snapshot {vm}"),
        11 => format!("rm {vm} --yes"),
        12 => format!("set {vm} --label turn={}", dice.below(1000)),
        13 => format!("restore {vm}"),
        _ => format!("exec {vm} -- dd if=/dev/urandom of=churn bs=64k count=16"),
    }));
    lines.push(["ls", "usage", "snapshots", "prune", "verify"][dice.below(5)].into());
    lines.iter().map(|line| line.split(' ').map(String::from).collect()).collect()
}

/// Returns the pid of its standby process.
fn put_one_on_standby(model: &Model, dice: &mut Dice) -> u64 {
    let vm = model.journals.keys().nth(dice.below(model.journals.len())).unwrap();
    model.home.list(&["hibernate", vm, "--standby"])[0]["standby_pid"].as_u64().unwrap()
}

/// Ends with every VM deleted.
fn soak(home: Home, dice: &mut Dice, length: Duration, with_kills: bool) -> Home {
    let (mut model, start) = (Model::in_home(home), Instant::now());
    let (mut sent, mut kills, mut interrupted, mut usual) = (0, 0, 0, Duration::from_secs(1));
    while start.elapsed() < length {
        let requests = requests(&mut model, dice);
        let requests =
            Vec::from_iter(requests.iter().map(|it| Vec::from_iter(it.iter().map(String::as_str))));
        // The checks wake every VM, so no request would otherwise meet one that is on standby.
        let standby_pid = put_one_on_standby(&model, dice);
        if dice.below(4) == 0 {
            kill(standby_pid);
        }
        let orchestrator = model.home.json(&["status"])["pid"].as_u64().unwrap();
        let (began, is_killed) = (Instant::now(), with_kills && dice.below(2) == 0);
        let outputs = std::thread::scope(|scope| {
            let home = &model.home;
            let clients = Vec::from_iter(requests.iter().map(|request| scope.spawn(|| home.run(request))));
            if is_killed {
                std::thread::sleep(usual.mul_f64(dice.below(1000) as f64 / 1000.0));
                kill(orchestrator);
            }
            Vec::from_iter(clients.into_iter().map(|client| client.join().unwrap()))
        });
        if !is_killed {
            usual = began.elapsed();
            assert!(
                outputs.iter().all(|it| it.status.success()),
                "{requests:?} failed by itself: {outputs:?}"
            );
        }
        let acknowledged = outputs.iter().map(|output| output.status.success());
        let outcomes = Vec::from_iter(requests.iter().map(Vec::as_slice).zip(acknowledged));
        (sent, kills) = (sent + outcomes.len(), kills + usize::from(is_killed));
        interrupted += outcomes.iter().filter(|outcome| !outcome.1).count();
        model.check_all(&outcomes);
        if dice.below(4) == 0 {
            model.snapshot();
        }
    }
    println!("{}: {sent} requests, {kills} kills, {interrupted} requests cut short", backend());
    model.finish()
}

/// The orchestrator's descriptors and heap, and the home's disk.
fn holdings(home: &Home) -> (usize, u64, u64) {
    let pid = home.json(&["status"])["pid"].clone();
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    let heap = kib.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10;
    (std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count(), heap, home.disk_usage(""))
}

#[test]
#[ignore = "takes half an hour; make soak runs it"]
fn random_verbs_from_several_clients_lose_nothing_and_leak_nothing() {
    let half = Duration::from_secs(setting("TORPOR_TEST_MINUTES", 30) * 30);
    let mut dice = Dice::new(setting("TORPOR_TEST_SEED", 1));
    // A kill would hide a leak, so the second half has none.
    let home = Home::new();
    home.ok(&["ls"]);
    let start = holdings(&home);
    let home = soak(home, &mut dice, half, true);
    let before = holdings(&home);
    let home = soak(home, &mut dice, half, false);
    eventually("the descriptors are given back", || holdings(&home).0 <= before.0);
    let after = holdings(&home);
    println!(
        "descriptors, heap and disk with no VM: {start:?} at the start, {before:?} half-way, {after:?} at the end"
    );
    // The allocator keeps some of what was freed, and the log and the history of wakes grow up to their bounds.
    assert!(after.1 < start.1 + 64 * MIB && after.2 < start.2 + 16 * MIB);
}
