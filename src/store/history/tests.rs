//! The history file: what it gives back, and that it stays within its limits.

use std::time::Duration;

use super::*;
use crate::host::files::allocated_bytes;
use crate::model::units::{DAY, MIB};
use crate::model::*;

/// The bound that the manual states.
const LARGEST_HISTORY_BYTES: u64 = 160 * MIB;

fn at(seconds: u64) -> Timestamp {
    Timestamp::from_millis(1_800_000_000_000) + Duration::from_secs(seconds)
}

fn vm_id(number: u64) -> VmId {
    VmId::from_random((number << 16).to_be_bytes())
}

fn entry(seconds: u64, name: &str, kind: EventType, by: Option<&str>) -> TimelineEntry {
    let name: FullName = name.parse().unwrap();
    TimelineEntry {
        id: 0,
        at: at(seconds),
        vm_id: Some(vm_id(name.name.as_str().len() as u64)),
        vm: Some(name.name),
        namespace: Some(name.namespace),
        kind,
        by: by.map(String::from),
        message: format!("at {seconds}"),
    }
}

fn wake(seconds: u64, namespace: &str, latency_ms: f64) -> Restore {
    let check = serde_json::json!({ "name": "h".repeat(200), "ok": true, "detail": "d".repeat(500), "duration_ms": 1.5 });
    let conditions = serde_json::json!({
        "tier": "warm", "cached_fraction": 1.0, "memory_bytes": 1, "backend": "qemu", "accelerator": "tcg",
        "concurrent_restores": 1,
    });
    let wake = serde_json::json!({
        "vm_id": vm_id(1), "name": "n".repeat(63), "namespace": namespace, "at": at(seconds), "latency_ms": latency_ms,
        "temperature": "warm", "phases": Phases::default(), "conditions": conditions, "checks": vec![check; 8],
    });
    serde_json::from_value(wake).unwrap()
}

fn measurement(seconds: u64, vm: Option<VmId>, figure: u64) -> Measurement {
    let point = GraphPoint {
        at: at(seconds),
        cpu_percent: figure as f32,
        memory_bytes: figure,
        guest_disk_bytes: figure,
        ..GraphPoint::default()
    };
    Measurement { vm, point }
}

#[test]
fn the_timeline_is_read_back_by_vm_kind_person_and_time_after_it_is_opened_again() {
    let home = tempfile::tempdir().unwrap();
    let entries = vec![
        entry(0, "a", EventType::Sleep, Some("root")),
        entry(10, "team/bb", EventType::Wake, None),
        entry(20, "a", EventType::Failure, None),
    ];
    HistoryFile::open(home.path()).unwrap().write(&Batch { entries, ..Batch::default() }, at(20)).unwrap();

    let history = HistoryFile::open(home.path()).unwrap();
    let all = Selection { limit: 10, ..Selection::default() };
    let ids = |selection| {
        Vec::from_iter(history.timeline().select(&selection).unwrap().iter().map(|entry| entry.id))
    };
    assert_eq!(ids(all.clone()), [1, 2, 3]);
    assert_eq!(ids(Selection { vm_name: "a".parse().ok(), ..all.clone() }), [1, 3]);
    assert_eq!(ids(Selection { vm_id: Some(vm_id(2)), ..all.clone() }), [2]);
    assert_eq!(ids(Selection { namespaces: Some(vec!["team".parse().unwrap()]), ..all.clone() }), [2]);
    assert_eq!(ids(Selection { kinds: vec![EventType::Wake, EventType::Failure], ..all.clone() }), [2, 3]);
    assert_eq!(ids(Selection { by: Some("root".into()), ..all.clone() }), [1]);
    assert_eq!(ids(Selection { by: Some("' OR 1 --".into()), ..all.clone() }), [0; 0]);
    assert_eq!(ids(Selection { since: Some(at(5)), until: Some(at(15)), ..all.clone() }), [2]);
    assert_eq!(ids(Selection { limit: 2, ..all.clone() }), [2, 3]);
    assert_eq!(ids(Selection { limit: 1, after: Some(1), ..all }), [2]);
}

#[test]
fn a_flood_of_refusals_pushes_out_no_failure() {
    let mut history = HistoryFile::in_memory().unwrap();
    let flood = (0..21_000).map(|_| entry(1, "a", EventType::Refusal, None));
    let entries = [entry(0, "a", EventType::Failure, None)].into_iter().chain(flood).collect();
    history.write(&Batch { entries, ..Batch::default() }, at(1)).unwrap();
    let kept = history.timeline().select(&Selection { limit: u32::MAX, ..Selection::default() }).unwrap();
    assert_eq!((kept.len(), kept[0].kind), (20_001, EventType::Failure));
}

