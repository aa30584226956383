//! With a real S3 server on loopback.

use std::net::TcpListener;

use rustix::process::Signal;

use super::*;

fn configure(home: &Home, port: u16, secret: &str, timeout: &str) {
    std::fs::write(home.path.join("s3.secret"), secret).unwrap();
    home.configure(&format!(
            "[archive]\nurl = \"s3://fleet/torpor\"\nendpoint = \"http://127.0.0.1:{port}\"\n\
             access_key_id = \"torpor\"\nsecret_key_file = \"s3.secret\"\ntimeout = \"{timeout}\"\npoll = \"1h\"\n"
        ));
    home.ok(&["reload"]);
}

fn host(server: &Seaweed) -> Home {
    let mut home = Home::new();
    home.env.push(("NO_PROXY".into(), "127.0.0.1".into()));
    home.ok(&["ls"]);
    configure(&home, server.port, "right", "2m");
    home
}

#[test]
fn a_store_that_fails_loses_nothing_and_of_hosts_that_race_for_a_vm_one_gets_it() {
    let Some(server) = Seaweed::start() else { return };
    let first = host(&server);
    let whole = start_agent(&first, &["--retain", "90d"]);
    let (closed, pid) =
        (TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port(), server.process.id().into());
    let each_fault = |request: &[&str]| {
        configure(&first, server.port, "wrong", "2m");
        assert!(first.fails(request).contains("refuses these credentials"));
        configure(&first, closed, "right", "2m");
        assert!(first.fails(request).contains("Connection refused"));
        signal(pid, Signal::STOP);
        configure(&first, server.port, "right", "1s");
        assert!(first.fails(request).contains("did not answer within 1s"));
        signal(pid, Signal::CONT);
        configure(&first, server.port, "right", "2m");
    };
    each_fault(&["hibernate", "a", "--archive"]);
    assert_eq!(contents(&first, "a"), whole);
    assert_eq!(first.list(&["hibernate", "a", "--archive"])[0]["tier"], "archive");
    eventually("the local copy is gone", || holds_no_data(&first));
    each_fault(&["restore", "a"]);
    assert_eq!(contents(&first, "a"), whole);

    // Its owner wakes it while two other hosts adopt it.
    first.ok(&["hibernate", "a", "--archive"]);
    let hosts = [first, host(&server), host(&server)];
    let racers =
        [hosts[0].spawn(&["restore", "a"]), hosts[1].spawn(&["adopt", "a"]), hosts[2].spawn(&["adopt", "a"])];
    let outputs = racers.map(|it| it.wait_with_output().unwrap());
    let (mut winners, mut losers): (Vec<_>, Vec<_>) =
        hosts.into_iter().zip(&outputs).partition(|it| it.1.status.success());
    assert_eq!(winners.len(), 1, "{outputs:?}");
    let (winner, _) = winners.remove(0);
    assert_eq!(contents(&winner, "a"), whole);
    losers.iter().for_each(|(loser, _)| drop(loser.fails(&["exec", "a", "--", "true"])));

    // The winner's disk is gone, and a new host has all that it needs.
    let expiry = |vm: &Value| humantime::parse_rfc3339(&text(&vm["expires_at"])).unwrap();
    let expires_at = expiry(&winner.list(&["hibernate", "a", "--archive"])[0]);
    drop(winner);
    losers.clear();
    let heir = host(&server);
    assert_eq!(entry(&heir, "a")["is_at_rest"], true);
    let adopted = expiry(&heir.json(&["adopt", "a"]));
    let drift = adopted.duration_since(expires_at).unwrap_or_else(|it| it.duration());
    assert!(drift.as_secs() < 2, "{drift:?}");
    assert_eq!(contents(&heir, "a"), whole);
}
