//! The resolver, the capture of connections and the trusted authority, in a BusyBox guest.

use std::net::IpAddr;

use serde_json::json;

use super::{echo_server, home_with_names};
use crate::common::*;
use crate::sockets::*;

/// The IPv4 and the IPv6 address that the guest's resolver gives `name`.
#[track_caller]
fn look_up(home: &Home, vm: &str, name: &str) -> [IpAddr; 2] {
    let printed = home.sh(vm, &format!("nslookup {name}"));
    let addresses = printed.lines().filter_map(|line| line.strip_prefix("Address: ")?.parse().ok());
    let mut addresses = Vec::<IpAddr>::from_iter(addresses);
    addresses.sort();
    addresses.try_into().unwrap_or_else(|_| panic!("{printed}"))
}

#[track_caller]
fn assert_echoes(home: &Home, vm: &str, host: impl std::fmt::Display, port: u16) {
    assert_eq!(home.sh(vm, &format!("echo hello | nc {host} {port}")), "hello", "from {host}");
}

/// BusyBox words a failure of `connect` itself in this way.
#[track_caller]
fn assert_cannot_connect(home: &Home, vm: &str, host: impl std::fmt::Display, port: u16) {
    let said = home.sh(vm, &format!("! nc {host} {port} 2>&1"));
    assert!(said.contains("can't connect to remote host") && said.ends_with("Connection refused"), "{said}");
}

/// Each refused destination, as `HOST:PORT`.
fn refused(home: &Home, vm: &str) -> Vec<String> {
    let refusals = home.show(vm)["refused"].as_array().unwrap().clone();
    refusals.iter().map(|refusal| format!("{}:{}", text(&refusal["host"]), refusal["port"])).collect()
}

#[test]
fn a_guest_connects_by_name_to_what_is_allowed_and_to_nothing_else() {
    let home = home_with_names(&["echo.test", "other.test"]);
    let port = echo_server("127.0.0.1");
    let other = Server::start();
    home.ok(&["create", "a", "--idle", "never", "--allow", &format!("echo.test:{port}")]);

    let [v4, v6] = look_up(&home, "a", "Echo.Test");
    assert_echoes(&home, "a", "echo.test", port);
    assert_echoes(&home, "a", v4, port);
    assert_echoes(&home, "a", v6, port);
    let resolved_over_tcp = format!("echo hello | RES_OPTIONS=use-vc nc echo.test {port}");
    assert_eq!(home.sh("a", &resolved_over_tcp), "hello");

    let send_and_compare = || {
        for address in [v4, v6] {
            home.sh("a", &format!("nc {address} {port} < sent | cmp - sent"));
        }
    };
    home.sh("a", "head -c 4194304 /dev/urandom > sent");
    send_and_compare();
    if has("own-kernel") {
        // Data stays in the kernel. On a route without the shortcut, as without BPF, the agent reflects it.
        let mib_through_the_agent =
            || home.sh("a", "cat /sys/class/net/torpor0/statistics/tx_bytes").parse::<u64>().unwrap() / MIB;
        assert!(mib_through_the_agent() < 4);
        home.sh("a", "ip route add default dev torpor0; ip -6 route add default dev torpor0");
        send_and_compare();
        assert!(mib_through_the_agent() >= 16);
    }

    // A look-up alone tells the host nothing, and a refusal is recorded by name.
    let [_, other_v6] = look_up(&home, "a", "other.test");
    assert!(refused(&home, "a").is_empty());
    assert_cannot_connect(&home, "a", other_v6, other.port);
    assert_cannot_connect(&home, "a", "echo.test", other.port);
    // No name has this address, so the host is not asked.
    assert_cannot_connect(&home, "a", "198.18.0.77", port);
    assert_eq!(refused(&home, "a"), ["other.test", "echo.test"].map(|name| format!("{name}:{}", other.port)));
    assert!(!other.was_called());

    // Where the server is gone, an allowed connection fails as early as a refused one.
    let closed_port = other.port;
    drop(other);
    home.ok(&["set", "a", "--allow", &format!("other.test:{closed_port}")]);
    assert_cannot_connect(&home, "a", "other.test", closed_port);

    if !has("own-kernel") {
        return;
    }
    // A bare address goes to the host as it is. The guest gives this one up, so that it is the host's alone.
    let port = echo_server("127.0.0.2");
    home.sh(
        "a",
        "echo 1 > /proc/sys/net/ipv4/conf/torpor0/route_localnet; ip route del local 127.0.0.0/8 table local",
    );
    assert_cannot_connect(&home, "a", "127.0.0.2", port);
    assert_eq!(refused(&home, "a").last(), Some(&format!("127.0.0.2:{port}")));
    home.ok(&["set", "a", "--allow", &format!("127.0.0.2:{port}")]);
    assert_echoes(&home, "a", "127.0.0.2", port);
}

