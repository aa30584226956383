//! The real binary on a pseudo-terminal, over real guests.

mod common;
#[path = "console/demo.rs"]
mod demo;
#[path = "console/picture.rs"]
mod picture;
#[path = "console/terminal.rs"]
mod terminal;
#[path = "console/triage.rs"]
mod triage;

use rustix::process::Signal;
use serde_json::Value;

use self::common::Home;
use self::terminal::Terminal;

const SMALL: (u16, u16) = (80, 24);

fn console(home: &Home, size: (u16, u16)) -> Terminal {
    let mut terminal = Terminal::open(&home.command(&[]), size, true);
    terminal.wait_for(&["mem "]);
    terminal
}

fn ask(home: &Home, vm: &str, script: &str) -> String {
    let action = home.json(&["act", vm, "--risk", "high", "--no-wait", "--", "sh", "-c", script]);
    action["id"].as_str().unwrap().to_owned()
}

/// The pid of the orchestrator, if one runs.
fn orchestrator(home: &Home) -> Option<u64> {
    let output = home.run(&["status", "--json"]);
    serde_json::from_slice::<Value>(&output.stdout).ok().filter(|_| output.status.success())?["pid"].as_u64()
}

#[test]
fn a_person_creates_hibernates_restores_forks_approves_and_denies_by_keyboard() {
    let home = Home::new();
    let mut terminal = console(&home, SMALL);
    terminal.wait_for(&["Press n to create one"]);
    terminal.press("ncoder\r");
    terminal.wait_for(&["▶ coder", "● running"]);
    assert_eq!(orchestrator(&home), Some(terminal.pid().into()));
    home.sh("coder", "echo kept > /tmp/in-memory");

    terminal.press("h");
    terminal.wait_for(&["▶ coder", "○ hibernated", "29d "]);
    terminal.press("r");
    terminal.wait_for(&["▶ coder", "● running", "✓"]);
    terminal.wait_for(&["1 s│┄"]);
    terminal.press("f\r");
    terminal.wait_for(&["└ coder-1", "● running"]);
    assert_eq!(home.sh("coder-1", "cat /tmp/in-memory"), "kept");

    ask(&home, "coder", "echo approved >> /tmp/ran");
    terminal.wait_for(&["coder wants to run", "echo approved"]);
    terminal.wait_for(&["coder", "◆ waiting"]);
    assert_eq!(terminal.bells, 1);
    terminal.press("aaaaaaaa");
    terminal.wait_for(&["Approve this command?"]);
    terminal.press("Gy");
    terminal.wait_for(&["coder", "✓ succeeded"]);

    let denied = ask(&home, "coder", "echo denied >> /tmp/ran");
    terminal.wait_for(&["coder wants to run", "echo denied"]);
    terminal.press("xnot today\r");
    terminal.wait_for(&["coder", "· denied"]);
    assert_eq!(home.json(&["action", &denied])["detail"], "not today");
    assert_eq!(home.sh("coder", "cat /tmp/ran"), "approved");

    terminal.press("6");
    terminal.wait_for(&["INFO", "coder"]);
    terminal.press("L");
    terminal.wait_for(&["coder", "denied", "echo denied"]);

    terminal.press(":goto coder\r");
    // A port on the loopback that no rule names, so that nothing is dialled.
    home.sh("coder", "wget -Y on -qO- http://127.0.0.2:9/ || true");
    terminal.wait_for(&["A allow"]);
    terminal.press("A\r");
    terminal.wait_for(&["coder may now reach 127.0.0.2:9"]);
    terminal.press("p");
    terminal.wait_for(&["held coder"]);
    assert_eq!(home.show("coder")["held"], true);
    terminal.press("R");
    terminal.wait_for(&["released coder"]);

    terminal.press("q");
    terminal.wait_for(&["hibernate all"]);
    terminal.press("h");
    terminal.wait_for_exit();
    assert_eq!(orchestrator(&home), None);
    assert_eq!(["coder", "coder-1"].map(|vm| home.state(vm)), ["hibernated"; 2]);
}

