//! What a runner may do, through Torpor's own API and through E2B's, and what becomes of its sandboxes.

use serde_json::{Value, json};

use super::http::{Answer, port_of, request_on};
use super::token;
use crate::common::*;
use crate::sockets::Server;

struct Runner {
    home: Home,
    key: String,
    port: u16,
}

impl Runner {
    /// `config` goes on from `[e2b]`.
    fn new(config: &str) -> Self {
        let home = Home::with_config(&format!("[e2b]\nlisten = 0\nmemory = '128MiB'\n{config}"));
        Self { key: token(&home, "bot", "runner", &[]), port: port_of(&home, "e2b"), home }
    }

    fn call(&self, route: &str, body: Value) -> Answer {
        request_on(self.port, &format!("X-API-Key: {}\r\n", self.key), route, body.to_string())
    }

    /// Its id, and all that the answer says.
    fn create(&self, mut request: Value) -> (String, Value) {
        request["templateID"] = "default".into();
        request["timeout"] = 9000.into();
        let created = self.call("POST /v2/sandboxes", request).json();
        (text(&created["sandboxID"]), created)
    }

    fn visit(&self, sandbox: &Value, route: &str, body: impl AsRef<[u8]>) -> Answer {
        let (id, token) = (text(&sandbox["sandboxID"]), text(&sandbox["envdAccessToken"]));
        request_on(self.port, &format!("E2b-Sandbox-Id: {id}\r\nX-Access-Token: {token}\r\n"), route, body)
    }

    fn start(&self, sandbox: &Value, script: &str) -> Answer {
        let message = json!({ "process": { "cmd": "sh", "args": ["-c", script] } }).to_string();
        let envelope = [&[0][..], &(message.len() as u32).to_be_bytes(), message.as_bytes()].concat();
        self.visit(sandbox, "POST /process.Process/Start", envelope)
    }

    /// What the `torpor` command prints with the runner's token, if it succeeds, and otherwise its error.
    fn torpor(&self, args: &[&str]) -> Result<String, String> {
        let output = self.home.command(args).env("TORPOR_TOKEN", &self.key).output().unwrap();
        let printed = |bytes: Vec<u8>| String::from_utf8(bytes).unwrap().trim().to_owned();
        if output.status.success() { Ok(printed(output.stdout)) } else { Err(printed(output.stderr)) }
    }
}

#[test]
fn a_runner_runs_anything_but_only_in_what_runners_made() {
    let runner = Runner::new("");
    let home = &runner.home;
    assert!(runner.key.strip_prefix("e2b_").unwrap().bytes().all(|digit| digit.is_ascii_hexdigit()));
    runner.torpor(&["create", "own", "--memory", "128MiB"]).unwrap();
    assert_eq!(runner.torpor(&["exec", "own", "--", "echo", "free"]).unwrap(), "free");
    runner.torpor(&["fork", "own", "--name", "its-fork", "--hibernated"]).unwrap();
    home.ok(&["fork", "own", "--name", "operators-fork", "--hibernated"]);

    let action = text(&home.json(&["act", "own", "--risk", "high", "--no-wait", "--", "true"])["id"]);
    for refused in [
        &["exec", "operators-fork", "--", "true"][..],
        &["fork", "operators-fork"],
        &["rm", "operators-fork", "--yes"],
        &["rm", "its-fork", "--purge", "--yes"],
        &["set", "own", "--allow", "localhost:80"],
        &["create", "open", "--allow", "localhost:80"],
        &["fork", "own", "--inherit-egress"],
        &["approve", &action, "--yes"],
        &["cancel", &action],
    ] {
        assert!(runner.torpor(refused).unwrap_err().contains("needs the role"), "{refused:?}");
    }
    runner.torpor(&["rm", "its-fork", "--yes"]).unwrap();

    home.ok(&["hold", "own"]);
    let id = text(&home.show("own")["id"]);
    assert_eq!(runner.call(&format!("DELETE /sandboxes/{id}"), json!({})).status, 412);
}

