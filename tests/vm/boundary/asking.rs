//! Connections that no rule allows, in a namespace where they wait for a person, and the log of all connections.

use super::*;

#[test]
fn a_refusal_becomes_a_request_that_is_allowed_once_for_a_time_or_always() {
    let lab = Lab::new("ask = ['default']\n", "", &[]);
    let home = &lab.home;
    // The first name is asked for by the proxy, which gives reasons, and the others by capture.
    let wget = |host: &str| {
        let proxy = if host == "model.test" { "on" } else { "off" };
        format!("wget -Y {proxy} -qO- {}", lab.http(host, "/"))
    };
    let to = |host: &str| format!("{host}:{}", lab.server.plain_port);
    let ask = |host: &str| {
        let client = lab.start_in("a", &wget(host));
        let (id, asked) = lab.await_pending(1);
        assert_eq!(text(&asked["command"]), format!("CONNECT {}", to(host)));
        (id, client)
    };

    home.ok(&["set", "a", "--idle", "1h"]);
    let (id, client) = ask("model.test");
    assert!(lab.server.received().is_empty());
    assert_holds(&home.show("a")["kept_awake_by"].to_string(), &["reply"]);
    assert_eq!(home.approve(&id)["state"], "succeeded");
    assert_eq!(printed(client), "done");

    // A time outlasts the orchestrator, and can be taken back.
    let (id, client) = ask("model.test");
    assert_holds(&home.ok(&["approve", &id, "--yes", "--for", "1h"]), &["running"]);
    assert_eq!(printed(client), "done");
    let has_ended = |entry: &Value| entry["ended_at"].is_string();
    eventually("its end is logged", || {
        home.show("a")["connections"].as_array().unwrap().iter().all(has_ended)
    });
    home.kill_orchestrator();
    assert_eq!(home.sh("a", &wget("model.test")), "done");
    let streaming = lab.start_in("a", &format!("wget -qO- {}", lab.http("model.test", "/?slow")));
    eventually("the request arrives", || lab.server.last().line == "GET /?slow");
    home.ok(&["cancel", &id]);
    assert!(printed(streaming).contains("502"));

    // A denial answers the retries too, so that nobody is called again.
    let (id, client) = ask("model.test");
    home.ok(&["deny", &id, "--reason", "use the mirror"]);
    for client in [client, lab.start_in("a", &wget("model.test"))] {
        assert_holds(&printed(client), &["403", "use the mirror"]);
    }

    let (id, client) = ask("pay.test");
    home.ok(&["approve", &id, "--yes", "--always"]);
    assert_eq!((printed(client), text(&home.show("a")["egress"][0])), ("done".into(), to("pay.test")));

    // A fork's egress is closed, so it asks nobody.
    home.ok(&["fork", "a"]);
    assert!(printed(lab.start_in("a-1", &wget("other.test"))).contains("Connection refused"));
    assert_eq!(home.list(&["actions"]).len(), 4);

    // The log has each connection, also after a sleep and a restart. Lists leave it out.
    home.ok(&["stop"]);
    let log = home.show("a")["connections"].as_array().unwrap().clone();
    let outcomes = Vec::from_iter(log.iter().map(|entry| text(&entry["outcome"])));
    // The one that failed is the request that the cancellation cut.
    assert_eq!(outcomes, ["allowed", "allowed", "allowed", "failed", "refused", "refused", "allowed"]);
    let last = log.last().unwrap();
    assert!(
        last["host"] == "pay.test"
            && last["sent_bytes"].as_u64() > Some(20)
            && last["received_bytes"].as_u64() > Some(20)
    );
    assert_holds(&home.ok(&["show", "a"]), &["connections", "allowed, sent "]);
    assert!(home.list(&["ls"])[0].get("connections").is_none());
}
