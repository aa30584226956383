//! A running orchestrator takes a new configuration whole, or not at all.

use rustix::process::Signal;
use serde_json::json;

use crate::access::webhooks::{Receiver, SECRET};
use crate::common::*;

#[test]
fn a_reload_takes_effect_at_once_and_a_bad_file_keeps_the_former_one() {
    let home = Home::new();
    home.ok(&["create", "a", "--memory", "128MiB"]);
    let pid = home.json(&["status"])["pid"].as_u64().unwrap();
    let budget = || home.json(&["status"])["warm_budget_bytes"].clone();

    let receiver = Receiver::start("200 OK");
    let webhook = format!("[webhooks.pager]\nurl = {:?}\nsecret = {SECRET:?}\n", receiver.url);
    let good = format!(
        "[store]\nwarm_budget = \"3GiB\"\n[quotas.default]\nvms = 1\n[egress]\ndefault = [\"localhost:1\"]\n{webhook}"
    );
    home.configure(&good);
    signal(pid, Signal::HUP);
    eventually("the new budget holds", || budget() == 3 * 1024 * MIB);
    assert!(home.fails(&["fork", "a"]).contains("quota of 1"));
    assert_eq!(home.show("a")["namespace_egress"], json!(["localhost:1"]));
    home.ok(&["hibernate", "a"]);
    receiver.await_message("snapshot.created", "vm", &json!("a"));

    home.configure("[store]\nwarm_budgte = \"1GiB\"\n");
    signal(pid, Signal::HUP);
    eventually("the refusal is logged", || home.log().contains("line 2: unknown field `warm_budgte`"));
    let refusal = home.fails(&["reload"]);
    assert!(refusal.contains("stays in force") && refusal.contains("try: `warm_budget`"), "{refusal}");
    home.configure("[store]\nwarm_budget = \"1GiB\"\n[webhooks.pager]\nurl = \"http://localhost\"\n");
    assert!(home.fails(&["reload"]).contains("needs one of secret"));
    assert_eq!(budget(), 3 * 1024 * MIB);

    // A deadline that was a day off is met with no request for its VM.
    home.ok(&["rm", "a", "--yes"]);
    home.configure("[retention]\nremoved = \"1s\"\n[metrics]\nlisten = 0\n");
    assert_eq!(home.json(&["reload"])["needs_restart"], json!(["metrics.listen"]));
    eventually("the removed VM is deleted", || home.path.join("vms").read_dir().unwrap().next().is_none());
    assert_eq!(home.json(&["status"])["pid"], pid);

    home.configure("backend = 3\n");
    home.ok(&["stop"]);
    eventually("it has ended", || home.processes().is_empty());
    assert!(home.fails(&["ls"]).contains("line 1"));
}
