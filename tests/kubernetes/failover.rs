//! A lost node's VMs are taken over if they ask for that, and never run twice at once.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::cluster::*;
use crate::common::*;
use crate::{ask_to_run, wait_for_action};

/// Takes a snapshot, and waits until the archive has it.
fn make_safe(client: &Home, vm: &str) {
    let former = client.show(vm)["last_safe_at"].clone();
    client.ok(&["snapshot", vm]);
    eventually("the archive has the snapshot", || client.show(vm)["last_safe_at"] != former);
}

/// Starts `a` with failover on `n1`, away from the controller, and returns what its keeper says.
fn start_on_first_node(cluster: &Cluster, mut spec: Value) -> String {
    spec["failover"] = true.into();
    spec["idle"] = "never".into();
    spec["checkpointEvery"] = "1d".into();
    cluster.plane.kubectl("cordon n1");
    cluster.plane.kubectl("delete pods -n torpor-system -l app.kubernetes.io/name=torpor-controller --field-selector spec.nodeName=n1");
    cluster.plane.kubectl("rollout status deployment/torpor-controller -n torpor-system");
    cluster.plane.kubectl("uncordon n1");
    cluster.plane.kubectl("cordon n2 n3");
    cluster.apply("a", spec);
    assert_eq!(cluster.wait_for_state("a", "running"), "n1");
    cluster.plane.kubectl("uncordon n2 n3");
    eventually("it has a first copy", || cluster.status("a")["lastSafeAt"].is_string());
    cluster.client.start_keeper("a")
}

#[test]
fn a_process_outlives_its_node_and_no_approval_runs_twice() {
    let Some(cluster) = Cluster::start() else { return };
    let client = &cluster.client;
    let keeper = start_on_first_node(&cluster, json!({}));
    cluster.apply("plain", json!({ "podTemplate": only_on("n1") }));
    cluster.wait_for_state("plain", "running");
    client.ok(&["hibernate", "plain"]);
    // Failover that was switched off cannot be had again from the copy that it left.
    cluster.apply("former", json!({ "failover": true, "podTemplate": only_on("n1") }));
    eventually("it has a first copy", || cluster.status("former")["lastSafeAt"].is_string());
    cluster.patch("former", json!({ "failover": false, "podTemplate": null }));
    eventually("it has no failover", || client.show("former")["failover"].is_null());
    client.ok(&["hibernate", "former"]);
    make_safe(client, "a");

    // The node dies after an approved command has run, and before anything has recorded that.
    let id = text(&client.show("a")["id"]);
    let action = ask_to_run(client, "a", "once");
    let lost = cluster.machine("n1");
    lost.home.arm("action.exited", "crash");
    cluster.machines.iter().for_each(|machine| machine.controller_home.arm("cluster.placed", "crash"));
    lost.stop_kubelet();
    client.run(&["approve", &action, "--yes"]);
    eventually("the command has run", || !lost.home.is_armed("action.exited"));
    lost.switch_off();

    eventually("another node has it", || cluster.status("a")["node"] != "n1");
    cluster.wait_for_state("a", "running");
    assert!(cluster.machines.iter().any(|machine| !machine.controller_home.is_armed("cluster.placed")));
    assert_eq!(client.ask_keeper("a"), keeper);
    let failover = cluster.status("a")["lastFailover"].clone();
    assert!(
        failover["from"] == "n1" && failover["copyAgeSeconds"].as_u64().unwrap() >= LEASE_SECONDS,
        "{failover}"
    );
    cluster.wait_for_event("a", "taken over from n1");
    wait_for_action(client, &action, "unknown");
    assert!(client.fails(&["approve", &action, "--yes"]).contains("unknown"));
    let repeat = client.run(&[
        "--json",
        "act",
        "a",
        "--risk",
        "high",
        "--key",
        "once",
        "--",
        "sh",
        "-c",
        "echo once >> /tmp/runs-once",
    ]);
    assert_eq!(serde_json::from_slice::<Value>(&repeat.stdout).unwrap()["id"], action);
    assert_eq!(client.sh("a", "cat /tmp/runs-* 2>/dev/null || true"), "");

    // Without failover a VM waits for its node, which gives up the other when it comes back.
    cluster.wait_for_reason("plain", "NodeLost");
    cluster.patch("former", json!({ "failover": true }));
    eventually("it is sent back to its node", || {
        cluster
            .plane
            .kubectl("get events --field-selector involvedObject.name=former")
            .contains("another node is sought")
            && cluster.status("former")["assignedNode"] == "n1"
    });
    lost.switch_on();
    assert_eq!(cluster.wait_for_state("plain", "hibernated"), "n1");
    eventually("it has given its copy up", || lost.local().list(&["ls"]).len() == 2);
    assert_eq!(lost.local().show(&id)["state"], "removed");
    cluster.wait_until_whole();
    assert_eq!(client.ask_keeper("a"), keeper);
    assert_eq!(client.list(&["actions"]).len(), 1);
}

