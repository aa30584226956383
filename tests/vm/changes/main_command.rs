//! `--restart`, the main command's exits, and `set --run`.

use serde_json::json;

use super::*;
use crate::access::http::request;

fn main_of(home: &Home, vm: &str) -> Value {
    home.show(vm)["main"].clone()
}

#[track_caller]
fn await_log(home: &Home, vm: &str, line: &str) {
    eventually(line, || home.ok(&["logs", vm]).contains(line));
}

#[test]
fn an_exit_is_in_ls_show_logs_and_the_events_and_a_restart_follows_the_policy() {
    let home = Home::new();
    assert_says(&home.fails(&["create", "a", "--restart", "always"]), "no main command to restart");
    let mut events = request(&home, "", "GET /v1/events", "");
    // It fails twice, leaving a daemon each time, and from then on it succeeds.
    let line = "echo >> runs; sleep 1000 & printf run; [ $(wc -l < runs) -gt 2 ] || exit 3";
    home.ok(&["create", "a", "--run", line]);
    eventually("the exit is known", || main_of(&home, "a")["state"] == "exited");
    assert_eq!(main_of(&home, "a")["last_exit"]["status"], 3);
    assert_says(&home.ok(&["ls"]), "running (exit 3)");
    assert_says(&home.ok(&["show", "a"]), "exited; last exit with status 3");
    await_log(&home, "a", "[the main command exited with status 3]");
    let warning =
        std::iter::from_fn(|| events.next_event()).find(|event| event["type"] == "warning").unwrap();
    assert_eq!(warning["data"]["message"], "the main command of a exited with status 3");
    drop(events);
    home.ok(&["hibernate", "a"]);
    home.kill_orchestrator();
    assert_says(&home.ok(&["ls"]), "hibernated (exit 3)");

    home.ok(&["set", "a", "--restart", "on-failure"]);
    home.ok(&["restore", "a"]);
    eventually("it has succeeded", || main_of(&home, "a")["last_exit"]["status"] == 0);
    let main = main_of(&home, "a");
    assert_eq!((&main["state"], &main["restarts"]), (&json!("exited"), &json!(2)));
    await_log(&home, "a", "[the main command exited with status 3, and starts again in 2s]");
    assert_eq!(home.sh("a", "echo $(wc -l < runs) $(pidof sleep | wc -w)"), "3 1");
    assert!(!home.ok(&["ls"]).contains("exit"));

    home.ok(&["set", "a", "--restart", "always"]);
    await_log(&home, "a", "[the main command exited with status 0, and starts again in 8s]");
    let listed = home.list(&["commands", "a"]);
    assert_eq!(listed.iter().filter(|command| command["main"] == true).count(), 1);
}

#[test]
fn a_restart_goes_on_without_an_orchestrator_and_waits_while_the_workloads_are_frozen() {
    let home = Home::with_config("[credentials.token]\nfile = \"token\"\n");
    let token = home.path.join("token");
    std::fs::write(&token, "x").unwrap();
    let line = "echo >> runs; echo run $(wc -l < runs); false";
    let id = text(
        &home.json(&["create", "a", "--run", line, "--restart", "always", "--credential", "token"])["id"],
    );
    home.kill_orchestrator();
    let console = home.path.join("vms").join(id).join("console.log");
    eventually("it has run again", || std::fs::read_to_string(&console).unwrap().contains("run 2"));

    // Without its credential the VM wakes blocked, with its workloads frozen.
    home.ok(&["hibernate", "a"]);
    std::fs::remove_file(&token).unwrap();
    assert!(!home.run(&["restore", "a"]).status.success());
    let outlast_the_delay = "runs=$(wc -l < runs); sleep $((1 << runs - 1)) 1; echo $runs $(wc -l < runs)";
    let counts = home.ok(&["exec", "a", "--force", "--", "sh", "-c", outlast_the_delay]);
    let (before, after) = counts.split_once(' ').unwrap();
    assert_eq!(before, after);
    home.ok(&["unblock", "a"]);
    await_log(&home, "a", &format!("run {}", before.parse::<u32>().unwrap() + 1));
}

#[test]
fn set_replaces_the_main_command_and_a_rollback_keeps_the_new_one() {
    let home = Home::new();
    // The outer shell dies of the signal at once, and the inner one takes its time.
    let first = "(trap 'sleep 1; touch tidied; exit' TERM; echo first runs; sleep 1001 & wait); true";
    home.ok(&["create", "a", "--run", first]);
    await_log(&home, "a", "first runs");
    let snapshot = text(&home.json(&["snapshot", "a"])["id"]);
    let sleeps = || home.sh("a", "ps | sed -n 's/.* sleep \\(100.\\)$/\\1/p'");

    home.ok(&["set", "a", "--env", "NUMBER=1002", "--run", "exec sleep $NUMBER"]);
    eventually("only the second runs", || sleeps() == "1002");
    home.sh("a", "test -e tidied");
    eventually("it is known to run", || {
        main_of(&home, "a") == json!({ "state": "running", "restarts": 0, "last_exit": null })
    });
    home.ok(&["restore", "a", "--snapshot", &snapshot]);
    eventually("the second runs again", || sleeps() == "1002");

    home.ok(&["set", "a", "--no-run"]);
    eventually("none runs", || sleeps().is_empty() && main_of(&home, "a").is_null());
}
