//! How long a user waits for a sleeping VM.

use std::time::Instant;

use crate::common::*;
use crate::{Target, median, report};

#[test]
#[ignore = "a benchmark"]
fn wake_to_first_command() {
    let home = Home::new();
    home.ok(&["create", "agent", "--memory", "256MiB"]);
    let (mut warm, mut cold) = (Vec::new(), Vec::new());
    for _ in 0..9 {
        for (times, temperature, flags) in
            [(&mut warm, "warm", &[][..]), (&mut cold, "cold", &["--cold"][..])]
        {
            home.ok(&[&["hibernate", "agent"], flags].concat());
            // Listing waits for the work that follows a hibernation, which a later wake would not meet.
            home.ok(&["ls"]);
            let start = Instant::now();
            assert_eq!(home.ok(&["exec", "agent", "--", "echo", "awake"]), "awake");
            times.push(start.elapsed().as_secs_f64() * 1000.0);
            assert_eq!(home.show("agent")["last_wake"]["temperature"], temperature);
        }
    }
    report(
        "warm wake of a 256 MiB guest, to the end of `torpor exec`",
        median(warm),
        "ms",
        Target::AtMost(1000.0),
    );
    report("cold wake of the same", median(cold), "ms", Target::None);
}
