//! Times several ways of doing one thing in turn, so that the host's moods fall on all alike, and plots them.

use std::fmt::Write;
use std::sync::Mutex;
use std::time::Instant;

use crate::common::backend;
use crate::{is_trial, median};

/// Readies itself, and returns the milliseconds that the part which counts took.
pub type Entrant<'a> = (&'a str, &'a mut dyn FnMut() -> f64);

/// Each entrant's name, and its least, middle and greatest time.
type Heat = Vec<(String, [f64; 3])>;

static HEATS: Mutex<Vec<(String, Heat)>> = Mutex::new(Vec::new());

/// What `work` returns is dropped after the clock has stopped.
pub fn timed<T>(work: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    let _kept = work();
    start.elapsed().as_secs_f64() * 1000.0
}

/// Fewer on Firecracker, where an emulated host makes each run long.
pub fn runs(on_qemu: usize, on_firecracker: usize) -> usize {
    if backend() == "qemu" { on_qemu } else { on_firecracker }
}

/// How many runs to make where `usual` are planned. `TORPOR_BENCH_RUNS` replaces that.
pub fn runs_to_make(usual: usize) -> usize {
    let usual = if is_trial() { 1 } else { usual };
    std::env::var("TORPOR_BENCH_RUNS").map_or(usual, |runs| runs.parse().unwrap())
}

/// The medians.
pub fn contest<const N: usize>(title: &str, runs: usize, mut entrants: [Entrant; N]) -> [f64; N] {
    let runs = runs_to_make(runs);
    let mut times = [const { Vec::new() }; N];
    for _ in 0..runs {
        entrants.iter_mut().zip(&mut times).for_each(|((_, run), times)| times.push(run()));
    }
    let spread = |times: Vec<f64>| {
        [
            times.iter().copied().fold(f64::MAX, f64::min),
            median(times.clone()),
            times.into_iter().fold(0.0, f64::max),
        ]
    };
    let spreads = times.map(spread);
    let heat: Heat = entrants.iter().map(|(name, _)| name.to_string()).zip(spreads).collect();
    for (name, [least, middle, most]) in &heat {
        let measure = format!("{title}: {name}");
        println!(
            "{:11} {measure:68} {middle:9.2} ms    from {least:.0} to {most:.0}, {runs} runs",
            backend()
        );
    }
    let mut heats = HEATS.lock().unwrap();
    heats.push((title.into(), heat));
    std::fs::write(concat!(env!("CARGO_TARGET_TMPDIR"), "/bench.svg"), plot(&heats)).unwrap();
    spreads.map(|[_, middle, _]| middle)
}

/// A bar for each median and a line for its spread. Each heat has its own scale.
fn plot(heats: &[(String, Heat)]) -> String {
    const LEFT: f64 = 290.0;
    const WIDTH: f64 = 380.0;
    let (mut body, mut y) = (String::new(), 8.0);
    for (title, heat) in heats {
        y += 26.0;
        write!(body, r#"<text x="12" y="{y}" font-weight="bold">{title}</text>"#).unwrap();
        let scale = WIDTH / heat.iter().map(|(_, spread)| spread[2]).fold(0.0, f64::max);
        for (name, spread) in heat {
            y += 20.0;
            let [least, middle, most] = spread.map(|time| (LEFT + time * scale).round());
            let colour = if name.starts_with("Torpor") { "#2a7ab9" } else { "#a8adb3" };
            let (top, line, length, label, time) = (y - 12.0, y - 5.0, middle - LEFT, most + 6.0, spread[1]);
            writeln!(
                body,
                r##"<text x="24" y="{y}">{name}</text><rect x="{LEFT}" y="{top}" width="{length}" height="14" fill="{colour}"/><path d="M{least} {line}H{most}" stroke="#222"/><text x="{label}" y="{y}">{time:.0} ms</text>"##
            )
            .unwrap();
        }
    }
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="750" height="{}" font-family="sans-serif" font-size="13" fill="#222"><rect width="100%" height="100%" fill="white"/>
{body}</svg>
"##,
        y + 18.0
    )
}
