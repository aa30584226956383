//! Every route that the orchestrator describes, crossed with every role and with a foreign namespace, on
//! the socket and on both ports.

use serde_json::{Value, json};

use super::http::{Answer, bearer, port_of, request, request_on};
use super::token;
use crate::common::{Home, eventually, text};

const ROLES: [&str; 5] = ["viewer", "agent", "approver", "operator", "runner"];

/// Written apart from the route table, so that opening a route to more than operators takes two edits.
fn may_call(role: &str, route: &str) -> bool {
    let (method, path) = route.split_once(" /v1/").unwrap();
    let roles: &[&str] = match (method, path) {
        (
            "GET",
            "health" | "openapi.json" | "caller" | "status" | "events" | "usage" | "audit" | "metrics",
        ) => &ROLES,
        ("GET", "vms" | "snapshots" | "actions" | "actions/{action}") | ("POST", "classify") => &ROLES,
        ("GET", "vms/{vm}" | "vms/{vm}/logs" | "vms/{vm}/logs/follow" | "vms/{vm}/snapshots") => &ROLES,
        // The VM here is not a runner's. `runners` has what a runner may do to one that is.
        ("POST", "vms") => &["agent", "runner"],
        ("POST", "vms/{vm}/fork" | "vms/{vm}/hibernate" | "vms/{vm}/restore" | "vms/{vm}/recheck")
        | ("POST", "vms/{vm}/snapshots" | "vms/{vm}/workspace/snapshots" | "vms/{vm}/actions")
        | ("GET", "vms/{vm}/file") => &["agent"],
        ("POST", "actions/{action}/approve" | "actions/{action}/deny" | "vms/{vm}/hold") => &["approver"],
        ("POST", "actions/{action}/compensate" | "actions/{action}/renew") => &["approver"],
        ("POST", "actions/{action}/amend") | ("GET", "actions/{action}/script") => &["approver"],
        ("GET", "actions/{action}/output" | "addresses" | "images") => &ROLES,
        ("GET", "disk" | "timeline" | "graphs" | "vms/{vm}/graphs" | "vms/{vm}/processes") => &ROLES,
        // An agent may also remove a VM, but only one that is its own fork.
        ("POST", "vms/{vm}/race") => &["agent"],
        ("POST", "actions/{action}/cancel") => &["agent", "approver"],
        ("POST", "vms/{vm}/commit" | "vms/{vm}/rename" | "vms/{vm}/ssh") => &["operator"],
        _ => &[],
    };
    role == "operator" || roles.contains(&role)
}

/// What a request is aimed at.
#[derive(Clone)]
struct Aim {
    namespace: &'static str,
    vm: String,
    action: String,
}

struct Route {
    name: String,
    operation: Value,
    /// Absent for the socket.
    port: Option<u16>,
}

impl Route {
    /// With a field that no handler knows wherever one fits, so that a call that is let through does little.
    fn call(&self, home: &Home, token: &str, aim: &Aim) -> Answer {
        let mut route =
            self.name.replace("{vm}", &aim.vm.replace('/', "%2F")).replace("{action}", &aim.action);
        while let Some((before, rest)) = route.split_once('{') {
            route = format!("{before}7{}", rest.split_once('}').unwrap().1);
        }
        if route.starts_with("DELETE") {
            route += "?unknown=1";
        }
        let mut body = json!({ "unknown": null });
        if self.target() == "namespace" {
            body["namespace"] = aim.namespace.into();
        }
        match self.port {
            Some(port) => request_on(port, &bearer(token), &route, body.to_string()),
            None => request(home, &bearer(token), &route, &body.to_string()),
        }
    }

    fn target(&self) -> &str {
        self.operation["x-torpor-target"].as_str().unwrap()
    }
}

fn routes(home: &Home, port: Option<u16>) -> Vec<Route> {
    let document = request(home, "", "GET /v1/openapi.json", "").json();
    let paths = document["paths"].as_object().unwrap().iter();
    let routes = paths.flat_map(|(path, methods)| {
        let methods = methods.as_object().unwrap().iter();
        methods.map(move |(method, it)| Route {
            name: format!("{} {path}", method.to_uppercase()),
            operation: it.clone(),
            port,
        })
    });
    routes.collect()
}

