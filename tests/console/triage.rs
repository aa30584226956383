//! An operator on call finds five sick VMs among three hundred.

use crate::common::{Home, eventually, kill};
use crate::{SMALL, console};

#[test]
fn five_troubles_among_300_vms_are_on_the_first_screen_with_their_causes_a_key_away() {
    let home = Home::new();
    home.ok(&["create", "base", "--memory", "128MiB", "--disk", "64MiB", "--idle", "never"]);
    home.ok(&["hibernate", "base"]);
    home.ok(&["fork", "base", "--hibernated", "--count", "299"]);
    let [hog, full, starved, dead, expiring] = ["base-17", "base-80", "base-143", "base-206", "base-269"];
    home.sh(full, "dd if=/dev/zero of=/workspace/filler bs=1M || true");
    home.sh(starved, "tail /dev/zero || true");
    home.ok(&["restore", dead]);
    kill(home.show(dead)["pid"].as_u64().unwrap());
    home.ok(&["retain", expiring, "6h"]);
    home.ok(&["exec", hog, "--detach", "--", "md5sum", "/dev/zero"]);
    eventually("all five have shown", || home.list(&["ls", "--filter", "trouble:any"]).len() == 5);

    let mut terminal = console(&home, SMALL);
    terminal.wait_for(&["NAME", "CPU"]);
    terminal.wait_for(&[hog, "CPU busy with md5sum"]);
    terminal.wait_for(&[full, "% full"]);
    terminal.wait_for(&[starved, "out of memory: tail was killed"]);
    terminal.wait_for(&[dead, "✗ failed", "killed by signal 9"]);
    terminal.wait_for(&[expiring, "expires in 5h"]);
    terminal.wait_for(&["299 forks of base: 3 running, 295 hibernated, 1 failed"]);
    terminal.wait_for(&["B reboot"]);
    terminal.wait_for(&["(operator)"]);

    terminal.press("!");
    for cause in
        ["mostly with md5sum", "Its disk is", "It ran out of its 128 MiB", "It has failed", "It expires at"]
    {
        terminal.wait_for(&[cause]);
    }

    // The hog is the fourth row, under the header and the titles. A click selects it.
    terminal.press("!\x1b[<0;6;9M\x1b[<0;6;9m");
    terminal.wait_for(&[&format!("▶ {hog}")]);
    terminal.press("I");
    terminal.wait_for(&["▶", "md5sum /dev/zero"]);
    terminal.press("X");
    terminal.wait_for(&["This sends SIGTERM"]);
    terminal.press("y");
    terminal.wait_for(&["sent SIGTERM"]);
    terminal.press("1");
    terminal.wait_for(&["4 need attention"]);

    home.kill_orchestrator();
    terminal.wait_for(&["S starts one"]);
    terminal.press("S");
    terminal.wait_for(&["the orchestrator is back"]);
    terminal.press("7/type:failure|orchestrator\r");
    terminal.wait_for(&["unclean stop"]);
    terminal.wait_for(&[dead, "has failed"]);
    terminal.press("6");
    terminal.wait_for(&["WARN", dead, "has failed"]);
    terminal.press("q");
    terminal.wait_for_exit();
}