#[test]
fn a_sandboxs_network_rules_narrow_its_namespaces_and_never_widen_them() {
    let (allowed, other) = (Server::start(), Server::start());
    let runner = Runner::new(&format!(
        "[network]\nhosts = {{ 'allowed.test' = '127.0.0.1', 'other.test' = '127.0.0.1' }}\n\
         [forks]\nkeep_egress = ['default']\n[egress]\ndefault = ['allowed.test:{}']\n",
        allowed.port
    ));
    let (id, _) = runner.create(json!({ "network": { "allowOut": ["other.test", "127.0.0.0/8"] } }));
    let reaches = |vm: &str, host: &str, server: &Server| {
        let script = format!("nc {host} {} -e true", server.port);
        let is_connected = runner.home.run(&["exec", vm, "--", "sh", "-c", &script]).status.success();
        if is_connected {
            server.accept();
        }
        is_connected
    };
    let update =
        |rules: Value| assert_eq!(runner.call(&format!("PUT /sandboxes/{id}/network"), rules).status, 204);
    assert!(reaches(&id, "allowed.test", &allowed));
    assert!(!reaches(&id, "other.test", &other));

    update(json!({ "allow_internet_access": false }));
    assert!(!reaches(&id, "allowed.test", &allowed));
    let fork = runner.call(&format!("POST /sandboxes/{id}/fork"), json!({ "timeout": 9000 })).json();
    assert!(!reaches(&text(&fork[0]["sandbox"]["sandboxID"]), "allowed.test", &allowed));
    runner.home.ok(&["fork", &id, "--name", "plain"]);
    assert!(!reaches("plain", "allowed.test", &allowed));
    update(json!({ "denyOut": ["127.0.0.0/8"] }));
    assert!(!reaches(&id, "allowed.test", &allowed));
    update(json!({ "denyOut": ["0.0.0.0/0"], "allowOut": ["*.test"] }));
    assert!(reaches(&id, "allowed.test", &allowed));

    runner.home.ok(&["set", &id, "--egress", "closed"]);
    update(json!({ "allow_internet_access": true }));
    assert!(!reaches(&id, "allowed.test", &allowed));
    assert!(!other.was_called());
}