/// A VM with a snapshot, a wake and a pending action.
fn populate(home: &Home, namespace: &'static str) -> (Aim, String) {
    let vm = format!("{namespace}/box");
    let id = text(&home.json(&["create", "box", "--namespace", namespace, "--memory", "128MiB"])["id"]);
    let action = text(&home.json(&["act", &vm, "--risk", "high", "--no-wait", "--", "true"])["id"]);
    eventually("the action is pending", || home.json(&["action", &action])["state"] == "pending");
    home.ok(&["hibernate", &vm]);
    home.ok(&["restore", &vm]);
    (Aim { namespace, vm, action }, id)
}

#[test]
fn every_route_admits_only_its_roles_and_hides_other_namespaces() {
    let home = Home::with_config("[access]\nrequests_per_second = 100000\nlisten = 0\n[e2b]\nlisten = 0\n");
    let scoped = ROLES.map(|role| token(&home, role, role, &["ours"]));
    let unscoped = ROLES.map(|role| token(&home, &format!("any-{role}"), role, &[]));
    let mut events = request(&home, &bearer(&scoped[0]), "GET /v1/events", "");
    let (foreign, foreign_id) = populate(&home, "theirs");
    let status = request(&home, &bearer(&scoped[0]), "GET /v1/status", "").json();
    assert_eq!([&status["stored_bytes"], &status["logical_bytes"], &status["warm_bytes"]], [0; 3]);
    assert_ne!(home.json(&["status"])["stored_bytes"], 0);
    let (own, own_id) = populate(&home, "ours");
    let mut secrets = vec!["theirs".to_owned(), foreign_id.clone(), foreign.action.clone()];
    secrets.extend(home.list(&["snapshots", &foreign.vm]).iter().map(|it| text(&it["id"])));
    let assert_discreet = |said: &str| assert!(!secrets.iter().any(|it| said.contains(it)), "{said}");

    let routes =
        Vec::from_iter([None, Some(port_of(&home, "api"))].into_iter().flat_map(|port| routes(&home, port)));
    assert!(routes.len() > 30);
    for route in &routes {
        let name = &route.name;
        let turned_away: &[u16] = match route.port {
            Some(_) => &[401, 429],
            None if name == "GET /v1/health" => &[200],
            None => &[401],
        };
        assert!(turned_away.contains(&route.call(&home, "torpor_wrong", &own).status), "{name}");
        assert_eq!(name.contains("{vm}"), route.target() == "vm", "{name}");
        assert_eq!(name.contains("{action}"), route.target() == "action", "{name}");
        for token in &scoped {
            assert_hidden(&home, route, token, &foreign, &foreign_id);
        }
        let callers = ROLES.iter().zip(&scoped).map(|it| (it, route.target() != "host"));
        for ((role, token), is_in_scope) in callers.chain(ROLES.iter().zip(&unscoped).map(|it| (it, true))) {
            let is_allowed = is_in_scope && may_call(role, name);
            if is_allowed && name == "POST /v1/stop" {
                continue;
            }
            for aim in [own.clone(), Aim { vm: own_id.clone(), ..own.clone() }] {
                let Answer { status, body, .. } = route.call(&home, token, &aim);
                let is_let_in = ![401, 403].contains(&status) && !body.contains("there is no VM");
                assert!(
                    is_let_in == is_allowed && (is_allowed || status == 403),
                    "{role}, {name}: {status} {body}"
                );
                if scoped.contains(token) {
                    assert_discreet(&body);
                }
            }
        }
    }
    assert_eq!(
        (home.state(&foreign.vm), &home.json(&["action", &foreign.action])["state"]),
        ("running".into(), &json!("pending"))
    );
    for list in ["vms", "snapshots", "actions"] {
        let listed = request(&home, &bearer(&scoped[0]), &format!("GET /v1/{list}"), "").json();
        assert_eq!(listed[0]["namespace"], "ours", "{list}");
    }
    an_agent_cannot_go_round_the_gate(&home, &scoped[1], &own);

    every_e2b_route_admits_only_its_own_callers(&home, &scoped, &own_id);

    let overview = request(&home, &bearer(&scoped[0]), "GET /v1/events", "").next_event().unwrap();
    assert_eq!(overview["data"]["vms"][0]["id"], own_id);
    assert_discreet(&overview.to_string());
    home.ok(&["rm", &foreign.vm, "--purge", "--yes"]);
    home.ok(&["rm", &own.vm, "--purge", "--yes"]);
    for seq in 1.. {
        let event = events.next_event().unwrap();
        assert_discreet(&event.to_string());
        assert_eq!(event["seq"], seq, "a gap tells of another namespace's event");
        assert!(seq != 2 || event["data"]["namespace"] == "ours", "it heard of the other namespace: {event}");
        if event["type"] == "vm_deleted" && event["data"] == own_id {
            break;
        }
    }
    assert_eq!(request(&home, &bearer(&unscoped[3]), "POST /v1/stop", "").status, 200);
}