#[test]
fn entering_a_shell_loses_no_keystroke_and_leaving_one_never_hangs() {
    let home = Home::new();
    let mut terminal = console(&home, SMALL);
    home.ok(&["create", "a"]);
    home.ok(&["hibernate", "a"]);
    terminal.wait_for(&["▶ a", "○ hibernated"]);

    // In one write, and before the VM is even awake.
    terminal.press("secho typed-$((6 * 7))\r");
    terminal.wait_for(&["typed-42"]);
    terminal.press("exit\r");
    terminal.wait_for(&["▶ a", "● running"]);

    terminal.press("strap '' HUP INT; echo deaf-$((1 + 1)); sleep 9999\r");
    terminal.wait_for(&["deaf-2"]);
    terminal.resize((120, 30));
    terminal.press("\r~.");
    terminal.wait_for(&["NAME", "STORED"]);

    let vmm = home.show("a")["pid"].clone();
    terminal.press("qk");
    terminal.wait_for_exit();
    assert!(orchestrator(&home).is_some_and(|pid| pid != u64::from(terminal.pid())));
    assert_eq!(home.show("a")["pid"], vmm);
}

#[test]
fn when_the_terminal_goes_away_the_console_hands_over_and_exits() {
    // Closed with a SIGHUP, closed without one, and left open.
    for (controls, signal) in [(true, None), (false, None), (true, Some(Signal::TERM))] {
        let home = Home::new();
        let mut terminal = Terminal::open(&home.command(&[]), SMALL, controls);
        terminal.wait_for(&["No VMs yet"]);
        match signal {
            Some(signal) => terminal.signal(signal),
            None => terminal.close(),
        }
        terminal.wait_for_exit();
        assert!(orchestrator(&home).is_some_and(|pid| pid != u64::from(terminal.pid())));
    }
}

#[test]
fn quitting_an_empty_fleet_leaves_nothing_running_and_a_paste_presses_no_key() {
    let home = Home::new();
    let mut terminal = console(&home, SMALL);
    terminal.press("\x1b[200~nvm\rq\x1b[201~");
    terminal.wait_for(&["pasted text is ignored"]);
    terminal.press("?");
    terminal.wait_for(&["Help"]);
    terminal.press("\x1b");
    terminal.wait_for(&["No VMs yet"]);
    terminal.press("q");
    terminal.wait_for_exit();
    assert_eq!(orchestrator(&home), None);
}

#[test]
fn an_attached_console_outlives_its_orchestrator_and_finds_the_next() {
    let home = Home::new();
    home.ok(&["ls"]);
    let mut terminal = Terminal::open(&home.command(&["--read-only"]), SMALL, true);
    terminal.wait_for(&["No VMs yet"]);
    terminal.press("n");
    terminal.wait_for(&["this console is read-only"]);
    home.ok(&["stop"]);
    terminal.wait_for(&["STALE"]);
    terminal.press("3");
    terminal.wait_for(&["No snapshots yet"]);
    home.ok(&["ls"]);
    terminal.wait_for(&["the orchestrator is back"]);
    terminal.press("q");
    terminal.wait_for_exit();
    assert!(orchestrator(&home).is_some());
}

#[test]
fn stopping_an_embedded_orchestrator_frees_the_home_while_the_console_stays_open() {
    let home = Home::new();
    let mut terminal = console(&home, SMALL);
    home.ok(&["stop"]);
    terminal.wait_for(&["STALE"]);
    home.ok(&["ls"]);
    terminal.wait_for(&["the orchestrator is back"]);
    assert!(orchestrator(&home).is_some_and(|pid| pid != u64::from(terminal.pid())));
}

#[test]
fn without_a_terminal_or_with_a_bad_theme_it_says_so_and_starts_nothing() {
    let home = Home::new();
    for (arguments, fault) in
        [(&[][..], "needs a terminal"), (&["--theme", "neon"], "there is no theme \"neon\"")]
    {
        let output = home.run(arguments);
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(fault),
            "{output:?}"
        );
    }
    assert_eq!(orchestrator(&home), None);
}
