//! Requests that wait at the boundary for a person.

use super::*;
use crate::sockets::{Peer, Server};

fn refunds(flags: &[&str]) -> Lab {
    Lab::new("", REFUND_RULE, &[&["--allow", "*.test:*"], flags].concat())
}

#[test]
fn a_risky_request_waits_is_shown_laid_out_and_is_sent_once_for_all_of_its_retries() {
    let lab = refunds(&[]);
    let Lab { home, server, .. } = &lab;
    let url = lab.https("pay.test", "/v1/refunds");
    assert_eq!(lab.curl(&[&url]), "done 200");
    assert_eq!(lab.curl(&["-d", "amount=1", &lab.https("pay.test", "/v1/charges")]), "done 200");
    assert!(home.list(&["actions"]).is_empty());

    // A retry joins, over either version of HTTP. Another key or body is another request.
    let body = r#"{"amount":4000,"password":"hunter2hunter2"}"#;
    let refund = |version: &str, key: &str, body: &str| {
        lab.start_curl(&[
            version,
            "-H",
            "Content-Type: application/json",
            "-H",
            &format!("Idempotency-Key: {key}"),
            "-d",
            body,
            &url,
        ])
    };
    let first = refund("--http2", "k1", body);
    let (id, held) = lab.await_pending(1);
    assert_eq!((text(&held["command"]), text(&held["risk"])), (format!("POST {url}"), "high".into()));
    let shown = home.ok(&["action", &id]);
    assert_holds(
        &shown,
        &["moves money", "\"amount\": 4000,", "hunter2hunter2", "idempotency-key: k1", "vm:a"],
    );
    assert_eq!(home.ok(&["action", &id, "--script", "body"]), body);
    let viewer = home.token("viewer", "viewer");
    assert!(!home.json_as(&viewer, &["action", &id]).to_string().contains("hunter2"));
    assert!(home.fails(&["amend", &id, "--", "true"]).contains("only a command"));
    assert!(home.fails(&["approve", &id, "--yes", "--always"]).contains("only a connection"));
    let retry = refund("--http1.1", "k1", body);
    lab.await_retries(&id, 1);
    let other_key = refund("--http2", "k2", body);
    let (denied, _) = lab.await_pending(2);
    let other_body = refund("--http2", "k1", "{}");
    let (cancelled, _) = lab.await_pending(3);
    assert_eq!(server.count(body), 0);

    home.ok(&["deny", &denied, "--reason", "not twice"]);
    assert_holds(&printed(other_key), &["was denied", "not twice", " 403"]);
    home.ok(&["cancel", &cancelled]);
    assert!(printed(other_body).ends_with(" 403"));
    let sent = home.approve(&id);
    assert_eq!(
        (&sent["state"], &sent["http_status"], &sent["stdout"]),
        (&"succeeded".into(), &200.into(), &"done".into())
    );
    assert_eq!([printed(first), printed(retry)], ["done 200", "done 200"]);
    assert_eq!(home.audit_trail(&id), ["requested", "pending", "merged", "approved", "started", "ended"]);

    // The approval is used up, and the next approver is told of the first run.
    let again = refund("--http2", "k1", body);
    let (second, held) = lab.await_pending(1);
    assert_eq!(held["earlier"][0]["action"], id);
    home.ok(&["deny", &second]);
    assert!(printed(again).ends_with(" 403"));
    assert_eq!((server.count(body), server.count("{}")), (1, 0));
    assert!(!home.all_that_is_kept().contains("hunter2"));

    // The server's refusal reaches the client as it is. A body past the limit is not kept.
    let declined = lab.start_curl(&["-d", "amount=2", &format!("{url}?fail")]);
    assert_eq!(home.approve(&lab.await_pending(1).0)["state"], "failed");
    assert_eq!(printed(declined), "declined 402");
    assert_eq!(server.last().header("accept-encoding"), "identity");
    std::fs::write(home.scratch("large"), vec![b'a'; 16 * MIB as usize + 1]).unwrap();
    let large = format!("@{}", home.scratch("large").display());
    assert!(lab.curl(&["--http1.1", "--data-binary", &large, &url]).ends_with(" 413"));

    // Many bodies on one HTTP/2 connection take turns, and all are read.
    std::fs::write(home.scratch("large"), vec![b'a'; MIB as usize]).unwrap();
    let mut crowd =
        lab.start_curl(&["--http2", "--parallel", "--data-binary", &large, &format!("{url}/[1-8]")]);
    lab.await_pending(8);
    crowd.kill().unwrap();
    crowd.wait().unwrap();
}