#[test]
fn a_cached_address_still_works_after_a_sleep_a_fork_and_a_restart() {
    let home = home_with_names(&["echo.test", "quiet.test"]);
    let port = echo_server("127.0.0.1");
    let quiet = Server::start();
    let rules = [format!("echo.test:{port}"), format!("quiet.test:{}", quiet.port)];
    home.ok(&["create", "a", "--idle", "never", "--allow", &rules[0], "--allow", &rules[1]]);
    let cached = look_up(&home, "a", "echo.test");
    let assert_cached_work = |vm| {
        for address in cached {
            assert_echoes(&home, vm, address, port);
        }
    };

    // A connection outlasts a snapshot. A sleep ends it, and its client is told.
    home.sh("a", &format!("(nc quiet.test {} -e cat || touch /tmp/ended) > /dev/null 2>&1 &", quiet.port));
    let mut outside = quiet.accept();
    home.ok(&["snapshot", "a"]);
    assert_eq!(outside.send("still").take(5), b"still");
    home.ok(&["hibernate", "a"]);
    outside.expect_end();
    eventually("the client ends", || home.run(&["exec", "a", "--", "rm", "/tmp/ended"]).status.success());
    assert_cached_work("a");

    home.ok(&["fork", "a", "--inherit-egress"]);
    assert_cached_work("a-1");
    home.ok(&["fork", "a"]);
    assert_cannot_connect(&home, "a-2", cached[0], port);

    home.kill_orchestrator();
    assert_cached_work("a");

    if !has("reboot") {
        return;
    }
    // A reboot forgets the names, which then get the same addresses. It also replaces a link to nowhere.
    home.sh("a", "ln -sf /run/resolver/resolv.conf /etc/resolv.conf");
    home.ok(&["reboot", "a"]);
    assert_eq!(look_up(&home, "a", "echo.test"), cached);
}

#[test]
fn an_actions_grant_opens_a_host_to_that_action_alone() {
    let home = home_with_names(&["bank.test"]);
    let port = echo_server("127.0.0.1");
    let policy = format!("[[rule]]\ncommand = 'pay'\nrisk = 'high'\negress = ['bank.test:{port}']");
    std::fs::write(home.path.join("policy.toml"), policy).unwrap();
    home.ok(&["create", "a", "--idle", "never"]);
    let [v4, v6] = look_up(&home, "a", "bank.test");
    let program = format!(
        "#!/bin/sh -e\necho begun | nc {v4} {port}\ntouch /tmp/begun\n\
         until [ -e /tmp/go ]; do sleep 0.1; done\necho paid | nc {v6} {port}"
    );
    home.sh("a", &format!("echo '{program}' > /bin/pay; chmod +x /bin/pay"));

    let action = home.json(&["act", "a", "--no-wait", "--", "pay"]);
    assert_eq!(action["evidence"]["dry_run"]["connections"], json!([format!("bank.test:{port}")]));
    let id = text(&action["id"]);
    let approval = home.spawn(&["approve", &id, "--yes"]);
    eventually("the action has begun", || {
        home.run(&["exec", "a", "--", "rm", "/tmp/begun"]).status.success()
    });
    assert_cannot_connect(&home, "a", "bank.test", port);
    home.sh("a", "touch /tmp/go");
    assert!(approval.wait_with_output().unwrap().status.success());
    assert_eq!(home.json(&["action", &id, "--wait"])["stdout"], "begun\npaid\n");
}

#[test]
fn a_guest_trusts_the_hosts_current_authority_and_no_earlier_one() {
    let home = Home::new();
    home.ok(&["create", "a", "--idle", "never", "--env", "PIP_CERT=/own.pem"]);
    let authority = home.path.join("authority.pem");
    let certificate = || {
        let pem = std::fs::read_to_string(&authority).unwrap();
        pem[pem.find("-----BEGIN CERTIFICATE").unwrap()..].trim().to_owned()
    };
    let assert_trusts_only = |certificate: &str| {
        assert_eq!(home.sh("a", "cat $SSL_CERT_FILE"), format!("another root\n{certificate}"));
        for file in ["$NODE_EXTRA_CA_CERTS", "/usr/local/share/ca-certificates/torpor.crt"] {
            assert_eq!(home.sh("a", &format!("cat {file}")), certificate);
        }
    };
    let bundle = "/etc/ssl/certs/ca-certificates.crt";
    // Until the image has roots of its own, programs keep theirs.
    assert_eq!(
        home.sh("a", &format!("echo $SSL_CERT_FILE $REQUESTS_CA_BUNDLE; cat {bundle}")),
        certificate()
    );
    home.sh("a", &format!("sed -i '1i another root' {bundle}"));
    home.ok(&["hibernate", "a"]);
    assert_eq!(
        home.sh("a", "echo $SSL_CERT_FILE $REQUESTS_CA_BUNDLE $PIP_CERT"),
        format!("{bundle} {bundle} /own.pem")
    );
    let mut earlier = certificate();
    assert_trusts_only(&earlier);

    // An orchestrator that finds no authority makes a new one. After a reboot only the disk knows the old one.
    for verb in ["restore", if has("reboot") { "reboot" } else { "restore" }] {
        home.ok(&["stop"]);
        std::fs::remove_file(&authority).unwrap();
        home.ok(&[verb, "a"]);
        assert_ne!(certificate(), earlier);
        earlier = certificate();
        assert_trusts_only(&earlier);
    }

    // A bundle that cannot be read as text does not keep the guest from waking.
    home.sh("a", "printf '\\377' >> $SSL_CERT_FILE");
    home.ok(&["stop"]);
    std::fs::remove_file(&authority).unwrap();
    assert_eq!(home.sh("a", "cat $NODE_EXTRA_CA_CERTS"), certificate());
}

#[test]
fn a_published_port_reaches_a_server_that_listens_only_on_ipv6() {
    let home = Home::new();
    let port = host_port(&home.json(&["create", "a", "--idle", "never", "--publish", "0:8000"]), 0);
    assert_eq!(get(port), None);
    home.sh("a", "echo hello > index.html; httpd -p '[::1]:8000' -h /workspace");
    assert_eq!(get(port).as_deref(), Some("hello"));
}
