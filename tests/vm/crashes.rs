//! `kill -9` of the orchestrator, at each named point and at random, against a model of what each guest holds.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use crate::common::*;

/// What must be true of a home, whatever crashed.
pub struct Model {
    pub home: Home,
    keeper: String,
    /// For each VM, the lines that it has acknowledged, which are both in its memory and on its disk.
    pub journals: BTreeMap<String, Vec<String>>,
    /// For each snapshot of the VM `a` that the test knows of, its journal then.
    pub snapshots: Vec<(String, Vec<String>)>,
    turn: u32,
}

impl Model {
    fn new() -> Self {
        Self::in_home(Home::new())
    }

    pub fn in_home(home: Home) -> Self {
        home.ok(&["create", "a"]);
        let keeper = home.start_keeper("a");
        let mut model =
            Self { home, keeper, journals: [("a".into(), vec![])].into(), snapshots: vec![], turn: 0 };
        model.write("a");
        model.snapshot();
        model
    }

    fn write(&mut self, vm: &str) {
        self.turn += 1;
        self.home.sh(vm, &format!("echo {} | tee -a journal >> /tmp/journal; sync", self.turn));
        self.journals.get_mut(vm).unwrap().push(self.turn.to_string());
    }

    pub fn snapshot(&mut self) -> String {
        let id = text(&self.home.json(&["snapshot", "a"])["id"]);
        self.snapshots.push((id.clone(), self.journals["a"].clone()));
        id
    }

    fn read(&self, vm: &str) -> Vec<String> {
        let script = "echo > /tmp/ask; cat /tmp/answer; dd if=journal iflag=direct bs=64k 2>/dev/null | cmp - /tmp/journal; cat journal";
        let read = self.home.ok(&["exec", vm, "--timeout", "2m", "--", "sh", "-ec", script]);
        assert_eq!(read.lines().next(), Some(&*self.keeper), "{vm} lost its process");
        read.lines().skip(1).map(String::from).collect()
    }

    fn check(&mut self, request: &[&str], acknowledged: bool) {
        self.check_all(&[(request, acknowledged)]);
    }

    /// After requests for different VMs may or may not have taken effect: each did so wholly or not at all,
    /// and nothing is left over.
    pub fn check_all(&mut self, requests: &[(&[&str], bool)]) {
        let listed = self.home.list(&["ls", "--removed"]);
        let mut vms: BTreeMap<String, String> =
            listed.iter().map(|vm| (text(&vm["name"]), text(&vm["state"]))).collect();
        assert!(
            vms.values().all(|state| ["running", "hibernated", "removed"].contains(&&**state)),
            "{requests:?}: {vms:?}"
        );
        requests
            .iter()
            .for_each(|(request, acknowledged)| self.check_listing(request, *acknowledged, &mut vms));
        assert_eq!(Vec::from_iter(vms.keys()), Vec::from_iter(self.journals.keys()), "{requests:?}");
        requests.iter().for_each(|(request, acknowledged)| self.check_contents(request, *acknowledged));
        self.check_nothing_is_left_by(requests);
    }

    fn check_listing(&mut self, request: &[&str], acknowledged: bool, vms: &mut BTreeMap<String, String>) {
        let (verb, target) = (request[0], request.get(1).copied().unwrap_or_default());
        if acknowledged {
            let expected = [("hibernate", "hibernated"), ("restore", "running"), ("create", "running")]
                .into_iter()
                .find(|it| it.0 == verb);
            assert!(expected.is_none_or(|(_, state)| vms[target] == state), "{request:?}: {vms:?}");
            assert!(verb != "stop" || vms.values().all(|state| state != "running"), "{request:?}: {vms:?}");
            assert!(
                verb != "rm" || vms.get(target).is_none_or(|state| state == "removed"),
                "{request:?}: {vms:?}"
            );
        }
        match verb {
            "rm" if !vms.contains_key(target) && request.contains(&"--purge") => {
                drop(self.journals.remove(target))
            }
            "rm" if vms[target] == "removed" => drop(self.home.ok(&["recover", target])),
            "create" if vms.remove(target).is_some() => {
                assert_eq!(self.home.sh(target, "echo whole"), "whole");
                self.home.ok(&["rm", target, "--purge", "--yes"]);
            }
            "fork" => {
                let children: Vec<String> =
                    vms.keys().filter(|vm| !self.journals.contains_key(*vm)).cloned().collect();
                assert!(
                    children.len() == 2 || (children.is_empty() && !acknowledged),
                    "{request:?}: {children:?}"
                );
                for child in children {
                    assert_eq!(self.read(&child), self.journals[target]);
                    self.journals.insert(child, self.journals[target].clone());
                }
            }
            _ => {}
        }
    }