#[test]
fn a_sandbox_sleeps_unnoticed_and_keeps_its_terms_through_a_crash() {
    let mut runner = Runner::new("");
    let (id, sandbox) = runner.create(
        json!({ "autoPause": true, "pausedRetentionSeconds": 86400, "metadata": { "job": "a=b&c" } }),
    );
    assert_eq!(runner.home.show(&id)["idle"], "auto");
    crate::gate::assert_holds(&runner.home.ok(&["show", &id]), &["paused at its time-out", "job=a=b&c"]);
    assert_eq!(runner.home.show(&id)["retain"], "30d");
    let waiting = runner.start(
        &sandbox,
        "echo -n one; until [ -e /tmp/go ]; do sleep 0.1; done; head -c 300000 /dev/zero >&2; echo -n two",
    );
    runner.home.ok(&["hibernate", &id]);
    assert_eq!(runner.visit(&sandbox, "POST /files?path=/tmp/go", "").status, 200);
    let events = waiting.rest();
    // These are "one" and "two" in Base64.
    assert_eq!(
        ["b25l", "dHdv", r#""exitCode":0"#].map(|part| events.matches(part).count()),
        [1; 3],
        "{events}"
    );

    runner.home.ok(&["hibernate", &id]);
    assert_eq!(runner.visit(&sandbox, "GET /health", "").status, 204);
    assert_eq!(
        runner.call("GET /v2/sandboxes?state=running&metadata=job%3Da%25253Db%252526c", json!({})).json()[0]
            ["sandboxID"],
        id
    );
    assert_eq!(runner.home.state(&id), "hibernated");

    runner.home.ok(&["restore", &id]);
    assert_eq!(runner.call(&format!("POST /sandboxes/{id}/timeout"), json!({ "timeout": 2 })).status, 204);
    runner.home.kill_orchestrator();
    runner.port = port_of(&runner.home, "e2b");
    eventually("it is paused", || {
        runner.call(&format!("GET /sandboxes/{id}"), json!({})).json()["state"] == "paused"
    });
    assert_eq!(runner.visit(&sandbox, "GET /files?path=/tmp/go", "").status, 502);
    assert!(runner.home.ok(&["events", &id]).contains("has timed out"));
    eventually("its retention applies", || runner.home.show(&id)["retain"] == "1d");
    assert_eq!(runner.call(&format!("POST /sandboxes/{id}/connect"), json!({ "timeout": 9000 })).status, 201);
    assert_eq!(runner.visit(&sandbox, "GET /files?path=/tmp/go", "").status, 200);

    // A kill can be taken back, and an access token ends with the key that it came from.
    assert_eq!(runner.call(&format!("DELETE /sandboxes/{id}"), json!({})).status, 204);
    runner.home.ok(&["recover", &id]);
    assert_eq!(runner.call(&format!("POST /v2/sandboxes/{id}/connect"), json!({})).status, 201);
    let open = runner.start(&sandbox, "sleep 9000");
    runner.home.ok(&["token", "revoke", "bot"]);
    assert!(!open.rest().contains("exitCode"));
    assert_eq!(runner.visit(&sandbox, "GET /health", "").status, 401);
    let audit = runner.home.ok(&["audit"]);
    assert!(audit.contains("sleep 9000") && audit.contains("through E2B's API"), "{audit}");
}

#[test]
fn a_guests_port_needs_a_token_unless_it_is_public_and_the_guest_never_sees_one() {
    let runner = Runner::new("");
    let (id, sandbox) = runner.create(json!({ "network": { "allowPublicTraffic": false } }));
    let echo_head = "#!/bin/sh\nprintf 'HTTP/1.0 200 OK\\r\\n\\r\\n'\nwhile read -r line && [ ${#line} -gt 1 ]; do echo $line; done\n";
    runner.visit(&sandbox, "POST /files?path=/tmp/serve", echo_head);
    runner.home.sh(&id, "chmod +x /tmp/serve; setsid nc -ll -p 8000 -e /tmp/serve > /dev/null 2>&1 &");
    let get = |port: u16, id: &str, headers: &str| {
        request_on(runner.port, &format!("Host: {port}-{id}.localhost\r\n{headers}"), "GET /files?x=1", "")
    };
    let traffic = text(&sandbox["trafficAccessToken"]);
    let with_token = format!("E2B-Traffic-Access-Token: {traffic}\r\n");
    assert_eq!(get(8000, &id, "").status, 401);
    eventually("the server answers", || get(8000, &id, &with_token).status == 200);
    runner.home.ok(&["hibernate", &id]);
    let seen = get(8000, &id, &with_token).rest();
    assert!(seen.contains("GET /files?x=1") && !seen.contains(&traffic), "{seen}");
    assert_eq!(get(3128, &id, &with_token).status, 403);
    assert!(get(8000, &id, &format!("{with_token}X-API-Key: its-own\r\n")).rest().contains("its-own"));
    assert!(get(8001, &id, &with_token).body.contains("port is not open"));
    assert_eq!(get(49983, &id, &format!("X-Access-Token: {traffic}\r\n")).status, 401);

    let snapshot =
        runner.call(&format!("POST /sandboxes/{id}/snapshots"), json!({ "name": "golden" })).json();
    let operator = format!("X-API-Key: {}\r\n", token(&runner.home, "dana", "operator", &[]));
    assert_eq!(
        request_on(runner.port, &operator, "POST /sandboxes", r#"{"templateID": "golden"}"#).status,
        404
    );
    runner.torpor(&["fork", &id, "--name", "private", "--hibernated"]).unwrap();
    assert_eq!(get(8000, &text(&runner.home.show("private")["id"]), "").status, 401);
    let public =
        runner.call("POST /sandboxes", json!({ "templateID": snapshot["names"][0], "timeout": 9000 })).json();
    assert_eq!(get(8000, &text(&public["sandboxID"]), "").status, 200);
}

#[test]
fn what_is_not_served_or_not_understood_gets_an_error_that_says_what_to_use() {
    let runner = Runner::new("");
    let create =
        |field: &str, value: Value| ("POST /sandboxes", json!({ "templateID": "default", field: value }));
    for ((route, body), status, says) in [
        (("POST /v3/templates", json!({})), 501, "torpor image import"),
        (("POST /volumes", json!({})), 501, "snapshot"),
        (("GET /secrets", json!({})), 501, "e2b.credentials"),
        (("GET /v2/sandboxes?nextToken=x", json!({})), 400, "next token"),
        (create("volumeMounts", json!([{ "name": "a", "path": "/a" }])), 501, "volumes"),
        (create("network", json!({ "rules": { "a.test": [] } })), 501, "inject"),
        (create("network", json!({ "denyOut": ["a b"] })), 400, "not a host name"),
        (create("templateID", json!("base")), 404, "make-base.sh"),
        (create("timeout", json!(-1)), 400, "malformed"),
        (create("metadata", json!({ "a": "b".repeat(20_000) })), 400, "metadata"),
    ] {
        let answer = runner.call(route, body);
        assert!(
            answer.status == status && text(&answer.json()["message"]).contains(says),
            "{route}: {}",
            answer.body
        );
    }
    assert!(runner.home.list(&["ls"]).is_empty());
}
