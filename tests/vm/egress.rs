//! The proxy, forwards, and `hold`. The guest's proxy port is published, so that a test can speak to it exactly.

use serde_json::json;

use crate::common::*;
use crate::sockets::*;

const REPLY: &str = "HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\npong";

fn request(to: &str) -> String {
    format!("GET http://{to}/a?b HTTP/1.1\r\nHost: elsewhere\r\nProxy-Authorization: x\r\n\r\n")
}

#[track_caller]
fn assert_refused(proxy: &mut Peer, to: &str, reason: &str) {
    let response = proxy.send(request(to)).message();
    assert!(response.starts_with("HTTP/1.1 403") && response.contains(reason), "{response}");
}

/// The guest's end and the server's end of a CONNECT.
#[track_caller]
fn tunnel(proxy: u16, server: &Server) -> (Peer, Peer) {
    let mut inside = Peer::connect(proxy);
    let response = inside.send(format!("CONNECT {} HTTP/1.1\r\n\r\nearly", server.address)).message();
    assert!(response.starts_with("HTTP/1.1 200"), "{response}");
    let mut outside = server.accept();
    assert_eq!(outside.take(5), b"early");
    (inside, outside)
}

/// The guest's end of a SOCKS connection, and the proxy's reply code.
fn socks(proxy: u16, server: &Server) -> (Peer, u8) {
    let mut inside = Peer::connect(proxy);
    assert_eq!(inside.send([5, 1, 0]).take(2), [5, 0]);
    let code = inside.send([5, 1, 0, 1, 127, 0, 0, 1]).send(server.port.to_be_bytes()).take(10)[1];
    (inside, code)
}

/// Runs a client in the guest that must reach `server`, and returns the request that it made.
#[track_caller]
fn served(home: &Home, vm: &str, client: &str, server: &Server) -> String {
    let client = home.spawn(&["exec", vm, "--", "sh", "-c", client]);
    let mut outside = server.accept();
    let asked = outside.message();
    outside.send(REPLY);
    assert_eq!(client.wait_with_output().unwrap().stdout, b"pong");
    asked
}

#[test]
fn a_guest_reaches_only_what_its_rules_allow_and_a_fork_or_a_held_vm_nothing() {
    let [own, shared, other, database] = [(); 4].map(|()| Server::start());
    let home = Home::with_config(&format!("[egress]\ndefault = [\"{}\"]\n", shared.address));
    let forward = format!("5432:localhost:{}", database.port);
    let vm = home.json(&["create", "a", "--idle", "never", "--publish", "0:3128", "--forward", &forward]);
    let (proxy, by_name) = (host_port(&vm, 0), format!("localhost:{}", own.port));
    let wget = |server: &Server| format!("wget -qO- http://{}/", server.address);
    let through_forward = "wget -Y off -qO- http://127.0.0.1:5432/";

    // Closed, and each refusal is shown. A name that is allowed still needs a rule for a loopback address.
    let mut kept_alive = Peer::connect(proxy);
    assert_refused(&mut kept_alive, &own.address, &format!("torpor set a --allow {}", own.address));
    assert_eq!(socks(proxy, &own).1, 2);
    assert_refused(&mut kept_alive, &by_name, "no egress rule allows it");
    let refused = &home.show("a")["refused"];
    assert_eq!((&refused[0]["rule"], &refused[0]["count"]), (&json!(own.address), &json!(2)));
    assert!(home.log().contains(&format!("a may not connect to {by_name}")));
    home.ok(&["set", "a", "--allow", &by_name]);
    assert_refused(&mut kept_alive, &by_name, "is not public");
    assert!(!own.was_called());

    // Every request on a kept connection is checked, and names only the host that was checked.
    home.ok(&["set", "a", "--allow", &own.address]);
    kept_alive.send(request(&by_name) + &request(&other.address));
    let mut outside = own.accept();
    let asked = outside.message();
    assert!(
        asked.starts_with("GET /a?b HTTP/1.1\r\n") && asked.contains(&format!("Host: {by_name}")),
        "{asked}"
    );
    assert!(!asked.contains("elsewhere") && !asked.contains("Proxy-"), "{asked}");
    outside.send(REPLY);
    assert!(kept_alive.message().ends_with("pong"));
    assert!(kept_alive.message().starts_with("HTTP/1.1 403"));
    outside.expect_end();
    assert!(Peer::connect(proxy).send("\x16\x03nonsense\r\n\r\n").message().starts_with("HTTP/1.1 400"));

    assert!(served(&home, "a", &wget(&shared), &shared).starts_with("GET / HTTP/1.1"));
    served(&home, "a", through_forward, &database);

    // Taking a rule away cuts what needed it, and nothing else.
    let (mut spared, code) = socks(proxy, &shared);
    let (mut spared_outside, (mut inside, mut outside)) = (shared.accept(), tunnel(proxy, &own));
    home.ok(&["set", "a", "--disallow", &own.address]);
    outside.expect_end();
    inside.expect_end();
    spared_outside.send("still");
    assert_eq!((code, spared.take(5)), (0, b"still".to_vec()));

    home.ok(&["fork", "a"]);
    for client in [&wget(&shared), through_forward] {
        assert!(!home.run(&["exec", "a-1", "--", "sh", "-c", client]).status.success());
    }
    let fork = home.show("a-1");
    assert_eq!((&fork["egress"], &fork["namespace_egress"]), (&json!([]), &json!([])));
    assert_eq!([0, 1].map(|at| text(&fork["refused"][at]["rule"])), [&*shared.address, &database.address]);
    assert!(!shared.was_called() && !database.was_called() && !other.was_called());
    home.ok(&["fork", "a", "--inherit-egress"]);
    served(&home, "a-2", &wget(&shared), &shared);

    // A new orchestrator serves the guest without being asked to, and finishes a hold that a crash cut short.
    home.arm("hold.committed", "crash");
    home.fails(&["hold", "a-2"]);
    eventually("the held VM sleeps", || home.state("a-2") == "hibernated");
    let (_inside, mut outside) = tunnel(proxy, &shared);

    let snapshot = text(&home.json(&["snapshot", "a"])["id"]);
    let held = &home.list(&["hold", "a"])[0];
    assert_eq!((&held["state"], &held["held"]), (&json!("hibernated"), &json!(true)));
    assert_eq!((&held["expires_at"], &held["pid"]), (&json!(null), &json!(null)));
    outside.expect_end();
    let rollback = ["restore", "a", "--snapshot", &snapshot];
    for wake in
        [&["restore", "a"][..], &["exec", "a", "--", "true"], &["fork", "a"], &["reboot", "a"], &rollback]
    {
        assert!(home.fails(wake).contains("torpor release a"), "{wake:?}");
    }
    Peer::connect(proxy).expect_end();
    let released = &home.list(&["release", "a"])[0];
    assert!(released["state"] == "hibernated" && released["expires_at"].is_string(), "{released}");
    tunnel(proxy, &shared);
}