    fn check_contents(&mut self, request: &[&str], acknowledged: bool) {
        let (verb, target) = (request[0], request.get(1).copied().unwrap_or_default());
        let snapshots: BTreeSet<String> =
            self.home.list(&["snapshots"]).iter().map(|it| text(&it["id"])).collect();
        self.snapshots.retain(|(id, _)| verb != "prune" || id != target || snapshots.contains(id));
        assert!(self.snapshots.iter().all(|(id, _)| snapshots.contains(id)), "{request:?} lost a snapshot");

        let vm = if self.journals.contains_key(target) { target } else { "a" };
        let read = self.read(vm);
        match self.snapshots.iter().find(|(id, _)| verb == "restore" && request.contains(&&**id)) {
            Some((_, rolled_back)) if acknowledged || read != self.journals[vm] => {
                assert_eq!(&read, rolled_back, "{request:?}")
            }
            _ => assert_eq!(read, self.journals[vm], "{request:?}"),
        }
        self.journals.insert(vm.into(), read);
        self.write(vm);
    }

    fn check_nothing_is_left_by(&self, requests: &[(&[&str], bool)]) {
        let vms = self.home.list(&["ls"]);
        let listed = vms.iter().flat_map(|vm| [&vm["pid"], &vm["standby_pid"]]);
        let pids: BTreeSet<u64> = listed.filter_map(|pid| pid.as_u64()).collect();
        eventually("the pagers have finished", || self.home.pagers().is_empty());
        assert_eq!(BTreeSet::from_iter(self.home.vmms()), pids, "{requests:?} left a process");
        eventually("litter is cleared", || {
            let is_listed =
                |file: &Path| vms.iter().any(|vm| file.ancestors().any(|it| it.ends_with(text(&vm["id"]))));
            let is_staging = |file: &Path| {
                ["captured", "partial"]
                    .iter()
                    .any(|it| file.file_name().unwrap().to_str().unwrap().starts_with(it))
            };
            self.home.files("vms").iter().all(|file| is_listed(file))
                && !self.home.files("").iter().any(|file| is_staging(file))
        });
    }

    fn crash_at(&mut self, point: &str, request: &[&str]) {
        self.home.arm(point, "crash");
        let output = self.home.run(request);
        assert!(
            !output.status.success() && !self.home.is_armed(point),
            "{request:?} never reached {point}: {output:?}"
        );
        self.check(request, false);
    }

    /// Every guest and every known snapshot is whole from the cold tier alone, and deleting all leaves nothing.
    pub fn finish(mut self) -> Home {
        for vm in self.journals.keys() {
            self.home.ok(&["hibernate", vm, "--cold"]);
            assert_eq!(self.read(vm), self.journals[vm]);
        }
        assert_eq!(self.home.json(&["verify"])["problems"], serde_json::json!([]));
        for (id, journal) in std::mem::take(&mut self.snapshots) {
            self.home.ok(&["restore", "a", "--snapshot", &id]);
            assert_eq!(self.read("a"), journal);
        }
        self.journals.keys().for_each(|vm| drop(self.home.ok(&["rm", vm, "--purge", "--yes"])));
        let home = &self.home;
        eventually("nothing is left", || {
            home.packs().is_empty()
                && ["warm", "prefetch", "vms", "artifacts"]
                    .iter()
                    .all(|directory| home.files(directory).is_empty())
        });
        eventually("only the orchestrator runs", || home.processes().len() == 1);
        self.home
    }
}

#[test]
fn a_crash_at_any_step_of_a_capture_loses_nothing() {
    let mut model = Model::new();
    for point in [
        "capture.frozen",
        "capture.paused",
        "capture.staged",
        "pack.written",
        "pack.synced",
        "pack.named",
        "capture.stored",
        "sleep.committed",
        "sleep.ended",
    ] {
        model.crash_at(point, &["hibernate", "a"]);
    }
    if has("shared-memory") {
        model.crash_at("warm.patching", &["hibernate", "a"]);
    }
    for point in ["capture.stored", "checkpoint.committed"] {
        model.crash_at(point, &["snapshot", "a"]);
    }
    for point in ["fork.reserved", "fork.committed"] {
        model.crash_at(point, &["fork", "a", "--count", "2"]);
    }
    model.finish();
}

