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

/// All that a restore must bring back.
const SURVEY: &str = "cd /workspace; find . -exec stat -c '%N %F %a %u:%g %h %Y' {} + | sort
                      find . -type f -exec md5sum {} + | sort";

/// A VM with a few files and a first checkpoint, so that later ones come from the journal.
fn home_with_journal() -> Home {
    let home = home_with_vm();
    home.sh("a", "mkdir -p src/deep docs; echo one > src/deep/file; echo two > docs/page; echo three > top");
    home.ok(&["act", "a", "--", "touch note"]);
    home
}

/// An action's checkpoint, and the workspace that it must hold.
struct Checkpoint {
    id: String,
    survey: String,
}

fn checkpoint(home: &Home, vm: &str) -> Checkpoint {
    let survey = home.sh(vm, SURVEY);
    Checkpoint { id: text(&home.json(&["act", vm, "--", "echo x >> note"])["snapshot"]), survey }
}

/// Empties the workspace before each restore, so that every file has to come from the checkpoint.
#[track_caller]
fn assert_restores(home: &Home, vm: &str, checkpoints: &[Checkpoint]) {
    for (number, checkpoint) in checkpoints.iter().enumerate() {
        home.sh(vm, "rm -rf /workspace/*");
        home.ok(&["restore-workspace", vm, &checkpoint.id]);
        assert_eq!(home.sh(vm, SURVEY), checkpoint.survey, "checkpoint {number}");
    }
}

/// Takes a checkpoint after each script, and then restores them all.
#[track_caller]
fn assert_checkpoints_follow(scripts: &[&str]) {
    let home = home_with_journal();
    let mut checkpoints = Vec::new();
    for script in scripts {
        home.sh("a", script);
        checkpoints.push(checkpoint(&home, "a"));
    }
    assert_restores(&home, "a", &checkpoints);
}

#[test]
fn the_journal_lists_only_what_changed_since_its_cursor() {
    let home = home_with_journal();
    let listed = home.sh(
        "a",
        r#"ask() { echo "{\"changes\":{\"root\":\"/workspace\",$1}}" | torpor-guest files; }
           ask '"next":"first"' > /dev/null; echo more >> src/deep/file; ask '"since":"first"'"#,
    );
    let replies = listed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let paths = Vec::from_iter(replies.filter_map(|reply| reply["entry"]["path"].as_str().map(String::from)));
    assert_eq!(paths, ["src/deep/file"]);
}

#[test]
fn checkpoints_follow_renamed_directories() {
    assert_checkpoints_follow(&[
        "mv src lib; echo more >> lib/deep/file; mkdir -p new/er; mv docs new/er; ln -s lib src",
        "echo again >> lib/deep/file; chmod 600 new/er/docs/page; mv lib /outside; rm top; mkdir top",
        "echo away >> /outside/deep/file; mv /outside top/back; rm -r new",
        "echo home >> top/back/deep/file",
    ]);
}

#[test]
fn checkpoints_follow_a_file_through_all_its_names() {
    assert_checkpoints_follow(&[
        "ln top docs/twin",
        "ln top /outside; echo more >> /outside; rm /outside",
        "echo again >> docs/twin; rm docs/twin",
    ]);
}

#[test]
fn checkpoints_follow_a_workspace_that_is_replaced_or_mounted_on() {
    assert_checkpoints_follow(&[
        "cd /; rm -r workspace; mkdir -p workspace/in; echo new > workspace/in/file",
        "mount -t tmpfs none in; echo mounted > in/other",
        "umount in; echo more >> in/file",
    ]);
}

#[test]
fn checkpoints_are_exact_after_a_sleep_a_rollback_and_a_fork() {
    let home = home_with_journal();
    home.sh("a", "echo early >> top");
    let earlier = text(&home.json(&["snapshot", "a"])["id"]);
    home.sh("a", "echo late >> docs/page");
    home.ok(&["hibernate", "a"]);
    let woken = checkpoint(&home, "a");
    home.ok(&["restore", "a", "--snapshot", &earlier]);
    let rolled_back = checkpoint(&home, "a");
    home.ok(&["fork", "a"]);
    home.sh("a-1", "echo forked >> src/deep/file");
    assert_restores(&home, "a-1", &[checkpoint(&home, "a-1")]);
    assert_restores(&home, "a", &[woken, rolled_back]);
}

#[test]
fn a_sparse_file_comes_back_with_its_holes() {
    let home = home_with_journal();
    // The sparse file takes the place in the snapshot that this one leaves.
    home.sh("a", "yes | head -c 6000000 > dense");
    checkpoint(&home, "a");
    home.sh("a", "rm dense; echo start > f; truncate -s 3M f; echo middle >> f; truncate -s 9M f");
    assert_restores(&home, "a", &[checkpoint(&home, "a")]);
    let kibibytes: u64 = home.sh("a", "du -k f | cut -f1").parse().unwrap();
    assert!(kibibytes < 100, "{kibibytes}");
}
