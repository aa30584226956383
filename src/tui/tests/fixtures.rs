//! Made-up fleets. They are built from JSON, so that a new optional field does not break them.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::model::units::{GIB, MIB};
use crate::model::*;

const DAY: i64 = 86_400;

pub fn now() -> Timestamp {
    Timestamp::from_millis(1_800_000_000_000)
}

pub fn at(seconds_from_now: i64) -> Timestamp {
    Timestamp::from_millis(now().millis().saturating_add_signed(seconds_from_now * 1000))
}

fn build<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

pub fn vm_id(number: u32) -> VmId {
    VmId::parse(&format!("vm-{number:012x}")).unwrap()
}

pub fn action_id(number: u32) -> ActionId {
    ActionId::parse(&format!("act-{number:012x}")).unwrap()
}

pub fn snapshot_id(number: u32) -> SnapshotId {
    SnapshotId::parse(&format!("snap-{number:012x}")).unwrap()
}

pub fn running(number: u32, name: &str) -> Vm {
    let FullName { namespace, name } = name.parse().unwrap();
    build(json!({
        "id": vm_id(number), "name": name, "namespace": namespace, "state": "running", "pid": 4000 + number,
        "memory_bytes": 64 * MIB, "released_bytes": 0, "stored_bytes": 2 * MIB, "retain": "30d", "renew": false,
        "cpu_percent": 3.0, "memory_limit_bytes": 256 * MIB, "cpus": 1, "disk_bytes": 4 * GIB, "image": "default",
        "backend": "qemu", "accelerator": "tcg", "labels": {}, "created_at": at(-DAY), "warnings": [],
        "idle": "5m", "kept_awake_by": [], "held": false, "ports": [], "forwards": [], "egress": [],
        "namespace_egress": [], "isolated": false, "refused": [],
    }))
}

pub fn asleep(number: u32, name: &str, seconds_left: i64) -> Vm {
    Vm {
        state: VmState::Hibernated,
        pid: None,
        tier: Some(Tier::Warm),
        cpu_percent: None,
        memory_bytes: 0,
        released_bytes: 70 * MIB,
        slept_at: Some(at(seconds_left - 30 * DAY)),
        expires_at: Some(at(seconds_left)),
        ..running(number, name)
    }
}

pub fn fork_of(parent: &Vm, child: Vm) -> Vm {
    Vm { parent: Some(parent.name.clone()), parent_id: Some(parent.id.clone()), ..child }
}

pub fn restore(vm: &Vm, age: i64, millis: f64, temperature: &str, at_once: u32) -> Restore {
    build(json!({
        "vm_id": vm.id, "name": vm.name, "namespace": vm.namespace, "at": at(-age),
        "latency_ms": millis, "temperature": temperature,
        "phases": {
            "queue": 0.0, "memory": millis * 0.3, "spawn": millis * 0.2, "load": millis * 0.3,
            "guest": millis * 0.15, "checks": millis * 0.05,
        },
        "conditions": {
            "tier": temperature, "cached_fraction": if temperature == "warm" { 1.0 } else { 0.0 },
            "memory_bytes": 256 * MIB, "backend": "qemu", "accelerator": "tcg", "concurrent_restores": at_once,
        },
        "checks": [
            {"name": "clock", "ok": true, "detail": "set forward by 4m 2s"},
            {"name": "hooks", "ok": millis < 1000.0, "detail": "1 hook ran", "duration_ms": millis * 0.04},
        ],
    }))
}

pub fn snapshot(number: u32, vm: &Vm, cause: &str, latest: bool) -> Snapshot {
    build(json!({
        "id": snapshot_id(number), "vm": vm.name, "vm_id": vm.id, "namespace": vm.namespace, "depth": "full",
        "tier": if latest { "warm" } else { "cold" }, "cause": cause, "stored_bytes": 16 * MIB,
        "written_bytes": MIB, "paused_ms": 41.0, "created_at": at(-600 * i64::from(number)),
        "expires_at": (!latest).then(|| at(12 * DAY)), "latest": latest,
        "needs": {
            "backend": "qemu", "accelerator": "tcg", "vmm_version": "7.2.0", "cpu_vendor": "GenuineIntel",
            "cpu_model": "Xeon", "cpu_features": [], "host_kernel": "6.1.0", "guest_kernel": "6.1.0",
            "base_image": "5f1c", "memory_bytes": 256 * MIB, "cpus": 1,
        },
    }))
}