#[test]
fn a_node_that_is_cut_off_stops_its_vm_before_another_starts_it() {
    let Some(cluster) = Cluster::start() else { return };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let beats = Arc::new(Mutex::new(Vec::<u64>::new()));
    let heard = beats.clone();
    std::thread::spawn(move || {
        for line in
            listener.incoming().flatten().filter_map(|stream| BufReader::new(stream).lines().next()?.ok())
        {
            heard.lock().unwrap().extend(line.parse::<u64>());
        }
    });
    let hears_beats = || {
        let before = beats.lock().unwrap().len();
        eventually("the guest is heard", || beats.lock().unwrap().len() > before + 3);
    };
    let keeper = start_on_first_node(&cluster, json!({ "egress": [format!("beat.test:{port}")] }));
    let (first, client) = (cluster.machine("n1"), &cluster.client);
    client.sh(
        "a",
        &format!(
            "sh -c 'while :; do i=$((i+1)); echo $i | nc beat.test {port}; sleep 1; done' >/dev/null 2>&1 &"
        ),
    );
    hears_beats();
    make_safe(client, "a");
    let vmm = client.show("a")["pid"].clone();

    // Without the API server alone, it keeps its lease and its VM.
    first.to_api_server.set_cut(true);
    cluster.wait_for_reason("a", "WaitingForLease");
    std::thread::sleep(std::time::Duration::from_secs(LEASE_SECONDS + 5));
    assert_eq!(client.show("a")["pid"], vmm);
    first.to_api_server.set_cut(false);
    assert_eq!(cluster.wait_for_state("a", "running"), "n1");

    // Without the archive alone, it stops the VM, and goes on when the archive is back.
    first.to_archive.set_cut(true);
    eventually("it is hibernated", || client.state("a") == "hibernated");
    assert!(client.fails(&["restore", "a"]).contains("lease"));
    first.to_archive.set_cut(false);
    eventually("it runs again", || client.state("a") == "running");
    hears_beats();
    make_safe(client, "a");
    hears_beats();

    first.to_api_server.set_cut(true);
    first.to_archive.set_cut(true);
    let runs_elsewhere =
        || cluster.others("n1").iter().any(|machine| !machine.local().list(&["ls"]).is_empty());
    eventually("another node begins to adopt it", runs_elsewhere);
    assert_eq!(first.local().state("a"), "hibernated");
    let heir = cluster.wait_for_state("a", "running");
    assert_ne!(heir, "n1");
    hears_beats();
    assert_eq!(cluster.client_of(first).ask_keeper("a"), keeper);

    first.to_archive.set_cut(false);
    first.to_api_server.set_cut(false);
    eventually("it learns of the adoption", || first.local().show("a")["adopted_by"] == heir.as_str());
    hears_beats();
    assert_eq!(first.local().state("a"), "hibernated");
    assert_eq!(client.list(&["ls"]).len(), 1);
    assert_eq!(first.local().list(&["fork", "a", "--hibernated"])[0]["name"], "a-1");
    // The count goes back once, to the copy. Two guests at once would make it go to and fro.
    let beats = beats.lock().unwrap();
    assert_eq!(beats.windows(2).filter(|pair| pair[1] <= pair[0]).count(), 1, "{beats:?}");
}
