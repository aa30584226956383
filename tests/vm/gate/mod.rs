//! The risk gate on real guests.

mod crashes;
mod effects;
mod people;
mod workspace;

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
    fn set_policy(&self, policy: &str) {
        std::fs::write(self.scratch("policy"), policy).unwrap();
        std::fs::rename(self.scratch("policy"), self.path.join("policy.toml")).unwrap();
    }

    /// Asks for an action that must wait for approval.
    #[track_caller]
    fn pending(&self, vm: &str, flags: &[&str], line: &str) -> (String, Value) {
        let action = self.json(&[&["act", vm, "--no-wait"], flags, &["--", line]].concat());
        assert_eq!(action["state"], "pending", "{action:#}");
        (text(&action["id"]), action)
    }

    #[track_caller]
    fn action_state(&self, id: &str) -> String {
        text(&self.json(&["action", id])["state"])
    }

    #[track_caller]
    fn audit_trail(&self, id: &str) -> Vec<String> {
        let log = self.ok(&["audit"]);
        let entries = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        entries.filter(|it| it["action"] == id).map(|it| text(&it["event"])).collect()
    }

    fn open_catalog(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.path.join("catalog.db")).unwrap()
    }
}

#[track_caller]
fn assert_holds(printed: &str, parts: &[&str]) {
    for part in parts {
        assert!(printed.contains(part), "{part:?} is not in\n{printed}");
    }
}
