//! One Service for every VM, with one set of tokens.

use std::process::Command;

use serde_json::{Value, json};

use crate::cluster::*;
use crate::common::*;
use crate::terminal::Terminal;
use crate::{ask_to_run, wait_for_action};

/// The head and the body of an answer.
fn curl(port: u16, path: &str, arguments: &[&str]) -> (String, Value) {
    let mut curl = Command::new("curl");
    curl.args(["-si", "--noproxy", "*"]).args(arguments).arg(format!("http://127.0.0.1:{port}{path}"));
    let answer = String::from_utf8(curl.output().unwrap().stdout).unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    (head.into(), serde_json::from_str(body).unwrap_or_else(|_| body.into()))
}

#[test]
fn any_node_answers_for_the_whole_cluster() {
    let Some(cluster) = Cluster::start() else { return };
    let (plane, client) = (&cluster.plane, &cluster.client);
    plane.kubectl("cordon n2 n3");
    assert_eq!(client.json(&["create", "a", "--env", "WORD=hello", "--idle", "never"])["node"], "n1");
    plane.kubectl("uncordon n2");
    plane.kubectl("cordon n1");
    assert!(client.fails(&["create", "a"]).contains("already exists"));
    assert!(client.fails(&["create", "nowhere/a"]).contains("kubectl create namespace nowhere"));
    assert!(client.fails(&["create", "b", "--image", "absent"]).contains("absent"));
    assert_eq!(client.json(&["create", "b", "--idle", "never"])["node"], "n2");
    plane.kubectl("uncordon n1 n3");
    assert_eq!(cluster.wait_for_state("b", "running"), "n2");
    assert!(client.fails(&["rename", "b", "a"]).contains("already exists"));

    let third = cluster.client_of(cluster.machine("n3"));
    assert_eq!(third.sh("a", "echo $WORD"), "hello");
    let file = third.scratch("file");
    std::fs::write(&file, vec![7; 3 << 20]).unwrap();
    third.ok(&["cp", file.to_str().unwrap(), "b:/tmp/file"]);
    assert_eq!(third.sh("b", "wc -c < /tmp/file"), (3 << 20).to_string());
    assert!(third.fails(&["show", "c"]).contains("no VM"));
    assert!(third.fails(&["stop"]).contains("kubectl"));
    let table = third.ok(&["ls"]);
    assert!(["NODE", "n1", "n2"].iter().all(|word| table.contains(word)), "{table}");
    assert_eq!(third.json(&["usage"])["vms"].as_array().unwrap().len(), 2);
    let created = third
        .list(&["events"])
        .into_iter()
        .filter(|entry| entry["type"] == "create")
        .map(|entry| text(&entry["vm"]));
    assert_eq!(Vec::from_iter(created), ["a", "b"]);

    // Forks on two nodes never share a name.
    assert_eq!(third.list(&["fork", "a", "--hibernated", "--prefix", "kid"])[0]["name"], "kid-1");
    assert_eq!(third.list(&["fork", "b", "--hibernated", "--prefix", "kid"])[0]["name"], "kid-2");
    third.ok(&["rm", "kid-1", "kid-2", "--purge", "--yes"]);
    assert_eq!(third.list(&["ls", "--removed"]).len(), 2);

    // A token that one node makes has its role on all, until any revokes it.
    let mut viewer = cluster.client_of(cluster.machine("n2"));
    let token = third.json(&["token", "create", "viewer", "--role", "viewer"]);
    viewer.env.push(("TORPOR_TOKEN".into(), text(&token["token"])));
    eventually("the token is known", || viewer.run(&["show", "a"]).status.success());
    assert!(viewer.fails(&["hibernate", "a"]).contains("needs the role"));
    assert!(viewer.fails(&["create", "c"]).contains("needs the role"));
    cluster.machine("n1").local().ok(&["token", "revoke", "viewer"]);
    eventually("the token is refused", || !viewer.run(&["ls"]).status.success());
    let port = cluster.machine("n1").api_port;
    for headers in [&["-H", "torpor-node-key: guess"][..], &[]] {
        assert!(
            curl(port, "/cluster/v1/question", &[headers, &["-d", "\"Ping\""]].concat()).0.contains(" 401 ")
        );
    }

    let token = client.env.iter().find(|(name, _)| name == "TORPOR_TOKEN").unwrap();
    let smuggled = ["--path-as-is", "-H", &format!("authorization: Bearer {}", token.1), "-d", "\"Ping\""];
    assert!(curl(port, "/v1/vms/b/../../../cluster/v1/question", &smuggled).0.contains(" 404 "));

    // An image goes to every node.
    let tree = third.scratch("tree");
    std::fs::create_dir(&tree).unwrap();
    std::fs::write(tree.join("data"), "data").unwrap();
    third.ok(&["image", "import", "data", tree.to_str().unwrap()]);
    assert!(cluster.machines.iter().all(|machine| machine.local().ok(&["image", "ls"]).contains("data")));
    third.ok(&["image", "rm", "data"]);
    assert!(cluster.machines.iter().all(|machine| !machine.local().ok(&["image", "ls"]).contains("data")));

    // The console has a column for the node, and one queue for the approvals of all.
    let actions = ["a", "b"].map(|vm| ask_to_run(&third, vm, vm));
    let mut console = Terminal::open(&third.command(&[]), (80, 24), true);
    for row in [["NAME", "NODE"], [" a ", "n1"], [" b ", "n2"]] {
        console.wait_for(&row);
    }
    console.press("2");
    console.wait_for(&["echo a"]);
    console.wait_for(&["echo b"]);
    for (vm, id) in ["a", "b"].iter().zip(&actions) {
        third.ok(&["approve", id, "--yes"]);
        wait_for_action(&third, id, "succeeded");
        assert_eq!(third.sh(vm, "cat /tmp/runs-*"), *vm);
    }
    assert_eq!(third.list(&["actions", "--limit", "1"])[0]["id"], actions[1]);

    // A node that does not answer is not taken to have nothing.
    cluster.machine("n1").switch_off();
    let listed = third.run(&["ls"]);
    assert!(
        listed.status.success() && String::from_utf8_lossy(&listed.stderr).contains("n1 does not answer")
    );
    assert!(third.fails(&["show", "a"]).contains("may be on the node n1"));
    console.wait_for(&["2 of 3 nodes", "n1 missing"]);
    assert!(third.fails(&["create", "a"]).contains("already exists"));
}

