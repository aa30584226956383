//! `usage`.

use serde_json::{Value, json};

use crate::common::*;

const PRICES: &str =
    "[prices]\ncurrency = 'EUR'\ncpu_hour = 3600\nmemory_gib_hour = 2\nstorage_gib_month = 730";

/// CPU, memory, storage and always-on memory.
fn amounts(line: &Value) -> [f64; 4] {
    ["cpu_seconds", "memory_gib_hours", "storage_gib_hours", "always_on_memory_gib_hours"]
        .map(|amount| line[amount].as_f64().unwrap())
}

#[test]
fn a_sleeping_vm_accrues_only_storage_and_totals_outlast_crashes_and_deletion() {
    let home = Home::new();
    let now = || amounts(&home.json(&["usage"])["total"]);
    let is_same = |a: f64, b: f64| (a - b).abs() <= a * 1e-9;
    home.ok(&["create", "team/007"]);
    let running = home.json(&["usage"]);
    assert_eq!((&running["vms"][0]["name"], &running["total"]["cost"]), (&json!("007"), &Value::Null));
    let [cpu, memory, storage, _] = amounts(&running["total"]);
    assert!(cpu > 0.0 && storage == 0.0, "{running}");

    // The boot's CPU time is in the VMM's own count, and must not be added again by the next orchestrator.

    home.kill_orchestrator();
    let adopted = now();
    let ticks_of = |pid: u64| {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        let ticks = stat.rsplit(") ").next().unwrap().split(' ').skip(11).take(4);
        ticks.map(|it| it.parse::<f64>().unwrap()).sum::<f64>()
    };
    let used = home.all_processes_of_vms().into_iter().map(ticks_of).sum::<f64>() / 100.0;
    assert!((cpu..used + 0.001).contains(&adopted[0]) && adopted[1] > memory, "{cpu} {used} {adopted:?}");

    home.ok(&["hibernate", "team/007"]);
    let asleep = now();
    home.configure(PRICES);
    home.kill_orchestrator();
    let later = now();
    assert!(is_same(later[0], asleep[0]) && is_same(later[1], asleep[1]), "{asleep:?} {later:?}");
    assert!(later[2] > asleep[2] && later[3] > asleep[3], "{asleep:?} {later:?}");

    let priced = &home.json(&["usage", "--namespace", "team"])["namespaces"][0];
    let [cpu, memory, storage, always_on] = amounts(priced);
    assert!(is_same(priced["cost"].as_f64().unwrap(), cpu + 2.0 * memory + storage), "{priced}");
    assert!(is_same(priced["always_on_cost"].as_f64().unwrap(), cpu + 2.0 * always_on), "{priced}");
    assert_eq!(home.json(&["usage", "--namespace", "other"])["namespaces"], json!([]));
    let (table, csv) = (home.ok(&["usage"]), home.ok(&["usage", "--csv"]));
    assert!(["team/007", "team/*", "COST EUR", "ALWAYS ON"].iter().all(|it| table.contains(it)), "{table}");
    assert!(csv.contains("\nvm,team,'007,vm-") && csv.contains("\nnamespace,team,,,"), "{csv}");
    assert_eq!(home.state("team/007"), "hibernated");

    home.ok(&["rm", "team/007", "--purge", "--yes"]);
    home.ok(&["stop"]);
    let (report, last) = (home.json(&["usage"]), now());
    assert_eq!((&report["vms"], amounts(&report["namespaces"][0])), (&json!([]), last));
    assert!(is_same(last[0], cpu) && last[2] >= storage, "{last:?}");
}