pub fn request(number: u32, vm: &Vm, risk: &str, command: &str) -> Action {
    build(json!({
        "id": action_id(number), "vm": vm.name, "vm_id": vm.id, "namespace": vm.namespace, "risk": risk,
        "state": "pending", "command": command, "reason": "the customer was charged twice",
        "requested_by": "agent", "created_at": at(-480), "expires_at": at(3120), "snapshot": snapshot_id(1),
        "stdout": "", "stderr": "", "revision": 1, "approvals_needed": 1,
    }))
}

fn undo(command: &str) -> Option<Compensation> {
    build(json!({"command": command, "state": "ready", "allowance": {}, "stdout": "", "stderr": ""}))
}

pub fn evidence() -> Evidence {
    let diff = "@@ -1,2 +1,2 @@\n order,state\n-1182,paid\n+1182,refunding\n";
    build(json!({
        "gathered_at": at(-470), "snapshot": snapshot_id(1), "restored_ms": 91.0,
        "scripts": [{"path": "/usr/bin/refund", "digest": "5f1c", "text": "#!/bin/sh\nexec pay --back \"$@\"\n"}],
        "dry_run": {
            "outcome": "not_testable", "summary": "not testable: it needs the network", "exit_code": 1,
            "stdout": "order 1182 found\n", "stderr": "connection refused\n", "dropped_bytes": 0,
            "connections": ["pay.example:443"],
            "changes": {
                "files": [{"path": "/workspace/orders.csv", "change": "modified", "detail": "", "diff": diff}],
                "unlisted": 0,
            },
        },
    }))
}

pub fn refusal(host: &str) -> RefusedEgress {
    build(json!({
        "host": host, "port": 443, "reason": "no rule allows it", "rule": format!("{host}:443"), "count": 3,
        "last_at": at(-70),
    }))
}

pub fn audit() -> Vec<AuditEntry> {
    let steps =
        [("requested", Some("agent")), ("pending", None), ("approved", Some("root")), ("ended", None)];
    let entry = |(seq, (event, by)): (i64, (&str, Option<&str>))| {
        build(json!({
            "seq": seq, "at": at(20 * seq - 500), "event": event, "by": by, "namespace": "default", "vm": "coder-17",
            "action": action_id(2), "risk": "high", "state": "succeeded", "command": "./migrate up",
            "previous": "9c41", "hash": "e07b",
        }))
    };
    let operation = |seq: i64, event: &str, verb: &str, command: &str| {
        build(json!({
            "seq": seq, "at": at(20 * seq - 500), "event": event, "by": "root", "namespace": "default",
            "vm": "coder-17", "verb": verb, "from": "root, process 4211", "command": command,
            "previous": "9c41", "hash": "e07b",
        }))
    };
    let exec = operation(5, "operation", "exec", "login --password [redacted]");
    let operations = [
        AuditEntry { hidden_bytes: Some(12), cut_bytes: Some(4000), ..exec },
        operation(6, "operation_failed", "cp", "/etc/shadow"),
    ];
    (1..).zip(steps).map(entry).chain(operations).collect()
}

pub fn log(age: i64, level: LogLevel, message: &str) -> LogLine {
    LogLine { at: at(-age), level, target: "torpor::fleet::vm".into(), message: message.into() }
}

pub fn sample(at: Timestamp, released_bytes: u64, vms: &[(u32, u64)]) -> Sample {
    let vms =
        vms.iter().map(|&(id, bytes)| json!({"id": vm_id(id), "memory_bytes": bytes, "cpu_percent": 1.0}));
    build(json!({"at": at, "released_bytes": released_bytes, "vms": vms.collect::<Vec<_>>()}))
}

pub fn fleet(vms: Vec<Vm>) -> Overview {
    let stored: u64 = vms.iter().map(|vm| vm.stored_bytes).sum();
    let status = json!({
        "pid": 1, "backend": "qemu", "accelerator": "tcg", "version": "0.1.0", "host": "build-7",
        "host_memory_bytes": 24 * GIB, "stored_bytes": stored, "warm_bytes": 5 * stored,
        "warm_budget_bytes": 8 * GIB, "logical_bytes": 15 * stored,
        "pool": { "processes": u32::from(stored > 0) * 2, "memory_bytes": u64::from(stored > 0) * 20 * MIB },
    });
    let empty = json!({
        "status": status, "vms": [], "snapshots": [], "actions": [], "restores": [], "samples": [], "logs": [],
    });
    Overview { vms, ..build(empty) }
}

