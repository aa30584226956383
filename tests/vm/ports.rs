//! Published ports.

use std::net::TcpListener;

use crate::common::*;
use crate::sockets::*;

fn wakes(home: &Home) -> usize {
    home.log().matches("restored web in").count()
}

#[test]
fn a_published_port_wakes_its_vm_once_and_outlives_sleeps_and_restarts() {
    let (home, taken) = (Home::new(), Server::start());
    let clash = format!("{}:80", taken.port);
    assert!(home.fails(&["create", "web", "--publish", &clash]).contains("it is in use"));
    assert!(home.list(&["ls"]).is_empty() && home.vmms().is_empty());

    let vm = home.json(&["create", "web", "--idle", "never", "--publish", "0:80", "--publish", "0:80/probe"]);
    let (port, probe, page) = (host_port(&vm, 0), host_port(&vm, 1), Some("hello".to_owned()));
    assert_eq!(vm["ports"][0]["address"], "127.0.0.1");
    assert_eq!(get(port), None, "nothing listens in the guest yet");
    home.sh("web", "echo hello > index.html; httpd -p 80 -h /workspace");
    assert_eq!((get(port), get(probe)), (page.clone(), page.clone()));

    // A refused change leaves every setting, and every listener, as it was.
    let refused = home.fails(&["set", "web", "--label", "a=b", "--publish", "0:81", "--publish", &clash]);
    assert!(refused.contains("it is in use"), "{refused}");
    assert!(home.fails(&["set", "web", "--memory", "1GiB"]).contains("torpor reboot web --memory 1GiB"));
    let after = home.show("web");
    assert_eq!((&after["ports"], &after["labels"]), (&vm["ports"], &vm["labels"]));

    // The answered request shows that the earlier connection has reached the guest too.
    let mut open = Peer::connect(port);
    assert_eq!(get(port), page);
    home.ok(&["hibernate", "web"]);
    open.expect_end();
    assert_eq!(get(probe), None);
    assert_eq!((home.state("web").as_str(), wakes(&home)), ("hibernated", 0));

    let clients: Vec<_> = (0..20).map(|_| std::thread::spawn(move || get(port))).collect();
    clients.into_iter().for_each(|client| assert_eq!(client.join().unwrap(), page));
    assert_eq!((text(&home.show("web")["woken_by"]).as_str(), wakes(&home)), ("connection", 1));

    // On any other port, this connection would keep it up.
    let mut probing = Peer::connect(probe);
    assert_eq!(get(probe), page);
    home.ok(&["set", "web", "--idle", "1s"]);
    eventually("a probed VM sleeps", || home.state("web") == "hibernated");
    probing.expect_end();
    home.ok(&["set", "web", "--idle", "never"]);
    assert_eq!(get(port), page);

    // A connection that arrives while the VM goes to sleep waits for that, and wakes it again.
    let mut sleep = home.spawn(&["hibernate", "web"]);
    eventually("the sleep begins", || home.state("web") != "running");
    assert_eq!(get(port), page);
    assert!(sleep.wait().unwrap().success());

    assert_eq!(home.list(&["fork", "web", "--hibernated"])[0]["ports"], serde_json::json!([]));
    home.kill_orchestrator();
    assert_eq!(home.state("web"), "running");
    assert_eq!(get(port), page);

    // Someone takes the port while no orchestrator runs, and gives it back later.
    home.ok(&["stop"]);
    let mut squatter = None;
    eventually("the port is free", || {
        squatter = TcpListener::bind(("127.0.0.1", port)).ok();
        squatter.is_some()
    });
    assert!(home.show("web")["warnings"].to_string().contains("it is in use"));
    drop(squatter);
    eventually("the port is taken back", || home.show("web")["warnings"] == serde_json::json!([]));
    assert_eq!(get(port), page);

    home.ok(&["set", "web", "--unpublish", &probe.to_string()]);
    home.ok(&["rm", "web", "--yes"]);
    let [port, probe] = [port, probe].map(|port| format!("{port}:80"));
    let heir = home.json(&["set", "web-1", "--publish", &port, "--publish", &probe]);
    assert_eq!(get(host_port(&heir, 1)), page);
}
