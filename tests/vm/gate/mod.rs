//! The risk gate on real guests.

mod agents;
mod audit;
mod binding;
mod coding;
mod crashes;
mod in_guest;
mod limits;
mod migration;
mod payment;
mod people;
mod policy;
mod review;
mod secrets;
mod streams;
mod workspace;

use std::io::Write;
use std::process::Output;

use serde_json::Value;

use crate::common::*;

/// A home whose policy is `policy`, with the VM `a`.
fn gated_home(config: &str, policy: &str) -> Home {
    let home = Home::with_config(&format!("[gate]\ndry_run_timeout = \"10m\"\n{config}"));
    home.set_policy(policy);
    home.ok(&["create", "a"]);
    home
}

impl Home {
    pub fn set_policy(&self, policy: &str) {
        std::fs::write(self.scratch("policy"), policy).unwrap();
        std::fs::rename(self.scratch("policy"), self.path.join("policy.toml")).unwrap();
    }

    /// Asks for an action that must wait for approval.
    #[track_caller]
    pub fn pending(&self, vm: &str, flags: &[&str], line: &str) -> (String, Value) {
        let action = self.json(&[&["act", vm, "--no-wait"], flags, &["--", line]].concat());
        assert_eq!(action["state"], "pending", "{action:#}");
        (text(&action["id"]), action)
    }

    #[track_caller]
    pub fn action_state(&self, id: &str) -> String {
        text(&self.json(&["action", id])["state"])
    }

    /// Approves an action, and returns it as it then stands.
    #[track_caller]
    pub fn approve(&self, id: &str) -> Value {
        self.json(&["approve", id, "--yes"])
    }

    #[track_caller]
    fn audit_entries(&self) -> Vec<Value> {
        self.ok(&["audit"]).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn audit_trail(&self, id: &str) -> Vec<String> {
        self.audit_entries()
            .iter()
            .filter(|entry| entry["action"] == id)
            .map(|entry| text(&entry["event"]))
            .collect()
    }

    #[track_caller]
    pub fn token(&self, name: &str, role: &str) -> String {
        text(&self.json(&["token", "create", name, "--role", role])["token"])
    }

    fn run_as(&self, token: &str, args: &[&str]) -> Output {
        self.command(args).env("TORPOR_TOKEN", token).output().unwrap()
    }

    #[track_caller]
    pub fn json_as(&self, token: &str, args: &[&str]) -> Value {
        let output = self.run_as(token, &[&["--json"], args].concat());
        assert!(output.status.success(), "{args:?}: {}", stderr(&output));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    fn run_with_stdin(&self, args: &[&str], stdin: &[u8]) -> Output {
        let file = self.scratch("stdin");
        std::fs::File::create(&file).unwrap().write_all(stdin).unwrap();
        self.command(args).stdin(std::fs::File::open(file).unwrap()).output().unwrap()
    }

    /// Puts an executable shell script in the VM `a`.
    #[track_caller]
    fn install(&self, path: &str, body: &str) {
        let script = format!("#!/bin/sh\n{body}\n");
        let written = self.run_with_stdin(
            &["exec", "a", "--", "sh", "-ec", "cat > $0; chmod +x $0", path],
            script.as_bytes(),
        );
        assert!(written.status.success());
    }

    /// All that the home keeps outside its snapshots, and the audit log as it is exported.
    pub fn all_that_is_kept(&self) -> String {
        let names = ["catalog.db", "catalog.db-wal", "torpor.log"].map(|name| self.path.join(name));
        let files = names.into_iter().chain(self.files("inputs")).chain(self.files("store/_inventory"));
        let bytes = Vec::from_iter(files.flat_map(|file| std::fs::read(file).unwrap_or_default()));
        String::from_utf8_lossy(&bytes).into_owned() + &self.ok(&["audit"])
    }

    fn open_catalog(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.path.join("catalog.db")).unwrap()
    }
}

#[track_caller]
pub fn assert_holds(printed: &str, parts: &[&str]) {
    for part in parts {
        assert!(printed.contains(part), "{part:?} is not in\n{printed}");
    }
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// The paths that some changes list.
fn paths(changes: &Value) -> Vec<String> {
    changes["files"].as_array().unwrap().iter().map(|file| text(&file["path"])).collect()
}
