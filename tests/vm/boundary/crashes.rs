//! The orchestrator is killed in every state of a held request, and the server counts what it received.

use super::*;

#[test]
fn a_held_request_is_sent_at_most_once_wherever_the_orchestrator_is_killed() {
    let critical =
        "[[request]]\nhost = 'pay.test'\npath = '/v1/payouts'\nrisk = 'critical'\ncompensate = 'true'\n";
    let lab = Lab::new("", &format!("delay = '3s'\n{REFUND_RULE}{critical}"), &["--allow", "pay.test:*"]);
    let Lab { home, server, .. } = &lab;
    let client = |path: &str, body: &str| {
        lab.start_in("a", &format!("wget -Y off -qO- --post-data {body} '{}'", lab.http("pay.test", path)))
    };
    let await_crash =
        |point: &str| eventually(point, || !home.is_armed(point) && !home.run(&["status"]).status.success());

    // Before the launch is committed, the same request passes once when its client tries again.
    for (point, path) in [
        ("action.requested", "/v1/refunds"),
        ("action.pending", "/v1/refunds"),
        ("action.merged", "/v1/refunds"),
        ("action.approved", "/v1/refunds"),
        ("action.approved", "/v1/payouts"),
        ("action.running", "/v1/payouts"),
    ] {
        let body = format!("at={point}{path}");
        home.ok(&["ls"]);
        home.arm(point, "crash");
        let mut clients = vec![client(path, &body)];
        if point == "action.merged" {
            lab.await_pending(1);
            clients.push(client(path, &body));
        } else if ["action.approved", "action.running"].contains(&point) {
            home.run(&["approve", &lab.await_pending(1).0, "--yes", "--no-wait"]);
        }
        await_crash(point);
        clients.into_iter().for_each(|client| drop(printed(client)));
        let id = text(&home.list(&["actions"]).pop().unwrap()["id"]);
        if !["action.approved", "action.running"].contains(&point) {
            assert_eq!(lab.await_pending(1).0, id);
            home.approve(&id);
        }
        // It is killed once more, as the approval waits for the client.
        eventually("the approval waits", || home.json(&["action", &id])["valid_until"].is_string());
        home.kill_orchestrator();
        assert_eq!(server.count(&body), 0, "{body}");
        assert_eq!(printed(client(path, &body)), "done", "{body}");
        assert_eq!((home.action_state(&id).as_str(), server.count(&body)), ("succeeded", 1), "{body}");
    }

    // After that it is never sent again, whether or not it arrived.
    for (point, state, count) in [
        ("action.started", "unknown", 0),
        ("while the server works", "unknown", 1),
        ("action.exited", "unknown", 1),
        ("action.ended", "succeeded", 1),
    ] {
        let body = format!("at={}", point.replace(' ', "-"));
        let is_in_flight = !point.starts_with("action.");
        let path = if is_in_flight { "/v1/refunds?slow" } else { "/v1/refunds" };
        let first = client(path, &body);
        let (id, _) = lab.await_pending(1);
        if !is_in_flight {
            home.arm(point, "crash");
        }
        home.run(&["approve", &id, "--yes", "--no-wait"]);
        if is_in_flight {
            eventually("the request arrives", || server.count(&body) == 1);
            home.kill_orchestrator();
        } else {
            await_crash(point);
        }
        printed(first);
        lab.await_state(&id, state);
        let retry = client(path, &body);
        let (second, held) = lab.await_pending(1);
        assert_eq!(held["earlier"][0]["state"], state, "{point}");
        home.ok(&["deny", &second]);
        printed(retry);
        assert_eq!(server.count(&body), count, "{point}");
    }
}