#[test]
fn e2bs_api_reaches_a_sandbox_through_any_node() {
    let Some(cluster) = Cluster::start() else { return };
    let token = text(&cluster.client.json(&["token", "create", "app", "--role", "runner"])["token"]);
    let key = format!("x-api-key: {token}");
    let port = cluster.machine("n3").e2b_port;
    let call = |path: &str, arguments: &[&str]| curl(port, path, &[&["-H", &key], arguments].concat());
    eventually("the token is known", || call("/v2/sandboxes", &[]).0.contains(" 200 "));
    let create = |template: &str, repeat: &str| {
        let request = json!({ "templateID": template, "timeout": 3600 }).to_string();
        let (head, sandbox) =
            call("/sandboxes", &["-H", &format!("idempotency-key: {repeat}"), "-d", &request]);
        assert!(head.contains(" 201 "), "{sandbox}");
        sandbox
    };
    let sandboxes = ["n1", "n2"].map(|node| {
        cluster.plane.kubectl("cordon n1 n2 n3");
        cluster.plane.kubectl(&format!("uncordon {node}"));
        let sandbox = create("default", node);
        assert_eq!(cluster.client.show(&text(&sandbox["sandboxID"]))["node"], node);
        sandbox
    });
    let ids = sandboxes.each_ref().map(|sandbox| text(&sandbox["sandboxID"]));
    assert_eq!(create("default", "n1")["sandboxID"], ids[0]);

    let (head, first_page) = call("/v2/sandboxes?limit=1", &[]);
    let next = head.lines().find_map(|line| line.strip_prefix("x-next-token: ")).unwrap();
    let (head, second_page) = call(&format!("/v2/sandboxes?limit=1&nextToken={next}"), &[]);
    assert_eq!([text(&second_page[0]["sandboxID"]), text(&first_page[0]["sandboxID"])], ids);
    assert!(!head.contains("x-next-token"));

    // A guest's own port gets neither the nodes' key nor the client's token.
    let script = "mkdir -p /tmp/www/cgi-bin; cd /tmp/www; printf '#!/bin/sh\\necho; env' > cgi-bin/env; chmod +x cgi-bin/env; httpd -p 8000";
    cluster.client.sh(&ids[0], script);
    let access = format!("x-access-token: {}", text(&sandboxes[0]["envdAccessToken"]));
    let (_, seen) =
        curl(port, "/cgi-bin/env", &["-H", &access, "-H", &format!("host: 8000-{}.localhost", ids[0])]);
    assert!(
        text(&seen).contains("HTTP_HOST=8000-")
            && !text(&seen).contains("HTTP_TORPOR")
            && !text(&seen).contains("TOKEN"),
        "{seen}"
    );

    // A sandbox that is made from a snapshot starts where that is.
    call(&format!("/sandboxes/{}/snapshots", ids[0]), &["-d", r#"{"name": "ready"}"#]);
    let copy = text(&create("ready", "copy")["sandboxID"]);
    assert_eq!(cluster.client.show(&copy)["node"], "n1");
    for id in ids.iter().chain([&copy]) {
        assert!(call(&format!("/sandboxes/{id}"), &["-X", "DELETE"]).0.contains(" 204 "));
    }

    // E2B's own SDK, with each connection going to another node.
    cluster.plane.kubectl("uncordon n1 n3");
    let script = r#"
import urllib.request
from e2b import Sandbox
sandbox = Sandbox.create("default")
sandbox.files.write("/tmp/note", "kept", user="root")
sandbox.pause()
sandbox = Sandbox.connect(sandbox.sandbox_id)
assert sandbox.files.read("/tmp/note", user="root") == "kept"
for _ in range(3):
    assert urllib.request.urlopen(sandbox.download_url("/tmp/note", user="root")).read() == b"kept"
assert sandbox.kill()
"#;
    let url = format!("http://127.0.0.1:{}", cluster.e2b_port);
    let mut python = Command::new(target_directory().join("python/bin/python"));
    python.env_clear().envs([("E2B_API_KEY", &token), ("E2B_API_URL", &url), ("E2B_SANDBOX_URL", &url)]);
    let output = python.env("E2B_DOMAIN", "localhost").args(["-c", script]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