#[test]
fn an_approval_waits_for_a_client_that_has_gone_but_not_for_a_fork_or_past_a_rollback() {
    let lab = refunds(&[]);
    let Lab { home, server, .. } = &lab;
    let wget =
        |body: &str| format!("wget -Y off -qO- --post-data {body} {}", lab.http("pay.test", "/v1/refunds"));
    let approve_after_it_has_gone = |body: &str| {
        let client = lab.start_in("a", &wget(body));
        let (id, _) = lab.await_pending(1);
        home.sh("a", "killall -9 wget");
        printed(client);
        let approved = home.approve(&id);
        assert!(approved["state"] == "running" && approved["valid_until"].is_string(), "{approved:#}");
        id
    };

    // A client that has only shut its side down is still there.
    let request = "POST /v1/refunds HTTP/1.1\\r\\nHost: pay.test\\r\\nContent-Length: 3\\r\\n\\r\\nn=0";
    home.ok(&["set", "a", "--forward", &format!("8000:pay.test:{}", server.plain_port)]);
    let half_closed = lab.start_in("a", &format!("printf '{request}' | nc 127.0.0.1 8000"));
    assert_eq!(home.approve(&lab.await_pending(1).0)["state"], "succeeded");
    let reply = printed(half_closed);
    assert!(reply.starts_with("HTTP/1.1 200 OK\r\n") && reply.ends_with("done"), "{reply}");

    let id = approve_after_it_has_gone("n=1");
    home.ok(&["fork", "a", "--inherit-egress"]);
    let of_fork = lab.start_in("a-1", &wget("n=1"));
    let (forks_own, held) = lab.await_pending(1);
    assert_eq!(held["vm"], "a-1");
    home.ok(&["hibernate", "a"]);
    assert_eq!(server.count("n=1"), 0);
    assert_eq!(home.sh("a", &wget("n=1")), "done");
    assert_eq!((home.action_state(&id).as_str(), server.count("n=1")), ("succeeded", 1));
    home.ok(&["deny", &forks_own, "--reason", "its parent did that"]);
    assert_holds(&printed(of_fork), &["403", "its parent did that"]);

    let snapshot = text(&home.json(&["snapshot", "a"])["id"]);
    let voided = approve_after_it_has_gone("n=2");
    home.ok(&["restore", "a", "--snapshot", &snapshot]);
    let after_rollback = lab.start_in("a", &wget("n=2"));
    home.ok(&["deny", &lab.await_pending(1).0]);
    printed(after_rollback);
    assert_holds(&home.ok(&["action", &voided]), &["cancelled", "rolled back"]);

    let config = std::fs::read_to_string(home.path.join("config.toml")).unwrap();
    home.configure(&config.replace("[gate]\n", "[gate]\nretry_window = '1s'\n"));
    home.ok(&["reload"]);
    let client = lab.start_in("a", &wget("n=3"));
    let (lapsed, _) = lab.await_pending(1);
    home.ok(&["hibernate", "a"]);
    home.approve(&lapsed);
    lab.await_state(&lapsed, "expired");
    home.ok(&["restore", "a"]);
    printed(client);
    assert_eq!(["n=0", "n=1", "n=2", "n=3"].map(|body| server.count(body)), [1, 1, 0, 0]);
}

