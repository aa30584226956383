//! A cluster of real orchestrators and guests under a real control plane. `make test-kubernetes` runs these.

mod cluster;
#[path = "../common/mod.rs"]
mod common;
mod drain;
mod failover;
mod resources;
mod service;

#[path = "../console/terminal.rs"]
mod terminal;

use serde_json::Value;

use crate::common::*;

/// Asks for an action that needs approval and adds a line to `/tmp/runs-KEY`. Returns its id once it is pending.
fn ask_to_run(client: &Home, vm: &str, key: &str) -> String {
    let script = format!("echo {key} >> /tmp/runs-{key}");
    let id = text(
        &client.json(&["act", vm, "--risk", "high", "--key", key, "--no-wait", "--", "sh", "-c", &script])["id"],
    );
    wait_for_action(client, &id, "pending");
    id
}

#[track_caller]
fn wait_for_action(client: &Home, id: &str, state: &str) {
    eventually(&format!("{id} is {state}"), || {
        let shown = client.run(&["--json", "action", id]).stdout;
        serde_json::from_slice(&shown).is_ok_and(|action: Value| action["state"] == state)
    });
}
