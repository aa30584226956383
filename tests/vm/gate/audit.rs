//! The audit log: what it covers, its chain, and dropping its old entries.

use serde_json::{Value, json};

use super::{assert_holds, gated_home};
use crate::common::*;

/// A home whose log has an entry for each of four new tokens.
fn home_with_four_entries() -> Home {
    let home = Home::new();
    for name in ["ada", "bo", "cy", "di"] {
        home.token(name, "viewer");
    }
    home
}

#[test]
fn an_operators_verbs_are_audited_with_who_what_and_from_where() {
    let home = gated_home("", "");
    let ada = home.token("ada", "operator");
    let file = home.scratch("file");
    std::fs::write(&file, "x").unwrap();
    for args in [
        &["exec", "a", "--env", "DSN=opensesame", "--", "sh", "-c", "PASSWORD='hunter2xyz' true"][..],
        &["cp", file.to_str().unwrap(), "a:copied"],
        &["set", "a", "--allow", "example.com:443"],
        &["hold", "a"],
        &["release", "a"],
        &["rm", "a", "--purge", "--yes"],
    ] {
        assert!(home.run_as(&ada, args).status.success(), "{args:?}");
    }
    assert!(!home.run_as(&ada, &["hibernate", "a"]).status.success());
    home.kill_orchestrator();

    let entries = home.audit_entries();
    let verbs = Vec::from_iter(entries.iter().map(|entry| text(&entry["verb"])));
    assert_eq!(
        verbs,
        ["create", "token create", "exec", "cp", "set", "hold", "release", "rm", "hibernate", "hibernate"]
    );
    for entry in &entries[2..] {
        assert_eq!((&entry["by"], &entry["vm"]), (&json!("ada"), &json!("a")), "{entry}");
        assert_holds(&text(&entry["from"]), &["uid ", "pid ", "token"]);
    }
    assert_eq!(entries[9]["event"], "operation_failed");
    let log = home.ok(&["audit"]);
    assert_holds(
        &log,
        &["PASSWORD=", "env=DSN", "to=copied", "allow=example.com:443", "purge=true", "role=operator"],
    );
    assert!(!log.contains("hunter2xyz") && !log.contains("opensesame"));
}

#[test]
fn a_query_neither_skips_an_entry_nor_covers_its_fields() {
    let home = Home::new();
    home.ok(&["ls"]);
    let body = json!({"name": "eve", "role": "operator"}).to_string();
    crate::access::http::request(&home, "", "POST /v1/tokens?resize=1&role=viewer", &body);
    assert_holds(&home.ok(&["audit"]), &["token create", "role=operator", "url.role=viewer"]);
}

#[test]
fn a_verb_that_needs_no_orchestrator_is_audited_too() {
    let home = Home::new();
    let tree = home.scratch("tree");
    std::fs::create_dir(&tree).unwrap();
    std::fs::write(tree.join("file"), "x").unwrap();
    home.ok(&["image", "import", "data", tree.to_str().unwrap()]);
    home.ok(&["image", "rm", "data"]);
    assert_eq!(
        Vec::from_iter(home.audit_entries().iter().map(|entry| text(&entry["verb"]))),
        ["image import", "image rm"]
    );
}

#[test]
fn the_chain_can_be_checked_from_the_export_alone() {
    let home = home_with_four_entries();
    let mut previous = json!("");
    for line in home.ok(&["audit"]).lines() {
        let entry: Value = serde_json::from_str(line).unwrap();
        let body = line.rsplit_once(",\"hash\"").unwrap().0;
        let digest = ring::digest::digest(&ring::digest::SHA256, format!("{body}}}").as_bytes());
        let hex: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!((&entry["previous"], &entry["hash"]), (&previous, &json!(hex)));
        previous = json!(hex);
    }
    assert_eq!(home.ok(&["audit", "--after", "3"]).lines().count(), 1);
}

#[test]
fn verify_finds_any_change_to_the_audit_log() {
    let home = home_with_four_entries();
    for (tampering, problem) in [
        (
            "DELETE FROM audit WHERE seq >= 4; DELETE FROM settings WHERE key = 'audit'",
            "entries 4 to 5 are missing",
        ),
        ("UPDATE audit SET line = replace(line, 'ada', 'eve') WHERE seq = 1", "entry 1 was edited"),
        ("DELETE FROM audit WHERE seq = 2", "entry 2 is missing"),
    ] {
        home.ok(&["stop"]);
        home.open_catalog().execute_batch(tampering).unwrap();
        let verified = home.run(&["verify"]);
        assert_eq!(verified.status.code(), Some(1));
        assert_holds(&String::from_utf8_lossy(&verified.stdout), &[problem]);
    }
}

#[test]
fn old_entries_are_moved_to_a_file_and_the_rest_still_verifies() {
    let home = home_with_four_entries();
    let whole = home.ok(&["audit"]);
    let file = home.scratch("old.jsonl");
    let move_two = ["audit", "--through", "2", "--move-to", file.to_str().unwrap(), "--yes"];
    home.ok(&move_two);
    let joined = std::fs::read_to_string(&file).unwrap() + &home.ok(&["audit"]);
    assert!(joined.starts_with(&whole) && home.audit_entries()[0]["seq"] == 3, "{joined}");
    assert_holds(&home.fails(&move_two), &["exists"]);
    home.ok(&["verify"]);

    // A drop excuses only what it declares.
    home.ok(&["stop"]);
    home.open_catalog().execute_batch("DELETE FROM audit WHERE seq = 3").unwrap();
    assert_holds(&String::from_utf8_lossy(&home.run(&["verify"]).stdout), &["entry 3 is missing"]);
}