#[test]
fn a_longer_span_has_coarser_steps_with_mean_rates_peak_sizes_and_the_slowest_wake() {
    let mut history = HistoryFile::in_memory().unwrap();
    let measurements =
        vec![measurement(0, None, 10), measurement(60, None, 30), measurement(60, Some(vm_id(1)), 7)];
    let wakes = vec![wake(0, "default", 900.0), wake(60, "default", 100.0)];
    history.write(&Batch { measurements, wakes, ..Batch::default() }, at(60)).unwrap();

    let read = |vm: Option<VmId>, span| history.graphs().read(vm.as_ref(), span, at(100)).unwrap();
    let figures = |graphs: &Graphs| {
        Vec::from_iter(graphs.points.iter().map(|point| (point.cpu_percent, point.memory_bytes)))
    };
    let hour = read(None, Duration::from_secs(3600));
    assert_eq!((hour.step_seconds, figures(&hour), hour.wakes.len()), (5, vec![(10.0, 10), (30.0, 30)], 2));
    let week = read(None, 7 * DAY);
    assert_eq!((week.step_seconds, figures(&week)), (1800, vec![(20.0, 30)]));
    assert_eq!(Vec::from_iter(week.wakes.iter().map(|wake| wake.latency_ms)), [900.0]);
    assert_eq!(figures(&read(Some(vm_id(1)), DAY)), [(7.0, 7)]);
}

#[test]
fn an_orchestrator_that_noted_no_end_is_found_out_once() {
    let history = HistoryFile::in_memory().unwrap();
    history.begin_serving(at(0)).unwrap();
    assert_eq!([history.take_unclean_stop(), history.take_unclean_stop()], [Ok(Some(at(0))), Ok(None)]);
    history.begin_serving(at(5)).unwrap();
    history.end_serving().unwrap();
    assert_eq!(history.take_unclean_stop(), Ok(None));
}

#[test]
fn a_damaged_file_is_put_aside() {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join(HISTORY_FILE), [7; 8192]).unwrap();
    assert_eq!(HistoryFile::open(home.path()).unwrap().timeline().latest(), Ok(None));
    assert_eq!(std::fs::read(home.path().join("history.damaged")).unwrap(), [7; 8192]);
}

/// More of everything than the limits allow, with the longest texts, for eight days.
#[test]
#[ignore = "a benchmark; make bench runs it"]
fn a_week_of_history_stays_within_its_bound() {
    let home = tempfile::tempdir().unwrap();
    let mut history = HistoryFile::open(home.path()).unwrap();
    let long_name = format!("{0}/{0}", "n".repeat(63));
    let week = 8 * DAY.as_secs();
    let mut largest = 0;
    let mut seconds = 0;
    while seconds < week {
        let mut batch = Batch::default();
        let vms = (0..400).map(|number| Some(vm_id(number))).chain([None]);
        batch.measurements.extend(vms.map(|vm| measurement(seconds, vm, 1 << 40)));
        batch.wakes.extend((0..12).map(|number| wake(seconds, &format!("{number:n<63}"), 123.456)));
        for kind in [EventType::Wake, EventType::Refusal, EventType::Failure, EventType::Approval] {
            let longest = TimelineEntry {
                message: "m".repeat(999),
                ..entry(seconds, &long_name, kind, Some(&long_name))
            };
            batch.entries.extend(vec![longest; 50]);
        }
        history.write(&batch, at(seconds)).unwrap();
        let files = database::files_of(&home.path().join(HISTORY_FILE));
        largest = largest.max(files.iter().map(|file| allocated_bytes(file)).sum());
        // Every step of every resolution that still reaches this far back gets a measurement.
        let finest =
            RESOLUTIONS.iter().find(|resolution| week - seconds <= resolution.reach.as_secs() + 1800);
        seconds += finest.unwrap_or(&RESOLUTIONS[2]).step.as_secs();
    }
    println!(
        "a week of history at every limit: {} MiB of at most {}",
        largest / MIB,
        LARGEST_HISTORY_BYTES / MIB
    );
    assert!(largest <= LARGEST_HISTORY_BYTES);
    assert!(history.graphs().read(None, 7 * DAY, at(week)).unwrap().points.len() >= 336);
}
