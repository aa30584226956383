//! The archive tier and `adopt`, with two homes standing for two hosts.

mod directory;
mod s3;

use serde_json::Value;

use crate::common::*;

/// A VM `a` with a process that holds a secret, and a file. Returns what `contents` will.
fn start_agent(home: &Home, flags: &[&str]) -> (String, String) {
    home.ok(&[&["create", "a"], flags].concat());
    home.start_keeper("a");
    home.sh("a", "head -c 300000 /dev/urandom > work");
    contents(home, "a")
}

fn contents(home: &Home, vm: &str) -> (String, String) {
    (home.ask_keeper(vm), home.sh(vm, "cat work* | sha256sum"))
}

fn entry(home: &Home, vm: &str) -> Value {
    home.list(&["adopt"]).into_iter().find(|it| it["name"] == vm).unwrap_or_default()
}

fn holds_no_data(home: &Home) -> bool {
    home.packs().is_empty() && ["warm", "artifacts"].iter().all(|it| home.files(it).is_empty())
}