/// In the order listed: billing-bot (1), coder-17 (2) and its forks (3, 4), old-job (5), report-9 (6), and
/// team/etl (7).
pub fn busy() -> Overview {
    let billing = Vm { pinned: Some("a request waits".into()), ..asleep(1, "billing-bot", DAY) };
    let mut coder = Vm { memory_bytes: 212 * MIB, stored_bytes: 48 * MIB, ..running(2, "coder-17") };
    coder.health = Some(Box::new(health()));
    coder.labels.insert("task".into(), "refactor".into());
    (coder.sleeps_at, coder.woken_by) = (Some(at(252)), Some(idle::WakeCause::Connection));
    (coder.ports, coder.egress) = (build(json!(["8080:80"])), build(json!(["code.example:443"])));
    coder.refused = vec![refusal("packages.example")];
    coder.last_wake = Some(restore(&coder, 20, 84.0, "warm", 1));
    let mut report = Vm { tier: Some(Tier::Cold), ..asleep(6, "report-9", 10_920) };
    report.last_wake = Some(restore(&report, 300, 1240.0, "cold", 4));
    let expired = Vm {
        state: VmState::Expired,
        tier: None,
        deletes_at: Some(at(6 * DAY)),
        ..asleep(5, "old-job", -DAY)
    };
    let failed = Vm { state: VmState::Failed, memory_bytes: 0, cpu_percent: None, ..running(7, "team/etl") };

    let wakes = (0..14).map(|index| match index % 4 {
        1 => restore(&report, 1800 - 100 * index, 240.0 + 100.0 * index as f64, "cold", 1 + index as u32 / 3),
        _ => restore(&coder, 1800 - 100 * index, 60.0 + (index * 37 % 70) as f64, "warm", 1),
    });
    let samples = (0..60).map(|index| match index {
        20..35 => sample(at(2 * index - 120), 340 * MIB, &[(3, 64 * MIB)]),
        _ => sample(at(2 * index - 120), 210 * MIB, &[(2, (92 + 2 * index as u64) * MIB), (3, 64 * MIB)]),
    });
    let done = Action {
        state: ActionState::Succeeded,
        exit_code: Some(0),
        decided_by: Some("root".into()),
        ended_at: Some(at(-400)),
        stdout: "applied 3 migrations\n".into(),
        started_at: Some(at(-410)),
        compensation: undo("./migrate down"),
        ..request(2, &coder, "high", "./migrate up")
    };
    let refund = Action {
        risk_reason: "refund moves money".into(),
        evidence: Some(evidence()),
        compensation: undo("charge --order 1182 --amount 40.00"),
        delay_seconds: 300,
        ..request(1, &billing, "critical", "refund --order 1182 --amount 40.00")
    };
    let blocked = Vm {
        blocked: Some("the check database failed".into()),
        sleeps_at: Some(at(40)),
        ..running(3, "coder-17-1")
    };
    Overview {
        snapshots: vec![
            snapshot(1, &billing, "action", true),
            snapshot(2, &coder, "hibernate", true),
            snapshot(3, &coder, "manual", false),
            snapshot(4, &report, "hibernate", true),
            snapshot(5, &expired, "hibernate", true),
        ],
        actions: vec![refund, done],
        restores: wakes.collect(),
        samples: samples.collect(),
        logs: vec![
            log(90, LogLevel::Info, "hibernated coder-17"),
            log(60, LogLevel::Debug, "the warm copy was patched"),
            log(
                50,
                LogLevel::Warn,
                "report-9 expires in 3h; extend its retention, or wake it, to keep its data",
            ),
            log(20, LogLevel::Error, "team/etl failed: its VMM exited"),
        ],
        ..fleet(vec![
            fork_of(&coder, blocked),
            fork_of(&coder, asleep(4, "coder-17-2", 30 * DAY - 60)),
            billing,
            coder,
            expired,
            report,
            failed,
        ])
    }
}

pub fn health() -> Health {
    Health {
        at: now(),
        memory_used_bytes: 96 * MIB,
        memory_bytes: 256 * MIB,
        disk_used_bytes: GIB,
        disk_bytes: 4 * GIB,
        pressure: Some(Pressure { cpu: 12.0, memory: 0.0, io: 1.0 }),
        received_bytes_per_second: 48_000,
        sent_bytes_per_second: 2000,
        ..Health::default()
    }
}

