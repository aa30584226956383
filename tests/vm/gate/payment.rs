//! What an approved action does to the world outside its VM, and that it does so once.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::json;

use super::{assert_holds, gated_home};
use crate::common::*;

const CARD: &str = "4242424242424242";
const CREDENTIAL: &str = "opensesame-7391";
const CHARGE: &str = "pay charge 4242424242424242";
const FLAGS: [&str; 4] = ["--compensate", "pay refund 4242424242424242", "--key", "order-1"];

/// A payment service on loopback. Returns its port and the paths that it was asked for.
fn bank() -> (u16, Arc<Mutex<Vec<String>>>) {
    let (listener, paths) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<String>>>::default());
    let (port, seen) = (listener.local_addr().unwrap().port(), paths.clone());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            seen.lock().unwrap().extend(
                Vec::from_iter(head).first().and_then(|line| line.split(' ').nth(1)).map(String::from),
            );
            let _ = stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
        }
    });
    (port, paths)
}

/// A VM whose program `pay` calls the bank, waits for `/tmp/go`, and calls it again.
struct Shop {
    home: Home,
    address: String,
    asked_for: Arc<Mutex<Vec<String>>>,
}

impl Shop {
    fn new() -> Self {
        let (port, asked_for) = bank();
        let address = format!("127.0.0.1:{port}");
        let rule =
            format!("command = 'pay'\nrisk = 'critical'\negress = ['{address}']\ncredentials = ['bank']");
        let config = "[credentials.bank]\nfile = 'bank-key'\nactions_only = true\n";
        let home = gated_home(config, &format!("delay = '1s'\n[[rule]]\n{rule}"));
        std::fs::write(home.path.join("bank-key"), CREDENTIAL).unwrap();
        let call = format!("no_proxy= wget -qO- http://{address}");
        let script = format!(
            "set -e; echo \"$1 $2 with [$TORPOR_CREDENTIAL_BANK]\"; {call}/begin/$TORPOR_CREDENTIAL_BANK
             touch /tmp/begun; until [ -e /tmp/go ]; do sleep 0.1; done; {call}/$1"
        );
        home.install("/bin/pay", &script);
        Self { home, address, asked_for }
    }

    /// Returns the id of a charge that has made its first call.
    fn begin_charge(&self, vm: &str) -> String {
        let (id, _) = self.home.pending(vm, &FLAGS, CHARGE);
        assert_eq!(self.home.approve(&id)["state"], "delayed");
        self.home.ok(&[
            "exec",
            vm,
            "--timeout",
            "10m",
            "--",
            "sh",
            "-c",
            "until rm /tmp/begun; do sleep 0.1; done",
        ]);
        id
    }

    fn finish(&self, id: &str) -> serde_json::Value {
        self.home.sh("a", "touch /tmp/go");
        self.home.json(&["action", id, "--wait"])
    }

    fn calls(&self) -> Vec<String> {
        self.asked_for.lock().unwrap().iter().map(|path| path.replace(CREDENTIAL, "KEY")).collect()
    }
}

#[test]
fn a_dry_run_gets_no_network_and_no_credential_and_says_what_it_could_not_see() {
    let shop = Shop::new();
    let home = &shop.home;
    assert_holds(&home.fails(&["act", "a", "--", CHARGE]), &["critical", "--compensate"]);
    // Not even what the VM itself may reach is open to a dry run.
    home.ok(&["set", "a", "--allow", &shop.address]);
    let (id, action) = home.pending("a", &FLAGS, CHARGE);
    let dry_run = &action["evidence"]["dry_run"];
    assert_eq!(dry_run["connections"], json!([shop.address]));
    assert_eq!(dry_run["stdout"], "charge [redacted] with []\n");
    assert_holds(
        &home.ok(&["action", &id]),
        &["not testable", "stopped early", CHARGE, FLAGS[1], "the credential bank"],
    );
    assert_eq!(shop.calls(), [""; 0]);
}

#[test]
fn a_payment_alone_gets_its_grants_and_goes_on_after_a_sleep() {
    let shop = Shop::new();
    let home = &shop.home;
    let id = shop.begin_charge("a");
    let round_the_gate = format!("no_proxy= wget -qO- http://{}/round-the-gate", shop.address);
    assert!(!home.run(&["exec", "a", "--", "sh", "-c", &round_the_gate]).status.success());
    home.ok(&["hibernate", "a"]);
    let paid = shop.finish(&id);
    assert_eq!((&paid["state"], &paid["command"]), (&json!("succeeded"), &json!("pay charge [redacted]")));
    assert_eq!(paid["stdout"], format!("charge {CARD} with [{CREDENTIAL}]\n"));
    assert_eq!(shop.calls(), ["/begin/KEY", "/charge"]);
}

#[test]
fn no_fork_rollback_or_retry_repeats_a_payment() {
    let shop = Shop::new();
    let home = &shop.home;
    let id = shop.begin_charge("a");
    let midway = text(&home.json(&["snapshot", "a"])["id"]);
    home.ok(&["fork", "a"]);
    shop.finish(&id);

    // Both have the memory of the command half-way, and neither has the command.
    let rollback = home.json(&["restore", "a", "--snapshot", &midway]);
    assert_holds(&rollback[0]["warnings"].to_string(), &[&format!("torpor compensate {id}")]);
    for vm in ["a", "a-1"] {
        assert_eq!(home.sh(vm, "ps | grep -c '/bin/pa[y]' || true"), "0");
    }
    assert_eq!(home.json(&[&["act", "a"], &FLAGS[..], &["--", CHARGE]].concat())["id"], *id);

    // The fork has no approval, and whoever decides on its request sees what its parent did.
    let (second, twin) = home.pending("a-1", &FLAGS, CHARGE);
    assert_eq!(
        (&twin["earlier"][0]["action"], &twin["earlier"][0]["state"]),
        (&json!(id), &json!("succeeded"))
    );
    assert_holds(&home.ok(&["action", &second]), &["ran before", &id]);
    assert_eq!(shop.calls(), ["/begin/KEY", "/charge"]);
}

#[test]
fn a_payment_that_a_rollback_cuts_off_is_unknown_and_can_be_compensated() {
    let shop = Shop::new();
    let home = &shop.home;
    let id = shop.begin_charge("a");
    home.ok(&["restore", "a", "--snapshot", &text(&home.json(&["action", &id])["snapshot"])]);
    assert_eq!(shop.finish(&id)["state"], "unknown");
    home.ok(&["compensate", &id]);
    assert_eq!(shop.calls(), ["/begin/KEY", "/begin/KEY", "/refund"]);
}

#[test]
fn a_compensation_runs_once_and_as_approved_and_then_no_secret_is_kept() {
    let shop = Shop::new();
    let home = &shop.home;
    let id = shop.begin_charge("a");
    shop.finish(&id);
    home.sh("a", "cp /bin/pay /tmp/pay; echo >> /bin/pay");
    assert_holds(&home.fails(&["compensate", &id]), &["/bin/pay changed"]);
    home.sh("a", "cat /tmp/pay > /bin/pay");
    assert_eq!(home.json(&["compensate", &id])["state"], "compensated");
    assert_holds(&home.fails(&["compensate", &id]), &["already"]);
    assert_eq!(shop.calls(), ["/begin/KEY", "/charge", "/begin/KEY", "/refund"]);
    let kept = home.all_that_is_kept();
    assert!(kept.contains("pay charge") && !kept.contains(CARD) && !kept.contains(CREDENTIAL));
}
