//! What an approved action does to the world, and that it does so once.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::json;

use super::{assert_holds, gated_home};
use crate::common::*;

/// Gives the guest the host's `sqlite3`, with its libraries and their loader.
fn install_sqlite(home: &Home) {
    let found =
        Command::new("sh").args(["-ec", "command -v sqlite3; ldd $(command -v sqlite3)"]).output().unwrap();
    assert!(found.status.success(), "this test needs sqlite3, which make test installs");
    let directory = home.scratch("sqlite");
    std::fs::create_dir(&directory).unwrap();
    for file in String::from_utf8(found.stdout).unwrap().split_whitespace().filter(|it| it.starts_with('/')) {
        std::fs::copy(file, directory.join(file.rsplit('/').next().unwrap())).unwrap();
    }
    home.ok(&["cp", directory.to_str().unwrap(), "a:/sqlite"]);
    let launcher = r#"exec /sqlite/ld-* --library-path /sqlite /sqlite/sqlite3 "$@""#;
    home.sh("a", &format!("printf '#!/bin/sh\\n%s\\n' '{launcher}' > /bin/sqlite3; chmod +x /bin/sqlite3"));
}

#[test]
fn a_migration_waits_shows_its_change_applies_once_and_is_undone_by_a_rollback() {
    let home = gated_home("", "");
    install_sqlite(&home);
    home.sh(
        "a",
        "sqlite3 app.db \"CREATE TABLE users (name TEXT); INSERT INTO users VALUES ('ada')\"
         echo \"INSERT INTO users VALUES ('bo'); ALTER TABLE users ADD email TEXT;\" > up.sql",
    );
    let users = || home.sh("a", "sqlite3 -header app.db 'SELECT * FROM users'");
    let (id, action) = home.pending("a", &["--reason", "schema 2"], "sqlite3 app.db < up.sql");
    assert_eq!(
        (&action["risk"], &action["evidence"]["dry_run"]["outcome"]),
        (&json!("high"), &json!("passed"))
    );
    assert_holds(
        &home.ok(&["action", &id]),
        &[
            "sqlite3 app.db < up.sql",
            "schema 2",
            "modified /workspace/app.db",
            "+CREATE TABLE users (name TEXT, email TEXT);",
            "+-- users: 2 rows",
            "ALTER TABLE users ADD email TEXT;",
        ],
    );
    assert_eq!((users().as_str(), home.list(&["ls"]).len()), ("name\nada", 1));
    assert_holds(&home.fails(&["approve", &id]), &["--yes"]);

    // Its script changes, and so does the file that it would write.
    home.sh("a", "sed -i s/email/phone/ up.sql; sqlite3 app.db \"INSERT INTO users VALUES ('cy')\"");
    let again = home.json(&["approve", &id, "--yes"]);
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
    assert_eq!(users(), "name\nada\ncy");

    // A change to anything else voids nothing.
    home.sh("a", "echo > unrelated");
    let approvers = [(); 3].map(|()| home.spawn(&["approve", &id, "--yes"]));
    let accepted = approvers.map(|it| it.wait_with_output().unwrap().status.success());
    assert_eq!(accepted.iter().filter(|it| **it).count(), 1);
    let ended = home.json(&["action", &id]);
    assert_eq!((&ended["state"], &ended["exit_code"]), (&json!("succeeded"), &json!(0)));
    assert_eq!(users(), "name|phone\nada|\ncy|\nbo|");

    let rollback = home.run(&["restore", "a", "--snapshot", &text(&ended["snapshot"])]);
    assert_holds(&String::from_utf8_lossy(&rollback.stderr), &["effects outside the VM remain", &id]);
    assert_holds(&home.fails(&["approve", &id, "--yes"]), &["succeeded"]);
    assert_eq!(users(), "name\nada\ncy");
    let trail = ["requested", "pending", "approved", "drifted", "pending", "approved", "started", "ended"];
    assert_eq!(home.audit_trail(&id), trail);
}

/// A payment service on loopback. Returns its port and the paths that it was asked for.
fn bank() -> (u16, Arc<Mutex<Vec<String>>>) {
    let (listener, paths) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<String>>>::default());
    let (port, seen) = (listener.local_addr().unwrap().port(), paths.clone());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|it| !it.is_empty());
            seen.lock()
                .unwrap()
                .extend(Vec::from_iter(head).first().and_then(|it| it.split(' ').nth(1)).map(String::from));
            let _ = stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
        }
    });
    (port, paths)
}

