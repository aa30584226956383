//! A change to a real SQLite database, from its request to its rollback.

use std::process::Command;

use serde_json::json;

use super::{assert_holds, gated_home, stderr};
use crate::common::*;

const MIGRATE: &str = "sqlite3 app.db < up.sql";

/// Gives the guest the host's `sqlite3`, with its libraries and their loader.
fn install_sqlite(home: &Home) {
    let found =
        Command::new("sh").args(["-ec", "command -v sqlite3; ldd $(command -v sqlite3)"]).output().unwrap();
    assert!(found.status.success(), "this test needs sqlite3, which make test installs");
    let directory = home.scratch("sqlite");
    std::fs::create_dir(&directory).unwrap();
    for file in
        String::from_utf8(found.stdout).unwrap().split_whitespace().filter(|word| word.starts_with('/'))
    {
        std::fs::copy(file, directory.join(file.rsplit('/').next().unwrap())).unwrap();
    }
    home.ok(&["cp", directory.to_str().unwrap(), "a:/sqlite"]);
    let launcher = r#"exec /sqlite/ld-* --library-path /sqlite /sqlite/sqlite3 "$@""#;
    home.sh("a", &format!("printf '#!/bin/sh\\n%s\\n' '{launcher}' > /bin/sqlite3; chmod +x /bin/sqlite3"));
}

fn home_with_database(policy: &str) -> Home {
    let home = gated_home("", policy);
    install_sqlite(&home);
    home.sh(
        "a",
        "sqlite3 app.db \"CREATE TABLE users (name TEXT); INSERT INTO users VALUES ('ada')\"
         echo \"INSERT INTO users VALUES ('bo'); ALTER TABLE users ADD email TEXT;\" > up.sql",
    );
    home
}

fn users(home: &Home) -> String {
    home.sh("a", "sqlite3 -header app.db 'SELECT * FROM users'")
}

#[test]
fn a_migration_waits_and_shows_its_change_without_making_it() {
    let home = home_with_database("");
    let (id, action) = home.pending("a", &["--reason", "schema 2"], MIGRATE);
    assert_eq!(
        (&action["risk"], &action["evidence"]["dry_run"]["outcome"]),
        (&json!("high"), &json!("passed"))
    );
    assert_holds(
        &home.ok(&["action", &id]),
        &[
            MIGRATE,
            "schema 2",
            "modified /workspace/app.db",
            "+CREATE TABLE users (name TEXT, email TEXT);",
            "+-- users: 2 rows",
            "ALTER TABLE users ADD email TEXT;",
        ],
    );
    assert_eq!((users(&home).as_str(), home.list(&["ls"]).len()), ("name\nada", 1));
    assert_holds(&home.fails(&["approve", &id]), &["--yes"]);
}

#[test]
fn a_migration_whose_script_or_database_changed_is_shown_again_with_the_difference() {
    let home = home_with_database("");
    let (id, _) = home.pending("a", &[], MIGRATE);
    home.sh("a", "sed -i s/email/phone/ up.sql; sqlite3 app.db \"INSERT INTO users VALUES ('cy')\"");
    let again = home.approve(&id);
    assert_eq!(
        (&again["state"], &again["revision"], &again["approvals"]),
        (&json!("pending"), &json!(2), &json!([]))
    );
    assert_holds(
        &home.ok(&["action", &id]),
        &[
            "/workspace/app.db, /workspace/up.sql changed",
            "-INSERT INTO",
            "ADD phone TEXT;",
            "+-- users: 3 rows",
        ],
    );
    assert_holds(&home.fails(&["approve", &id, "--yes", "--revision", "1"]), &["revision 1"]);
    assert_eq!(users(&home), "name\nada\ncy");

    // A change to anything else voids nothing.
    home.sh("a", "echo > unrelated");
    assert_eq!(home.approve(&id)["state"], "succeeded");
    let trail = ["requested", "pending", "approved", "drifted", "pending", "approved", "started", "ended"];
    assert_eq!(home.audit_trail(&id), trail);
}

#[test]
fn a_migration_is_applied_once_however_many_approve_it_and_a_rollback_undoes_it() {
    let home = home_with_database("");
    let (id, _) = home.pending("a", &[], MIGRATE);
    let approvers = [(); 3].map(|()| home.spawn(&["approve", &id, "--yes"]));
    let accepted = approvers.map(|approver| approver.wait_with_output().unwrap().status.success());
    assert_eq!(accepted.iter().filter(|accepted| **accepted).count(), 1);
    let ended = home.json(&["action", &id]);
    assert_eq!((&ended["state"], &ended["exit_code"]), (&json!("succeeded"), &json!(0)));
    assert_eq!(users(&home), "name|email\nada|\nbo|");

    let rollback = home.run(&["restore", "a", "--snapshot", &text(&ended["snapshot"])]);
    assert_holds(&stderr(&rollback), &["effects outside the VM remain", &id]);
    assert_holds(&home.fails(&["approve", &id, "--yes"]), &["succeeded"]);
    assert_eq!(users(&home), "name\nada");
}

#[test]
fn under_coding_a_local_delete_asks_nobody_names_the_lost_rows_and_can_be_undone() {
    let home = home_with_database("profile = 'coding'");
    let action = home.json(&["act", "a", "--", "sqlite3 app.db 'delete from users'"]);
    assert_eq!(action["risk"], "medium");
    assert_eq!(action["changes"]["files"][0]["losses"], json!(["1 of 1 row of users"]));
    home.ok(&["restore-workspace", "a", &text(&action["snapshot"])]);
    assert_eq!(users(&home), "name\nada");
}