#[test]
fn a_crash_at_any_step_of_a_wake_a_rollback_or_a_removal_loses_nothing() {
    let mut model = Model::new();
    for point in ["warm.built", "wake.prepared", "wake.answered", "wake.committed"] {
        model.home.ok(if point == "warm.built" {
            &["hibernate", "a", "--cold"]
        } else {
            &["hibernate", "a"]
        });
        model.crash_at(point, &["restore", "a"]);
    }
    let snapshot = model.snapshots[0].0.clone();
    for point in ["rollback.set-aside", "wake.committed"] {
        model.crash_at(point, &["restore", "a", "--snapshot", &snapshot]);
    }
    if has("reboot") {
        model.crash_at("reboot.set-aside", &["reboot", "a"]);
    }
    model.crash_at("remove.set-aside", &["rm", "a", "--yes"]);
    model.home.ok(&["fork", "a"]);
    model.journals.insert("a-1".into(), model.journals["a"].clone());
    model.crash_at("purge.committed", &["rm", "a-1", "--purge", "--yes"]);
    for point in ["prune.committed", "compact.copied", "pack.unlisted"] {
        // A pack is compacted only if some of it is still needed, and much is not.
        let random = |bytes: u32, file: &str| format!("head -c {bytes} /dev/urandom > /dev/shm/{file}; ");
        model.home.sh("a", &(random(300_000, point) + &random(4_000_000, "doomed")));
        let doomed = model.snapshot();
        model.home.sh("a", "dd if=/dev/zero of=/dev/shm/doomed bs=1000000 count=4 conv=notrunc");
        model.write("a");
        model.snapshot();
        model.home.ok(&["ls"]);
        model.crash_at(point, &["prune", &doomed]);
    }
    model.snapshots.truncate(2);

    model.home.ok(&["hibernate", "a"]);
    model.home.arm("expire.committed", "crash");
    model.home.ok(&["retain", "a", "1s"]);
    eventually("it expires and crashes", || {
        !model.home.is_armed("expire.committed") && !model.home.run(&["status"]).status.success()
    });
    assert_eq!(model.home.state("a"), "expired");
    eventually("it is recovered", || {
        model.home.run(&["recover", "a"]);
        model.home.run(&["retain", "a", "30d"]).status.success()
    });
    model.finish();
}

#[test]
fn a_crash_on_the_way_to_standby_or_in_a_hot_wake_loses_nothing() {
    let mut model = Model::new();
    model.crash_at("standby.loaded", &["hibernate", "a", "--standby"]);
    for point in ["wake.answered", "wake.committed"] {
        assert!(model.home.list(&["hibernate", "a", "--standby"])[0]["standby_pid"].is_u64());
        model.crash_at(point, &["restore", "a"]);
    }
    model.finish();
}

#[test]
fn a_crash_at_any_step_of_a_create_leaves_a_whole_vm_or_none() {
    let home = Home::new();
    for (point, is_created) in
        [("artifact.copied", false), ("boot.answered", false), ("boot.committed", true)]
    {
        home.arm(point, "crash");
        assert!(!home.run(&["create", "agent"]).status.success() && !home.is_armed(point));
        assert_eq!((home.list(&["ls"]).len(), home.vmms().len()), (is_created.into(), is_created.into()));
        eventually("its directory is cleared", || home.files("vms").is_empty() != is_created);
    }
    assert_eq!(home.sh("agent", "echo whole"), "whole");

    // Only what is provably Torpor's own is litter.
    let foreign = ["vms/notes.txt", "warm/notes.txt", "artifacts/notes.txt"].map(|file| home.path.join(file));
    foreign.iter().for_each(|file| std::fs::write(file, "mine").unwrap());
    home.kill_orchestrator();
    home.ok(&["rm", "agent", "--purge", "--yes"]);
    assert!(foreign.iter().all(|file| file.exists()));
}

#[test]
fn every_failure_point_is_reached_by_a_test() {
    let sources = |directory: &str| -> String {
        let files = files_under(&Path::new(env!("CARGO_MANIFEST_DIR")).join(directory));
        files
            .iter()
            .filter(|file| file.extension().is_some_and(|it| it == "rs"))
            .map(|file| std::fs::read_to_string(file).unwrap())
            .collect()
    };
    let (product, tests) = (sources("src"), sources("tests"));
    let points: BTreeSet<&str> =
        product.split("failpoint(\"").skip(1).map(|rest| rest.split('"').next().unwrap()).collect();
    let untested: Vec<&&str> =
        points.iter().filter(|point| !tests.contains(&format!("\"{point}\""))).collect();
    assert!(points.len() > 20 && untested.is_empty(), "{untested:?}");
}