#[test]
fn no_name_address_forward_tunnel_or_spelling_goes_round_a_rule() {
    let lab = Lab::new("", "", &["--allow", "*.test:*,127.0.0.1:*"]);
    let Lab { home, server, .. } = &lab;
    let raw = Server::start();
    let tunnel = |to: &str| {
        let mut inside = Peer::connect(lab.proxy);
        assert!(inside.send(format!("CONNECT {to} HTTP/1.1\r\n\r\n")).message().starts_with("HTTP/1.1 200"));
        inside
    };

    // A new rule cuts a tunnel that was open before it.
    let mut early = tunnel(&format!("pay.test:{}", raw.port));
    let mut outside = raw.accept();
    early.send("x");
    assert_eq!(outside.take(1), b"x");
    home.set_policy(REFUND_RULE);
    early.expect_end();

    let is_held = |client: Child| {
        let (id, held) = lab.await_pending(1);
        home.ok(&["deny", &id]);
        assert!(printed(client).contains("403"));
        held
    };
    let post = |arguments: &[&str]| is_held(lab.start_curl(&[&["-d", "n=1"], arguments].concat()));
    let tls_port = server.tls_port;
    let by_address = post(&[&lab.http("127.0.0.1", "/v1/refunds")]);
    assert_eq!(text(&by_address["command"]), format!("POST {}", lab.http("pay.test", "/v1/refunds")));
    assert_eq!(by_address["request"]["via"], format!("127.0.0.1:{}", server.plain_port));
    post(&[&lab.https("127.0.0.1", "/v1/refunds")]);
    post(&[
        "--connect-to",
        &format!("pay.test:{tls_port}:other.test:{tls_port}"),
        &lab.https("pay.test", "/v1/refunds"),
    ]);
    post(&[
        "--connect-to",
        &format!("other.test:{tls_port}:pay.test:{tls_port}"),
        &lab.https("other.test", "/v1/refunds"),
    ]);
    post(&["--proxytunnel", "-H", "Host: other.test", &lab.http("PAY.test.", "/v1/refunds")]);
    post(&["--proxytunnel", "--http2-prior-knowledge", &lab.http("pay.test", "/v1/refunds")]);
    post(&["--path-as-is", &lab.https("pay.test", "/x/..//V1/%72efunds")]);
    post(&["-X", "GET", "-H", "X-HTTP-Method-Override: POST", &lab.https("pay.test", "/v1/refunds")]);
    home.ok(&["set", "a", "--forward", &format!("8000:127.0.0.1:{}", server.plain_port)]);
    is_held(lab.start_in("a", "wget -Y off -qO- --post-data n=1 http://127.0.0.1:8000/v1/refunds"));

    // A later request on a connection to another host is read too.
    let refund = "POST /v1/refunds HTTP/1.1\r\nHost: pay.test\r\nContent-Length: 3\r\n\r\nn=1";
    let mut kept_alive = tunnel(&format!("other.test:{}", server.plain_port));
    assert!(
        kept_alive.send("GET / HTTP/1.1\r\nHost: other.test\r\n\r\n").message().starts_with("HTTP/1.1 200")
    );
    kept_alive.send(refund);
    home.ok(&["deny", &lab.await_pending(1).0]);

    let mut odd_method = tunnel(&format!("other.test:{}", server.plain_port));
    odd_method.send(format!("1 / HTTP/1.1\r\nHost: other.test\r\n\r\n{refund}"));
    home.ok(&["deny", &lab.await_pending(1).0]);

    // What is not HTTP is refused at a ruled host and at its address, and passes to any other.
    for host in ["pay.test", "127.0.0.1"] {
        tunnel(&format!("{host}:{}", raw.port)).send("SSH-2.0-test\r\n").expect_end();
    }
    let mut nested = tunnel(&format!("pay.test:{}", raw.port));
    assert!(nested.send("CONNECT pay.test:443 HTTP/1.1\r\n\r\n").message().starts_with("HTTP/1.1 403"));
    assert!(!raw.was_called());
    assert_holds(&home.ok(&["show", "a"]), &["pay.test has a request rule, and this is not HTTP"]);
    let mut server_first = tunnel(&format!("other.test:{}", raw.port));
    let mut outside = raw.accept();
    outside.send("220 ready\r\n");
    assert_eq!(server_first.take(11), b"220 ready\r\n");

    // A client that waits in the middle of a line is passed on, but cannot then finish it as a request.
    let mut slow = tunnel(&format!("other.test:{}", raw.port));
    let mut outside = raw.accept();
    slow.send(&refund[..10]);
    assert_eq!(outside.take(10), &refund.as_bytes()[..10]);
    slow.send(&refund[10..]).expect_end();

    // The port in a Host header does not hide a rule for the real one.
    home.set_policy(&REFUND_RULE.replace("pay.test", &format!("pay.test:{}", server.plain_port)));
    post(&["--proxytunnel", "-H", "Host: pay.test:1", &lab.http("other.test", "/v1/refunds")]);
    assert_eq!(server.count("n=1"), 0);
}

#[test]
fn a_dry_run_records_its_requests_and_a_critical_one_has_a_delay_and_a_compensation() {
    let critical = "[[request]]\nhost = 'pay.test'\npath = '/v1/payouts'\nrisk = 'critical'\n\
        compensate = 'echo \"$TORPOR_REQUEST_BODY, $TORPOR_REPLY\" > undone'\n";
    let lab = Lab::new("", &format!("delay = '1h'\n{REFUND_RULE}{critical}"), &["--allow", "pay.test:*"]);
    let Lab { home, server, .. } = &lab;
    let wget = |path: &str, body: &str| {
        format!("wget -Y off -qO- --post-data {body} {}", lab.http("pay.test", path))
    };

    home.sh("a", &format!("echo '{}' > tidy.sh", wget("/v1/refunds", "amount=4000")));
    let (command, asked) = home.pending("a", &["--risk", "high"], "sh tidy.sh");
    let dry_run = &asked["evidence"]["dry_run"];
    assert_eq!(
        text(&dry_run["summary"]),
        format!("would send POST {}, amount = 4000", lab.http("pay.test", "/v1/refunds"))
    );
    assert_eq!(dry_run["requests"][0]["body"], "amount = 4000");
    home.ok(&["approve", &command, "--yes", "--no-wait"]);
    let (request, held) = lab.await_pending(1);
    assert!(held["request"].is_object() && server.received().is_empty(), "{held:#}");
    home.approve(&request);
    lab.await_state(&command, "succeeded");
    assert_eq!(server.count("amount=4000"), 1);

    let client = lab.start_in("a", &wget("/v1/payouts", "n=1"));
    let (id, _) = lab.await_pending(1);
    assert_eq!(home.approve(&id)["state"], "delayed");
    home.ok(&["cancel", &id]);
    assert!(printed(client).contains("403"));

    home.set_policy(&format!("delay = '1s'\n{critical}"));
    let client = lab.start_in("a", &wget("/v1/payouts", "n=2"));
    let (id, _) = lab.await_pending(1);
    home.approve(&id);
    assert_eq!(printed(client), "done");
    home.ok(&["compensate", &id]);
    assert_eq!(
        (home.sh("a", "cat undone").as_str(), server.count("n=1"), server.count("n=2")),
        ("n = 2, done", 0, 1)
    );
}
