//! Benchmarks on real guests. They report figures beside their targets; `make bench` runs them.

#[path = "../common/mod.rs"]
mod common;
mod network;
mod store;
mod wake;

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
