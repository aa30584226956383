//! A guest as the Linux machine that programs expect.

mod cgroups;
mod containers;
mod copies;
mod debian;
mod filesystems;
mod logins;
mod modules;
mod runc;
mod users;

use std::time::{Duration, Instant};

use crate::common::Home;

/// Checks that a VM with an idle time of three seconds stays up for well over that.
#[track_caller]
fn stays_up(home: &Home, vm: &str) {
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(6) {
        assert_eq!(home.state(vm), "running");
        std::thread::sleep(Duration::from_millis(500));
    }
}