/// The same throws for the same seed.
pub struct Dice(blake3::OutputReader);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof())
    }

    pub fn below(&mut self, bound: usize) -> usize {
        let mut bytes = [0; 4];
        self.0.fill(&mut bytes);
        u32::from_le_bytes(bytes) as usize % bound
    }
}

pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn random_kills(kills: u32, seed: u64) {
    let mut dice = Dice::new(seed);
    let mut below = |bound| dice.below(bound);
    let mut model = Model::new();
    // How long each verb takes here, so that the kills are spread over its whole length on any host.
    let mut durations = BTreeMap::<String, Duration>::new();
    let (mut killed, mut interrupted) = (0, 0);
    while killed < kills {
        let vms: Vec<String> = model.journals.keys().cloned().collect();
        let (vm, last) = (vms[below(vms.len())].clone(), vms[vms.len() - 1].clone());
        let snapshot = model.snapshots[below(model.snapshots.len())].0.clone();
        let request: Vec<&str> = match below(25) {
            0..2 => vec!["hibernate", &vm],
            2..4 | 24 => vec!["hibernate", &vm, "--standby"],
            4..7 => vec!["hibernate", &vm, "--cold"],
            7..11 => vec!["restore", &vm],
            11..13 => vec!["snapshot", &vm, "--json"],
            13..15 => vec!["restore", "a", "--snapshot", &snapshot],
            15..19 if vms.len() < 4 => vec!["fork", "a", "--count", "2"],
            15..19 => vec!["rm", &last, "--purge", "--yes"],
            19 => vec!["rm", &vm, "--yes"],
            20 | 21 => vec!["prune"],
            22 if kills > 20 => vec!["create", "new"],
            _ => vec!["stop"],
        };
        if request[0] == "restore" && request.len() == 2 {
            let flags: [&[&str]; 3] = [&[], &["--cold"], &["--standby"]];
            model.home.ok(&[&["hibernate", &vm], flags[below(3)]].concat());
        } else if below(2) == 0 {
            // A capture that builds on a snapshot, and not only the whole one that follows a restart.
            model.snapshot();
            model.write("a");
        } else if below(3) == 0 {
            // Every verb, and the kill, also meets a VM that is on standby.
            let target = vms.iter().find(|vm| request.contains(&vm.as_str())).unwrap_or(&vm);
            model.home.ok(&["hibernate", target, "--standby"]);
        }
        while model.snapshots.len() > 3 {
            let (doomed, _) = model.snapshots.remove(if model.snapshots[1].0 == snapshot { 2 } else { 1 });
            model.home.ok(&["prune", &doomed]);
        }

        let orchestrator = model.home.json(&["status"])["pid"].as_u64().unwrap();
        let kind = format!("{} {} {}", request[0], request.len(), request.contains(&"--standby"));
        let delay = durations.get(&kind).map(|duration| duration.mul_f64(below(1100) as f64 / 1000.0));
        let (start, mut client) = (Instant::now(), model.home.spawn(&request));
        while client.try_wait().unwrap().is_none() && delay.is_none_or(|delay| start.elapsed() < delay) {
            std::thread::sleep(Duration::from_millis(1));
        }
        let was_under_way = client.try_wait().unwrap().is_none();
        let took = start.elapsed();
        kill(orchestrator);
        let output = client.wait_with_output().unwrap();
        let acknowledged = output.status.success();
        assert!(acknowledged || was_under_way, "{request:?} failed by itself: {output:?}");
        if acknowledged && request[..] == ["snapshot", "a", "--json"] {
            let snapshot: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
            model.snapshots.push((text(&snapshot["id"]), model.journals["a"].clone()));
        }
        if !was_under_way {
            durations.insert(kind, took);
        }
        (killed, interrupted) = (killed + 1, interrupted + u32::from(!acknowledged));
        model.check(&request, acknowledged);
    }
    model.finish();
    println!(
        "{}: {killed} kills with seed {seed}, {interrupted} of them in the middle of a request; nothing was lost",
        backend()
    );
}

#[test]
#[ignore = "takes minutes; make crash-test runs it"]
fn seeded_random_kills_lose_nothing() {
    random_kills(setting("TORPOR_TEST_KILLS", 300) as u32, setting("TORPOR_TEST_SEED", 1));
}