/// What exists in another namespace gets the same answer as what exists nowhere.
fn assert_hidden(home: &Home, route: &Route, token: &str, foreign: &Aim, foreign_id: &str) {
    let (no_id, no_action) = ("vm-000000000000", "act-000000000000");
    let pairs = match route.target() {
        "vm" => vec![(&*foreign.vm, "theirs/bax"), (&foreign.vm, "nowhere/box"), (foreign_id, no_id)],
        "action" => vec![(&*foreign.action, no_action)],
        "namespace" => vec![("theirs", "nowhere")],
        _ => Vec::new(),
    };
    for (real, absent) in pairs {
        let [real, absent] = [(real, "theirs"), (absent, "nowhere")].map(|(name, namespace)| {
            let answer = route.call(home, token, &Aim { namespace, vm: name.into(), action: name.into() });
            (answer.status, answer.body.replace(name, "NAME"))
        });
        assert_eq!(real, absent, "{}", route.name);
        assert_eq!(real.0, if route.target() == "namespace" { 403 } else { 404 }, "{}", route.name);
    }
}

fn an_agent_cannot_go_round_the_gate(home: &Home, agent: &str, own: &Aim) {
    let snapshot = home.json(&["snapshot", &own.vm])["id"].clone();
    let create =
        |field: &str, value: Value| ("vms", json!({ "name": "new", "namespace": "ours", field: value }));
    for (path, body) in [
        ("vms/ours%2Fbox/restore", json!({ "snapshot": snapshot })),
        create("run", json!("true")),
        create("env", json!({ "LD_PRELOAD": "/workspace/x.so" })),
        create("credentials", json!(["billing"])),
        create("publish", json!(["8080:80"])),
        create("allow", json!(["localhost:80"])),
        create("forward", json!(["80:localhost:80"])),
        create("egress", json!("namespace")),
        ("vms", json!({ "name": "new" })),
    ] {
        assert_eq!(
            request(home, &bearer(agent), &format!("POST /v1/{path}"), &body.to_string()).status,
            403,
            "{body}"
        );
    }
    // The handler would also read a struct from an array.
    let as_array = json!([snapshot]).to_string();
    assert_eq!(request(home, &bearer(agent), "POST /v1/vms/ours%2Fbox/restore", &as_array).status, 400);

    let run = |args: &[&str]| home.command(args).env("TORPOR_TOKEN", agent).output().unwrap();
    for args in [&["hibernate", &own.vm][..], &["restore", &own.vm], &["fork", &own.vm, "--hibernated"]] {
        assert!(run(args).status.success(), "{args:?}");
    }
    let refusal = String::from_utf8(run(&["exec", &own.vm, "--", "true"]).stderr).unwrap();
    assert!(refusal.contains("needs the role operator in the namespace ours"), "{refusal}");
    let asked = run(&["--json", "act", &own.vm, "--risk", "high", "--no-wait", "--", "false"]).stdout;
    assert_eq!(serde_json::from_slice::<Value>(&asked).unwrap()["requested_by"], "agent");
}

