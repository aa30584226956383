//! What each means of speed gains: the same work with it and without.

use crate::common::*;
use crate::contest::{contest, runs, timed};
use crate::sleeper::{Sleep, Via, create, settle, unconfined, wake};
use crate::{Target, report};

#[test]
#[ignore = "a benchmark"]
fn the_pool_and_the_jail() {
    let homes = [unconfined(""), unconfined("pool.vmms = 0"), Home::new()];
    homes.iter().for_each(|home| create(home, "agent", "256MiB", ""));
    let [mut usual, mut without, mut confined] =
        homes.each_ref().map(|home| move || wake(home, "agent", Sleep::Warm, Via::judged()));
    let [usual, without, confined] = contest(
        "Warm wake",
        runs(15, 5),
        [
            ("Torpor", &mut usual),
            ("Torpor, with no pool", &mut without),
            ("Torpor, confined if root", &mut confined),
        ],
    );
    report("warm wake with the pool / without", usual / without, "", Target::AtMost(1.0));
    report("warm wake when confined / when not", confined / usual, "", Target::None);
}

#[test]
#[ignore = "a benchmark"]
fn templates() {
    let homes = [unconfined(""), unconfined("pool.templates = 0")];
    homes.iter().for_each(|home| drop(home.ok(&["ls"])));
    let [mut usual, mut without] = homes.each_ref().map(|home| {
        move || {
            settle(home);
            let took = timed(|| home.ok(&["create", "agent"]));
            home.ok(&["rm", "agent", "--purge", "--yes"]);
            took
        }
    });
    // The first makes the template.
    usual();
    let [usual, without] =
        contest("Create", runs(5, 3), [("Torpor", &mut usual), ("Torpor, with no template", &mut without)]);
    report("create from a template / by a boot", usual / without, "", Target::AtMost(1.0));
}

#[test]
#[ignore = "a benchmark"]
fn the_pager_and_the_prefetch_file() {
    if backend() != "firecracker" {
        return not_for_this_backend("only Firecracker pages a guest lazily");
    }
    let homes = ["", "store.prefetch_budget = 0", "store.page_lazily_above = \"1GiB\""].map(unconfined);
    let cold_wake = |home| wake(home, "agent", Sleep::Cold, Via::Api);
    for home in &homes {
        create(home, "agent", "256MiB", "");
        // The first cold wake records the working set.
        cold_wake(home);
    }
    let [mut usual, mut no_file, mut no_pager] = homes.each_ref().map(|home| move || cold_wake(home));
    let [usual, no_file, no_pager] = contest(
        "Cold wake",
        3,
        [
            ("Torpor", &mut usual),
            ("Torpor, with no prefetch file", &mut no_file),
            ("Torpor, with no pager", &mut no_pager),
        ],
    );
    report("cold wake with the prefetch file / without", usual / no_file, "", Target::AtMost(1.0));
    report("cold wake with the pager / without", usual / no_pager, "", Target::AtMost(1.0));
}