#[test]
fn a_payment_alone_gets_its_grants_and_no_fork_or_rollback_repeats_it() {
    const CARD: &str = "4242424242424242";
    const CREDENTIAL: &str = "opensesame-7391";
    let (port, paths) = bank();
    let rule =
        format!("command = 'pay'\nrisk = 'critical'\negress = ['127.0.0.1:{port}']\ncredentials = ['bank']");
    let home = gated_home(
        "[credentials.bank]\nfile = 'bank-key'\nactions_only = true\n",
        &format!("delay = '1s'\n[[rule]]\n{rule}"),
    );
    std::fs::write(home.path.join("bank-key"), CREDENTIAL).unwrap();
    let call = format!("no_proxy= wget -qO- http://127.0.0.1:{port}");
    let script = format!(
        "echo \"$1 $2 with [$TORPOR_CREDENTIAL_BANK]\"; {call}/begin/$TORPOR_CREDENTIAL_BANK
         touch /tmp/begun; until [ -e /tmp/go ]; do sleep 0.1; done; {call}/$1"
    );
    home.sh("a", &format!("printf '#!/bin/sh -e\\n%s\\n' '{script}' > /bin/pay; chmod +x /bin/pay"));
    let (charge, refund) = (format!("pay charge {CARD}"), format!("pay refund {CARD}"));
    assert_holds(&home.fails(&["act", "a", "--", &charge]), &["critical", "--compensate"]);

    // Not even what the VM itself may reach is open to a dry run.
    home.ok(&["set", "a", "--allow", &format!("127.0.0.1:{port}")]);
    let flags = ["--compensate", &refund, "--key", "order-1"];
    let (id, action) = home.pending("a", &flags, &charge);
    let dry_run = &action["evidence"]["dry_run"];
    assert_eq!(dry_run["connections"], json!([format!("127.0.0.1:{port}")]));
    assert_eq!(dry_run["stdout"], "charge [redacted] with []\n");
    assert_holds(&home.ok(&["action", &id]), &["not testable", &charge, &refund, "the credential bank"]);
    assert!(paths.lock().unwrap().is_empty());
    home.ok(&["set", "a", "--disallow", &format!("127.0.0.1:{port}")]);

    assert_eq!(home.json(&["approve", &id, "--yes"])["state"], "delayed");
    let await_begin = |vm| {
        home.ok(&["exec", vm, "--timeout", "4m", "--", "sh", "-c", "until rm /tmp/begun; do sleep 0.1; done"])
    };
    await_begin("a");
    assert!(!home.run(&["exec", "a", "--", "sh", "-c", &format!("{call}/round-the-gate")]).status.success());
    let midway = text(&home.json(&["snapshot", "a"])["id"]);
    home.ok(&["fork", "a"]);
    home.ok(&["hibernate", "a"]);
    home.sh("a", "touch /tmp/go");
    let paid = home.json(&["action", &id, "--wait"]);
    assert_eq!((&paid["state"], &paid["command"]), (&json!("succeeded"), &json!("pay charge [redacted]")));
    assert_eq!(paid["stdout"], "charge [redacted] with [[redacted]]\n");

    // Both have the memory of the command half-way, and neither has the command.
    let rollback = home.json(&["restore", "a", "--snapshot", &midway]);
    assert_holds(&rollback[0]["warnings"].to_string(), &[&format!("torpor compensate {id}")]);
    for vm in ["a", "a-1"] {
        assert_eq!(home.sh(vm, "ps | grep -c '/bin/pa[y]' || true"), "0");
    }
    assert_eq!(home.json(&[&["act", "a"], &flags[..], &["--", &charge]].concat())["id"], *id);

    // The fork has no approval, and whoever decides on its request sees what its parent did.
    let (second, twin) = home.pending("a-1", &flags, &charge);
    assert_eq!(
        (&twin["earlier"][0]["action"], &twin["earlier"][0]["state"]),
        (&json!(id), &json!("succeeded"))
    );
    assert_holds(&home.ok(&["action", &second]), &["ran before", &id]);
    home.ok(&["approve", &second, "--yes"]);
    await_begin("a-1");
    home.ok(&["restore", "a-1", "--snapshot", &text(&twin["snapshot"])]);
    assert_eq!(home.json(&["action", &second, "--wait"])["state"], "unknown");

    home.sh("a", "touch /tmp/go; cp /bin/pay /tmp/pay; echo >> /bin/pay");
    assert_holds(&home.fails(&["compensate", &id]), &["/bin/pay changed"]);
    home.sh("a", "cat /tmp/pay > /bin/pay");
    assert_eq!(home.json(&["compensate", &id])["state"], "compensated");
    assert_holds(&home.fails(&["compensate", &id]), &["already"]);
    home.sh("a-1", "touch /tmp/go");
    home.ok(&["compensate", &second]);
    let begin = &*format!("/begin/{CREDENTIAL}");
    assert_eq!(*paths.lock().unwrap(), [begin, "/charge", begin, begin, "/refund", begin, "/refund"]);

    // Nothing can run any more, so nothing needs the exact commands.
    let kept =
        ["catalog.db", "catalog.db-wal", "torpor.log"].map(|it| std::fs::read(home.path.join(it)).unwrap());
    let kept = String::from_utf8_lossy(&kept.concat()).into_owned() + &home.ok(&["audit"]);
    assert!(kept.contains("pay charge") && !kept.contains(CARD) && !kept.contains(CREDENTIAL));
}
