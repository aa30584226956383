//! What a default guest costs, beside what it cost with an earlier commit.

use std::path::Path;

use crate::common::*;
use crate::contest::{contest, runs};
use crate::sleeper::{Sleep, Via, unconfined, wake};
use crate::{Target, mebibytes, median, report};

/// Each is made and measured anew, since two boots never touch quite the same pages.
const GUESTS: usize = 3;

fn compare(measure: &str, unit: &str, earlier: f64, now: f64) {
    report(&format!("{measure}, earlier"), earlier, unit, Target::None);
    report(&format!("{measure}, now"), now, unit, Target::None);
    report(&format!("{measure}, now / earlier"), now / earlier, "x", Target::AtMost(1.1));
}

/// The memory of a booted idle guest, its cold size, and its memory once it has woken and run a command.
fn sizes(home: &Home) -> [f64; 3] {
    let measure = |_| {
        let figure = |name: &str| mebibytes(home.show("sized")[name].as_u64().unwrap());
        home.ok(&["create", "sized"]);
        let booted = figure("memory_bytes");
        home.ok(&["hibernate", "sized", "--cold"]);
        let cold = figure("stored_bytes");
        home.sh("sized", "true");
        let woken = figure("memory_bytes");
        home.ok(&["rm", "sized", "--purge", "--yes"]);
        [booted, cold, woken]
    };
    let all = Vec::from_iter((0..GUESTS).map(measure));
    [0, 1, 2].map(|index| median(all.iter().map(|sizes| sizes[index]).collect()))
}

#[test]
#[ignore = "a benchmark"]
fn a_default_guest_beside_an_earlier_commits() {
    let Some(built) = std::env::var_os("TORPOR_BENCH_EARLIER") else {
        return println!(
            "not run: the comparison with an earlier commit, which make bench takes as EARLIER=COMMIT"
        );
    };
    let mut earlier = unconfined("pool.templates = 0");
    earlier.program = Path::new(&built).join("bin/torpor");
    earlier.cache = Path::new(&built).join("cache");
    let now = unconfined("pool.templates = 0");

    let measures = ["an idle guest's memory after its boot", "its cold size", "its memory after a wake"];
    for ((measure, earlier), now) in measures.into_iter().zip(sizes(&earlier)).zip(sizes(&now)) {
        compare(measure, "MiB", earlier, now);
    }
    for home in [&earlier, &now] {
        home.ok(&["create", "a"]);
    }
    for (temperature, sleep) in [("warm", Sleep::Warm), ("cold", Sleep::Cold)] {
        let [before, after] = contest(
            &format!("a {temperature} wake"),
            if sleep == Sleep::Warm { runs(31, 7) } else { runs(9, 3) },
            [
                ("the earlier commit", &mut || wake(&earlier, "a", sleep, Via::Exec)),
                ("Torpor", &mut || wake(&now, "a", sleep, Via::Exec)),
            ],
        );
        compare(&format!("a {temperature} wake"), "ms", before, after);
    }
}