/// `base` (0) with 294 sleeping forks, and five more that are each in another kind of trouble.
pub fn troubled() -> Overview {
    let base = asleep(0, "base", 29 * DAY);
    let sick = |number, name, health| Vm { health: Some(Box::new(health)), ..running(number, name) };
    let oom_kill = Some(OomKill { at: at(-90), program: Some("python3".into()) });
    let five = [
        Vm {
            cpu_percent: Some(99.0),
            ..sick(1, "hog", Health { busy_since: Some(at(-600)), busiest: Some("make".into()), ..health() })
        },
        sick(2, "hoarder", Health { disk_used_bytes: 4 * GIB, ..health() }),
        sick(3, "glutton", Health { oom_kills: 1, last_oom_kill: oom_kill, ..health() }),
        Vm {
            state: VmState::Failed,
            reason: Some("its VMM was killed by signal 9".into()),
            pid: None,
            cpu_percent: None,
            memory_bytes: 0,
            ..running(4, "victim")
        },
        Vm {
            usual_absence_seconds: Some(9 * DAY as u64),
            longest_absence_seconds: Some(33 * DAY as u64),
            ..asleep(5, "forgotten", 18_000)
        },
    ];
    let sleepers = (6..300).map(|number| asleep(number, &format!("base-{number}"), 29 * DAY));
    let forks = five.into_iter().chain(sleepers).map(|vm| fork_of(&base, vm));
    fleet(forks.chain([base.clone()]).collect())
}

pub fn processes() -> Vec<GuestProcess> {
    let process = |pid: u32, command: &str, cpu: f32, mebibytes: u64| {
        build(json!({
            "pid": pid, "user": "root", "program": command.split(' ').next(), "command": command,
            "cpu_percent": cpu, "memory_bytes": mebibytes * MIB, "started": 7 * pid,
        }))
    };
    vec![
        process(412, "make -j4 test", 97.0, 12),
        process(88, "python3 agent.py \x1b[2J", 1.5, 61),
        process(1, "/init", 0.0, 2),
    ]
}

pub fn timeline() -> Vec<TimelineEntry> {
    let entries = [
        ("orchestrator", None, None, "the orchestrator started: Torpor 0.1.0, pid 1"),
        ("settings", Some("coder-17"), Some("root"), "set idle=5m"),
        ("sleep", Some("coder-17"), None, "hibernated coder-17, which had nothing to do"),
        ("wake", Some("coder-17"), Some("ci"), "restored coder-17 in 84 ms, warm, for a command"),
        (
            "health",
            Some("coder-17"),
            None,
            "coder-17 ran out of its 256 MiB of memory, and the OOM killer ended python3",
        ),
    ];
    type Fields<'a> = (&'a str, Option<&'a str>, Option<&'a str>, &'a str);
    let entry = |(id, (kind, vm, by, message)): (i64, Fields)| {
        build(json!({
            "id": id, "at": at(60 * id - 400), "type": kind, "vm": vm, "namespace": vm.map(|_| "default"),
            "vm_id": vm.map(|_| vm_id(2)), "by": by, "message": message,
        }))
    };
    (1..).zip(entries).map(entry).collect()
}

/// Nine minutes of measurements, with a sleep in the middle.
pub fn graphs() -> Graphs {
    let point = |index: u64| GraphPoint {
        at: at(5 * index as i64 - 540),
        cpu_percent: (index * 37 % 100) as f32,
        memory_bytes: (100 + index) * MIB,
        released_bytes: 210 * MIB,
        guest_memory_bytes: (60 + index) * MIB,
        guest_disk_bytes: (600 + 4 * index) * MIB,
        received_bytes_per_second: index % 9 * 6000,
        sent_bytes_per_second: 0,
    };
    Graphs { step_seconds: 5, points: (0..40).chain(60..108).map(point).collect(), wakes: Vec::new() }
}

pub fn disk() -> DiskReport {
    build(json!({
        "home_bytes": 831 * MIB, "free_bytes": 52 * GIB,
        "parts": [
            {"name": "warm copies", "bytes": 484 * MIB}, {"name": "disks and logs of VMs", "bytes": 143 * MIB},
            {"name": "reserve for a full disk", "bytes": 144 * MIB}, {"name": "snapshots", "bytes": 60 * MIB},
        ],
        "savings": [
            {"bytes": 140 * MIB, "what": "the warm copy of billing-bot", "command": "torpor hibernate --cold billing-bot"},
            {"bytes": 16 * MIB, "what": "all of old-job, which is expired", "command": "torpor rm --purge old-job"},
        ],
    }))
}
