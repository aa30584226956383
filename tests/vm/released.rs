//! What a release stored and answered, which every later one must still read and answer.
//!
//! Each directory in `tests/data/released` is from one release, and never changes.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::access::http::request;
use crate::common::*;

/// Nothing in the recording may lapse.
const CONFIG: &str = "[retention]\nmaximum = \"36500d\"\n[gate]\njournal = \"36500d\"\n";
const VERBS: [&str; 7] = ["ls", "show a", "snapshots", "actions", "usage", "status", "classify -- rm -r x"];
/// These are the same whenever and wherever a recording is opened. Other fields need only keep their type.
const LASTING: [&str; 12] = [
    "id",
    "name",
    "namespace",
    "state",
    "vm",
    "parent",
    "labels",
    "depth",
    "risk",
    "command",
    "exit_code",
    "created_at",
];

fn released() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/released")
}

fn releases() -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(released()).unwrap().map(|entry| entry.unwrap().path())
}

fn answers(home: &Home) -> Value {
    VERBS.iter().map(|verb| (*verb, home.json(&Vec::from_iter(verb.split(' '))))).collect()
}

fn openapi(home: &Home) -> Value {
    home.ok(&["ls"]);
    request(home, "", "GET /v1/openapi.json", "").json()
}

fn read(file: PathBuf) -> Value {
    serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap()
}

fn assert_same_shape(then: &Value, now: &Value, at: &str) {
    match (then, now) {
        (Value::Object(then), Value::Object(now)) => then.iter().for_each(|(key, value)| {
            let (at, now) =
                (format!("{at}/{key}"), now.get(key).unwrap_or_else(|| panic!("{at}/{key} is gone")));
            assert!(!LASTING.contains(&key.as_str()) || value == now, "{at} was {value} and is {now}");
            assert_same_shape(value, now, &at);
        }),
        (Value::Array(then), Value::Array(now)) => {
            assert_eq!(then.len(), now.len(), "{at}");
            then.iter().zip(now).for_each(|(then, now)| assert_same_shape(then, now, at));
        }
        _ => assert_eq!(
            std::mem::discriminant(then),
            std::mem::discriminant(now),
            "{at} was {then} and is {now}"
        ),
    }
}

/// Whether a document says all that an earlier one did. Its prose may change.
fn covers(now: &Value, then: &Value) -> bool {
    match (then, now) {
        (Value::Object(then), Value::Object(_)) => then.iter().all(|(key, value)| match key.as_str() {
            "description" | "summary" | "version" if value.is_string() => true,
            _ => covers(&now[key], value),
        }),
        (Value::Array(then), Value::Array(now)) => {
            then.iter().all(|then| now.iter().any(|now| covers(now, then)))
        }
        _ => then == now,
    }
}

#[test]
fn a_released_catalog_opens_whole_with_its_audit_log() {
    for release in releases() {
        let home = Home::with_config(CONFIG);
        let catalog = rusqlite::Connection::open(home.path.join("catalog.db")).unwrap();
        catalog.execute_batch(&std::fs::read_to_string(release.join("catalog.sql")).unwrap()).unwrap();
        drop(catalog);
        assert_same_shape(&read(release.join("answers.json")), &answers(&home), "");
        let lines =
            |log: &str| Vec::from_iter(log.lines().map(|it| serde_json::from_str::<Value>(it).unwrap()));
        let audit = std::fs::read_to_string(release.join("audit.jsonl")).unwrap();
        assert_eq!(lines(&home.ok(&["audit", "--json"])), lines(&audit));
        // The recording leaves out the guests' memory, so each snapshot is a problem, and nothing else is.
        let report: Value = serde_json::from_slice(&home.run(&["verify", "--json"]).stdout).unwrap();
        assert!(
            report["problems"].as_array().unwrap().iter().all(|it| it["snapshot"].is_string()),
            "{report}"
        );
    }
}

#[test]
fn the_api_keeps_every_released_route_and_field_and_requires_no_more() {
    let now = openapi(&Home::new());
    for then in releases().map(|release| read(release.join("openapi.json"))) {
        for (path, methods) in then["paths"].as_object().unwrap() {
            assert!(covers(&now["paths"][path], methods), "{path} has changed");
        }
        for (name, then) in then["components"]["schemas"].as_object().unwrap() {
            let now = &now["components"]["schemas"][name];
            assert!(covers(now, then), "{name} has changed");
            assert!(
                !name.ends_with("Request") || now["required"] == then["required"],
                "{name} requires more"
            );
        }
    }
}

#[test]
#[ignore = "adds a directory for a release that changes a format"]
fn record_this_release() {
    let (release, home) = (released().join(env!("CARGO_PKG_VERSION")), Home::with_config(CONFIG));
    std::fs::create_dir(&release).unwrap();
    let settings =
        "create a --retain forever --label team=search --allow example.com:443 --env MODE=test --run true";
    home.ok(&Vec::from_iter(settings.split(' ')));
    home.ok(&["act", "a", "--reason", "a note", "--", "echo hello > note"]);
    for (command, answer) in [("rm -r note", "approve"), ("chmod -R 777 /etc", "deny")] {
        let id = text(&home.json(&["act", "a", "--no-wait", "--", command])["id"]);
        eventually("it is pending", || home.json(&["action", &id])["state"] == "pending");
        home.ok(&[answer, &id, "--yes"][..if answer == "approve" { 3 } else { 2 }]);
        eventually("it has ended", || {
            ["succeeded", "denied"].map(|it| json!(it)).contains(&home.json(&["action", &id])["state"])
        });
    }
    home.ok(&["token", "create", "bot", "--role", "agent"]);
    home.ok(&["fork", "a"]);
    home.ok(&["hibernate", "a", "a-1", "--cold"]);
    let write = |name: &str, text: String| std::fs::write(release.join(name), text + "\n").unwrap();
    write("answers.json", answers(&home).to_string());
    write("openapi.json", openapi(&home).to_string());
    write("audit.jsonl", home.ok(&["audit", "--json"]));
    home.ok(&["stop"]);
    let dump = [".dump", "SELECT 'PRAGMA user_version = ' || user_version || ';' FROM pragma_user_version"];
    let dump = Command::new("sqlite3").arg(home.path.join("catalog.db")).args(dump).output().unwrap();
    write("catalog.sql", String::from_utf8(dump.stdout).unwrap());
}
