//! MicroVMs: their schema, their placement, and what `kubectl` shows of them.

use serde_json::{Value, json};

use crate::cluster::*;
use crate::common::*;

#[test]
fn a_microvm_is_placed_kept_as_its_spec_says_and_removed_with_it() {
    let Some(cluster) = Cluster::start() else { return };
    let (plane, client) = (&cluster.plane, &cluster.client);
    for (spec, complaint) in [
        (json!({ "memory": "64Mi" }), "128Mi or more"),
        (json!({ "memory": "lots" }), "spec.memory"),
        (json!({ "cpus": 0 }), "spec.cpus"),
        (json!({ "idle": "soon" }), "spec.idle"),
        (json!({ "retain": "0d" }), "spec.retain"),
        (json!({ "image": "../x" }), "spec.image"),
        (json!({ "egress": ["https://example.com"] }), "spec.egress"),
        (json!({ "operatingMode": "Off" }), "spec.operatingMode"),
        (json!({ "memroy": "1Gi" }), "unknown field"),
    ] {
        let refusal = String::from_utf8(cluster.try_apply("bad", spec).stderr).unwrap();
        assert!(refusal.contains(complaint), "{refusal}");
    }

    // A taint keeps a VM away until it tolerates it.
    plane.kubectl("taint node n2 agents=only:NoSchedule");
    let mut spec =
        json!({ "idle": "never", "retain": "2d", "egress": ["a.test:443"], "podTemplate": only_on("n2") });
    cluster.apply("a", spec.clone());
    assert!(cluster.wait_for_reason("a", "Unschedulable").contains("taint"));
    cluster.wait_for_event("a", "no node can take it");
    spec["podTemplate"]["spec"]["tolerations"] = json!([{ "key": "agents", "operator": "Exists" }]);
    cluster.apply("a", spec);
    assert_eq!(cluster.wait_for_state("a", "running"), "n2");
    let requests = || {
        let request = |pod: &Value| {
            format!(
                "{} {}",
                text(&pod["spec"]["nodeName"]),
                text(&pod["spec"]["containers"][0]["resources"]["requests"]["memory"])
            )
        };
        Vec::from_iter(cluster.placeholders("memory").iter().map(request))
    };
    assert_eq!(requests(), ["n2 268435456"]);
    let keeper = client.start_keeper("a");

    // Asleep, it holds no pod.
    client.ok(&["hibernate", "a"]);
    cluster.wait_for_state("a", "hibernated");
    eventually("its placeholder is gone", || requests().is_empty());
    let table = plane.kubectl("get microvms");
    let words = Vec::from_iter(table.split_whitespace());
    assert_eq!(
        words[..10],
        ["NAME", "STATE", "NODE", "TIER", "EXPIRES", "AGE", "a", "hibernated", "n2", "warm"]
    );
    assert_eq!(words[10][..10], text(&client.show("a")["expires_at"])[..10]);
    client.ok(&["restore", "a"]);
    eventually("its placeholder is back", || requests() == ["n2 268435456"]);

    // The spec's rules come and go with it, and others stay.
    client.ok(&["set", "a", "--allow", "mine.test:80"]);
    cluster.patch("a", json!({ "egress": ["b.test:443"], "idle": "1h" }));
    eventually("it has the new settings", || {
        let vm = client.show("a");
        let mut rules = Vec::from_iter(vm["egress"].as_array().unwrap().iter().map(text));
        rules.sort();
        rules == ["b.test:443", "mine.test:80"] && vm["idle"] == "1h"
    });
    assert!(!cluster.try_apply("a", json!({ "memory": "1Gi" })).status.success());
    cluster.patch("a", json!({ "retain": "9999d" }));
    assert!(cluster.wait_for_reason("a", "Rejected").contains("above the maximum"));
    cluster.patch("a", json!({ "retain": "2d", "operatingMode": "Suspended" }));
    cluster.wait_for_reason("a", "Suspended");
    assert!(client.fails(&["restore", "a"]).contains("held"));
    cluster.patch("a", json!({ "operatingMode": "Running" }));
    cluster.wait_for_reason("a", "Ready");
    assert_eq!(client.ask_keeper("a"), keeper);
    // An approver's hold outlasts a change of the spec.
    client.ok(&["hold", "a"]);
    cluster.patch("a", json!({ "idle": "2h" }));
    eventually("the change is made", || client.show("a")["idle"] == "2h");
    cluster.wait_for_reason("a", "Held");
    client.ok(&["release", "a"]);

    // A fork gets a MicroVM, under its id if Kubernetes refuses its name, and loses it with torpor rm.
    client.ok(&["fork", "a", "--hibernated"]);
    let odd = text(&client.list(&["fork", "a", "--hibernated", "--prefix", "Odd_One"])[0]["id"]);
    cluster.wait_for_state("a-1", "hibernated");
    cluster.wait_for_state(&odd, "hibernated");
    client.ok(&["rm", "a-1", "--yes"]);
    client.ok(&["rm", &odd, "--purge", "--yes"]);
    eventually("their MicroVMs are gone", || !plane.has(&format!("microvm a-1 {odd}")));

    // A MicroVM of another namespace cannot lay claim to the VM, and so cannot delete it.
    plane.kubectl("create namespace thief");
    let labels = json!({ "torpor.dev/id": client.show("a")["id"] });
    let metadata = json!({ "name": "a", "namespace": "thief", "labels": labels, "annotations": { "torpor.dev/registered-as": "a" } });
    let claim = json!({ "apiVersion": "torpor.dev/v1alpha1", "kind": "MicroVM", "metadata": metadata });
    assert!(plane.run("apply -f -", &claim.to_string()).status.success());
    plane.kubectl(
        r#"patch microvm a -n thief --subresource=status --type=merge -p {"status":{"assignedNode":"n2"}}"#,
    );
    cluster.wait_for_reason("a -n thief", "NoCopy");
    plane.kubectl("annotate microvm a -n thief torpor.dev/registered-as-");
    eventually("the node has seen that", || {
        plane.kubectl(r#"patch microvm a -n thief --type=merge -p {"spec":{"idle":"1h"}}"#);
        cluster.status("a -n thief")["conditions"][0]["observedGeneration"] == 2
    });
    assert_eq!(client.list(&["ls"]).len(), 1);
    plane.kubectl("delete microvm a -n thief");

    assert_eq!(client.ask_keeper("a"), keeper);
    plane.kubectl("delete microvm a");
    assert_eq!(client.list(&["ls", "--removed", "--filter", "name:a"]).last().unwrap()["state"], "removed");
    client.ok(&["recover", "a"]);
    cluster.wait_for_state("a", "hibernated");
    assert_eq!(client.ask_keeper("a"), keeper);
    client.ok(&["hibernate", "a"]);

    // Free memory counts, and every node that lacks an image says so.
    plane.kubectl("taint node n2 agents-");
    cluster.apply("huge", json!({ "memory": "9Gi" }));
    assert!(cluster.wait_for_reason("huge", "Unschedulable").contains("Insufficient memory"));
    cluster.apply("bare", json!({ "image": "absent" }));
    let refusals = cluster.wait_for_reason("bare", "Refused");
    assert!(requests().len() < 3, "each refusal leaves a placeholder");
    assert!(["n1: ", "n2: ", "n3: ", "absent"].iter().all(|words| refusals.contains(words)), "{refusals}");
    plane.kubectl("delete microvm huge bare");
    eventually("no refusal leaves a placeholder", || requests().is_empty());
    cluster.apply("large", json!({ "memory": "2Gi" }));
    assert_eq!(cluster.wait_for_state("large", "running"), "n3");
}

#[test]
fn vms_outlive_an_upgrade_and_sleep_and_wake_without_the_api_server() {
    let Some(cluster) = Cluster::start() else { return };
    let (plane, client) = (&cluster.plane, &cluster.client);
    cluster.apply("awake", json!({ "podTemplate": only_on("n1") }));
    cluster.apply("asleep", json!({ "idle": "never", "podTemplate": only_on("n2") }));
    let keepers = ["awake", "asleep"].map(|vm| {
        cluster.wait_for_state(vm, "running");
        (vm, client.start_keeper(vm))
    });
    client.ok(&["set", "awake", "--idle", "never"]);
    client.ok(&["hibernate", "asleep"]);
    let former_vmm = client.show("awake")["pid"].clone();

    plane.kubectl("rollout restart daemonset/torpor-node -n torpor-system");
    plane.kubectl("rollout status daemonset/torpor-node -n torpor-system --timeout=4m");
    cluster.wait_until_whole();
    eventually("it runs again", || client.state("awake") == "running");
    assert_ne!(client.show("awake")["pid"], former_vmm);
    assert_eq!(client.state("asleep"), "hibernated");

    // Even a node that restarts meanwhile knows the tokens and the other nodes.
    plane.stop_api_server();
    cluster.machine("n2").switch_off();
    cluster.machine("n2").switch_on();
    cluster.wait_until_whole();
    for (vm, keeper) in &keepers {
        client.ok(&["hibernate", vm]);
        assert_eq!(cluster.client_of(cluster.machine("n2")).ask_keeper(vm), *keeper);
    }
    client.ok(&["set", "awake", "--idle", "1s"]);
    eventually("it falls asleep by itself", || client.state("awake") == "hibernated");
    client.ok(&["fork", "awake", "--hibernated"]);
    assert!(client.fails(&["create", "new"]).contains("API server"));
    assert!(client.fails(&["token", "create", "new", "--role", "viewer"]).contains("API server"));

    plane.start_api_server();
    for (vm, state) in [("awake", "hibernated"), ("asleep", "running"), ("awake-1", "hibernated")] {
        cluster.wait_for_state(vm, state);
    }
}
