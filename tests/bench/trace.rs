//! `--idle auto` over a trace of real agents' calls: replayed, and then a slice of it on real guests.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::api::Connection;
use crate::common::*;
use crate::sleeper::{create, first_output, unconfined};
use crate::{Target, is_trial, report};

/// The slice runs this many times faster than the trace did, and so does the time before a sleep.
const SPEED: f64 = 5.0;
/// Standby lasts half a minute of the trace's, so that a short slice has enough slow calls to compare.
const SLICE_CONFIG: &str = "idle.auto_sleep_after = \"5200ms\"\nidle.auto_standby_for = \"6s\"";
const GUEST_GIB: f64 = 0.25;

fn trace_file() -> Option<String> {
    let file = std::env::var("TORPOR_BENCH_TRACE").ok();
    if file.is_none() {
        println!("not run: --idle auto over a trace, which make bench takes as TRACE=FILE.csv");
    }
    file
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
#[ignore = "a benchmark"]
fn auto_beside_five_minutes() {
    let Some(file) = trace_file() else { return };
    let auto = Home::new().json(&["replay", &file, "--idle", "auto", "--against", "5m"]);
    for (measure, key) in [("memory-hours", "memory_hours"), ("slow calls", "slow_calls")] {
        let ratio = number(&auto[key]) / number(&auto["against"][key]);
        report(&format!("a replay: {measure} with auto / with 5m"), ratio, "", Target::AtMost(0.5));
    }
    let captures = number(&auto["captures"]) / number(&auto["calls"]);
    report("a replay: captures a call with auto", captures, "", Target::AtMost(0.4));
}

/// For each of the trace's first agents, the seconds into the slice at which it calls.
fn slice_of(file: &str) -> Vec<Vec<f64>> {
    let (agents, length) = if is_trial() { (2, 45.0) } else { (16, 120.0) };
    let mut calls = BTreeMap::<usize, Vec<f64>>::new();
    let mut order = Vec::new();
    for row in csv::Reader::from_path(file).unwrap().deserialize::<(String, f64)>() {
        let (agent, seconds) = row.unwrap();
        if !order.contains(&agent) {
            order.push(agent.clone());
        }
        calls.entry(order.iter().position(|other| *other == agent).unwrap()).or_default().push(seconds);
    }
    let cut = |(index, times): (usize, Vec<f64>)| {
        // The agents start a second apart, so that their first sleeps do not all fall together.
        let moved = times.iter().map(|time| (time - times[0]) / SPEED + index as f64);
        moved.filter(|time| *time < length).collect()
    };
    calls.into_iter().take(agents).map(cut).collect()
}

/// What the meters say of a VM in the replay's unit: an hour is its whole memory for an hour.
fn memory_hours(home: &Home, vm: &str) -> f64 {
    let usage = home.json(&["usage"]);
    let metered = usage["vms"].as_array().unwrap().iter().find(|metered| metered["name"] == vm).unwrap();
    number(&metered["awake_hours"]) + number(&metered["standby_gib_hours"]) / GUEST_GIB
}

/// Makes one agent's calls, and returns its VM's memory-hours from the first until it holds nothing.
fn play(home: &Home, vm: &str, start: Instant, times: &[f64]) -> f64 {
    let wait_until = |time| std::thread::sleep(Duration::from_secs_f64(time).saturating_sub(start.elapsed()));
    wait_until(times[0]);
    Connection::open(home).post(&format!("/v1/vms/{vm}/set"), json!({ "idle": "auto" }));
    let before = memory_hours(home, vm);
    for &time in times {
        wait_until(time);
        Connection::open(home).first_output(vm);
    }
    eventually("its standby is over", || {
        std::thread::sleep(Duration::from_secs(2));
        text(&home.show(vm)["idle_decision"]).contains("no call, timer or approval is expected")
    });
    memory_hours(home, vm) - before
}

#[test]
#[ignore = "a benchmark"]
fn a_slice_on_real_guests() {
    if slowness() > 1 {
        return not_for_this_backend("guests in the emulated host cannot keep up with a trace");
    }
    let Some(file) = trace_file() else { return };
    let slice = slice_of(&file);
    let home = unconfined(SLICE_CONFIG);
    let vms = Vec::from_iter((0..slice.len()).map(|index| format!("agent-{index}")));
    let mut csv = String::from("agent,seconds\n");
    for (vm, times) in vms.iter().zip(&slice) {
        // A new VM's first capture is of all its memory, which no later one is.
        create(&home, vm, "256MiB", "");
        home.ok(&["hibernate", vm]);
        first_output(&home, vm);
        times.iter().for_each(|time| writeln!(csv, "{vm},{time}").unwrap());
    }
    std::fs::write(home.scratch("slice.csv"), csv).unwrap();
    let replayed = home.json(&["replay", home.scratch("slice.csv").to_str().unwrap()]);

    let log_before = home.log().len();
    let start = Instant::now();
    let memory_hours: f64 = std::thread::scope(|scope| {
        let agents = Vec::from_iter(
            vms.iter().zip(&slice).map(|(vm, times)| scope.spawn(|| play(&home, vm, start, times))),
        );
        agents.into_iter().map(|agent| agent.join().unwrap()).sum()
    });
    let log = home.log().split_off(log_before);
    let count =
        |phrases: &[&str]| phrases.iter().map(|phrase| log.matches(phrase).count()).sum::<usize>() as f64;

    report("calls in the slice", number(&replayed["calls"]), "", Target::None);
    for (measure, real, replayed) in [
        ("memory-seconds", memory_hours * 3600.0, number(&replayed["memory_hours"]) * 3600.0),
        ("slow calls", count(&["ms, warm", "ms, cold"]), number(&replayed["slow_calls"])),
        ("hot calls", count(&["ms, hot"]), number(&replayed["hot_calls"])),
        ("captures", count(&["hibernated agent-", "stays awake"]), number(&replayed["captures"])),
    ] {
        let difference = 100.0 * (real - replayed).abs() / replayed.max(1.0);
        let measure = format!("{measure}: {real:.0} on real guests, {replayed:.0} replayed; they differ by");
        report(&measure, difference, "%", Target::AtMost(15.0));
    }
}
