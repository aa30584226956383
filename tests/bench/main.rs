//! Benchmarks on real guests. They report figures beside their targets; `make bench` runs them.

mod agent;
mod api;
mod bare;
#[cfg(feature = "kubernetes")]
#[path = "../kubernetes/cluster/mod.rs"]
mod cluster;
#[path = "../common/mod.rs"]
mod common;
mod console;
mod contest;
mod e2b;
mod earlier;
mod gate;
mod gvisor;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod means;
mod network;
mod scale;
mod share;
mod sleeper;
mod standby;
mod store;
#[path = "../console/terminal.rs"]
mod terminal;
mod tls;
mod trace;
mod wake;
#[expect(dead_code, reason = "the tests use the rest of it")]
#[path = "../vm/boundary/server.rs"]
mod web_server;

/// With `TORPOR_BENCH_TRIAL` set, the benchmarks of wakes run once and small. That shows only that they work.
fn is_trial() -> bool {
    std::env::var_os("TORPOR_BENCH_TRIAL").is_some()
}

/// The middle of some measurements.
fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

enum Target {
    AtLeast(f64),
    AtMost(f64),
    None,
}

/// Prints one line of the report. A miss is said, and fails nothing: timings vary from host to host.
fn report(measure: &str, value: f64, unit: &str, target: Target) {
    let verdict = |met: bool| if met { "met" } else { "MISSED" };
    let target = match target {
        Target::AtLeast(least) => format!("at least {least}: {}", verdict(value >= least)),
        Target::AtMost(most) => format!("at most {most}: {}", verdict(value <= most)),
        Target::None => String::new(),
    };
    println!("{:11} {measure:68} {value:9.2} {unit:5} {target}", common::backend());
}

fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / common::MIB as f64
}

/// The number after `key` in a file of `/proc`.
fn figure(text: &str, key: &str) -> u64 {
    let rest = text.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

fn proc_file(pid: &serde_json::Value, name: &str) -> String {
    std::fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap()
}

/// A script that fills a guest's memory with random bytes, so that no two pages are alike and none compresses.
fn filling(name: &str, mebibytes: u64) -> String {
    format!(
        "mount -o remount,size=95% /dev/shm; dd if=/dev/urandom of=/dev/shm/{name} bs=1M count={mebibytes} iflag=fullblock 2>&1; "
    )
}