/// The routes of one of E2B's tables, read from its source so that none can be left out.
fn e2b_routes(source: &str) -> Vec<String> {
    let entries = source.lines().filter_map(|line| line.trim().strip_prefix(".route(\"")?.split_once('"'));
    let routes = entries.flat_map(|(path, handlers)| {
        let methods = ["get", "post", "put", "delete"]
            .into_iter()
            .filter(|method| handlers.contains(&format!("{method}(")));
        methods.map(move |method| format!("{} {path}", method.to_uppercase()))
    });
    routes.collect()
}

/// `tokens` are those of `ROLES` in the namespace `ours`, where `operators_vm` is no sandbox.
fn every_e2b_route_admits_only_its_own_callers(home: &Home, tokens: &[String; 5], operators_vm: &str) {
    let port = port_of(home, "e2b");
    let stranger = token(home, "stranger", "runner", &["elsewhere"]);
    let call =
        |key: &str, route: &str, body: &str| request_on(port, &format!("X-API-Key: {key}\r\n"), route, body);
    let create = |key: &str| {
        call(key, "POST /v2/sandboxes", r#"{"templateID": "default", "memoryMB": 128, "timeout": 9000}"#)
            .json()
    };
    let (own, foreign) = (create(&tokens[4]), create(&stranger));
    let (own_id, foreign_id) = (text(&own["sandboxID"]), text(&foreign["sandboxID"]));
    let foreign_snapshot = call(&stranger, &format!("POST /sandboxes/{foreign_id}/snapshots"), "").json();
    let foreign_snapshot = text(&foreign_snapshot["snapshotID"]);
    let is_turned_away = |answer: Answer| [401, 429].contains(&answer.status);

    let control = e2b_routes(include_str!("../../../src/api/e2b/control/mod.rs"));
    assert!(control.len() > 15);
    // A body that is no object, so that a call that is let through does nothing.
    for route in control.iter().map(|route| format!("{route}?sandbox_ids={foreign_id}")) {
        let on_own = route.replace("{id}", &own_id);
        for key in ["", "e2b_00", &text(&own["envdAccessToken"])] {
            assert!(is_turned_away(call(key, &on_own, "7")), "{route}");
        }
        for (role, key) in ROLES.iter().zip(tokens) {
            let is_allowed = ["runner", "operator"].contains(role);
            if !is_allowed || !route.starts_with("DELETE /sandboxes") {
                let Answer { status, body, .. } = call(key, &on_own, "7");
                assert_eq!((status == 403, status == 401), (!is_allowed, false), "{role}, {route}: {body}");
                assert!(!body.contains(&foreign_id) && !body.contains(&foreign_snapshot), "{route}: {body}");
            }
            let answer_for = |id: &str| {
                let answer = call(key, &route.replace("{id}", id), "7");
                (answer.status, answer.body.replace(id, "ID"))
            };
            for hidden in [&foreign_id, &foreign_snapshot, operators_vm] {
                assert_eq!(answer_for(hidden), answer_for("vm-000000000000"), "{role}, {route}");
            }
        }
    }
    let from_foreign = json!({ "templateID": foreign_snapshot }).to_string();
    assert_eq!(call(&tokens[4], "POST /sandboxes", &from_foreign).status, 404);

    let in_guest = e2b_routes(include_str!("../../../src/api/e2b/guest/mod.rs"));
    assert!(in_guest.len() > 15);
    let fork = call(&tokens[4], &format!("POST /sandboxes/{own_id}/fork"), "").json()[0]["sandbox"].take();
    let access = text(&own["envdAccessToken"]);
    for route in in_guest {
        let visit = |id: &str, token: &str| {
            request_on(port, &format!("E2b-Sandbox-Id: {id}\r\nX-Access-Token: {token}\r\n"), &route, "7")
        };
        assert!([200, 204, 400].contains(&visit(&own_id, &access).status), "{route}");
        for other in [&foreign_id, &text(&fork["sandboxID"]), operators_vm] {
            assert!(is_turned_away(visit(other, &access)), "{route}");
        }
        for wrong in tokens.iter().chain([&String::new(), &text(&foreign["envdAccessToken"])]) {
            assert!(is_turned_away(visit(&own_id, wrong)), "{route}");
        }
    }
    for id in [own_id, foreign_id, foreign_snapshot, text(&fork["sandboxID"])] {
        home.ok(&["rm", &id, "--purge", "--yes"]);
    }
}
