//! What the agent tells the host about a guest's files: which ones a command used, and which have changed.

use std::io::{BufRead, BufReader, Write};

use serde_json::{Value, json};

use crate::common::*;

fn home_with_vm() -> Home {
    let home = Home::new();
    home.ok(&["create", "a"]);
    home
}

/// Runs a script while the agent watches, and returns the agent's report.
fn observe(home: &Home, script: &str) -> Value {
    let mut agent = home.spawn(&["exec", "a", "--", "torpor-guest", "files"]);
    let mut requests = agent.stdin.take().unwrap();
    let mut replies = BufReader::new(agent.stdout.take().unwrap()).lines();
    let mut ask = |request: &str| -> Value {
        writeln!(requests, "{}", json!(request)).unwrap();
        serde_json::from_str(&replies.next().unwrap().unwrap()).unwrap()
    };
    assert_eq!([ask("mark"), ask("observe")], ["done", "done"]);
    home.sh("a", script);
    let observed = ask("observed")["observed"].take();
    drop(requests);
    assert!(agent.wait().unwrap().success());
    observed
}

fn in_workspace(paths: &Value) -> Vec<&str> {
    let paths = paths.as_array().unwrap().iter();
    paths.filter_map(|path| path.as_str()?.strip_prefix("/workspace/")).collect()
}

#[test]
fn an_observed_command_has_its_code_told_from_its_data() {
    let home = home_with_vm();
    home.sh(
        "a",
        r"printf '#!/bin/sh\n. ./settings\ncat shown\nwc -l < counted\nwhile read l; do :; done < looped\n' > deploy
          chmod +x deploy; ln -s deploy link; echo '{ print }' > program
          for name in settings piped operand shown counted looped summed twice; do echo true > $name; done",
    );
    let observed = observe(
        &home,
        "./link; sh < piped; sh operand; awk -f program summed; cat twice; . ./twice; echo > written.sh",
    );
    assert_eq!(in_workspace(&observed["programs"]), ["deploy"]);
    assert_eq!(in_workspace(&observed["code"]), ["settings", "piped", "operand", "program", "twice"]);
    assert_eq!(in_workspace(&observed["data"]), ["shown", "counted", "looped", "summed"]);
    assert_eq!(observed["is_incomplete"], false);
}
