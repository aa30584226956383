//! What an agent may do with forks, and what `coding` lets it do outside the workspace.

use serde_json::json;

use super::{assert_holds, gated_home, paths, stderr};
use crate::common::*;

#[test]
fn an_agent_races_what_needs_no_approval() {
    let home = gated_home("", "");
    let bot = home.token("bot", "agent");
    let race = |judge, line| ["race", "a", "--count", "2", "--judge", judge, "--", "sh", "-c", line];
    let won = home.json_as(&bot, &race("cat score", "echo $TORPOR_RACE_INDEX > score"));
    assert_eq!((&won["winner"]["name"], &won["winner"]["forked_by"]), (&json!("a-2"), &json!("bot")));
    for (judge, line) in [("true", "rm -r /etc"), ("rm -r /etc", "true")] {
        assert_holds(&stderr(&home.run_as(&bot, &race(judge, line))), &["high risk", "no fork was made"]);
    }
}

#[test]
fn an_agent_removes_the_forks_that_it_made_and_no_others() {
    let home = gated_home("", "");
    let (bot, other) = (home.token("bot", "agent"), home.token("other", "agent"));
    home.json_as(&bot, &["fork", "a", "--hibernated"]);
    home.ok(&["fork", "a-1", "--hibernated"]);
    for (token, args) in
        [(&bot, &["a"][..]), (&bot, &["a-1-1"]), (&other, &["a-1"]), (&bot, &["a-1", "--purge"])]
    {
        assert_holds(
            &stderr(&home.run_as(token, &[&["rm", "--yes"], args].concat())),
            &["needs the role operator"],
        );
    }
    assert_eq!(home.json_as(&bot, &["rm", "a-1", "--yes"])[0]["state"], "removed");
}

#[test]
fn a_namespace_can_let_forks_keep_its_egress_rules_and_not_their_parents_own() {
    let rules = "[egress]\ndefault = ['shared.test:443']\n";
    let home = gated_home(rules, "");
    home.ok(&["set", "a", "--allow", "own.test:443"]);
    let rules_of_a_fork = || {
        let fork = &home.list(&["fork", "a", "--hibernated"])[0];
        json!([fork["namespace_egress"], fork["egress"]])
    };
    assert_eq!(rules_of_a_fork(), json!([[], []]));
    home.configure(&format!("{rules}[forks]\nkeep_egress = ['default']\n"));
    home.ok(&["reload"]);
    assert_eq!(rules_of_a_fork(), json!([["shared.test:443"], []]));
}

#[test]
fn under_coding_destruction_elsewhere_in_the_guest_runs_behind_a_full_snapshot() {
    let home = gated_home("", "profile = 'coding'");
    home.sh("a", "mkdir -p /opt/tool; echo kept > /opt/tool/data");
    let action = home.json(&["act", "a", "--", "rm -r /opt/tool"]);
    assert_eq!(action["risk"], "medium");
    assert_eq!(paths(&action["changes"]), ["/opt/tool/", "/opt/tool/data"]);
    home.ok(&["restore", "a", "--snapshot", &text(&action["snapshot"])]);
    assert_eq!(home.sh("a", "cat /opt/tool/data"), "kept");
}

#[test]
fn a_forwarded_port_is_not_a_local_server() {
    let home = gated_home("", "profile = 'coding'");
    home.ok(&["set", "a", "--forward", "5000:127.0.0.1:9"]);
    let risk = |port| {
        home.json(&["classify", "--vm", "a", "--", &format!("curl -X DELETE localhost:{port}/items/1")])["risk"].clone()
    };
    assert_eq!([risk(5001), risk(5000)], ["medium", "critical"]);
    assert_holds(&home.fails(&["act", "a", "--", "curl -X DELETE localhost:5000/items/1"]), &["critical"]);
}
