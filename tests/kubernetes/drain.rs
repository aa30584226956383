//! `kubectl drain` moves VMs with their processes and their actions.

use serde_json::json;

use crate::cluster::*;
use crate::common::*;
use crate::{ask_to_run, wait_for_action};

fn drain(node: &str) -> String {
    format!("drain {node} --ignore-daemonsets --timeout=4m")
}

#[test]
fn a_drain_moves_every_vm_with_its_processes_and_a_cordon_moves_none() {
    let Some(cluster) = Cluster::start() else { return };
    let (plane, client) = (&cluster.plane, &cluster.client);
    plane.kubectl("label node n1 pool=agents");
    cluster.apply(
        "a",
        json!({ "idle": "never", "podTemplate": { "spec": { "nodeSelector": { "pool": "agents" } } } }),
    );
    assert_eq!(cluster.wait_for_state("a", "running"), "n1");
    let keeper = client.start_keeper("a");
    client.ok(&["fork", "a", "--hibernated"]);
    client.ok(&["hold", "a-1"]);
    let [ended, waiting] = ["ended", "waiting"].map(|key| ask_to_run(client, "a", key));
    client.ok(&["approve", &ended, "--yes"]);
    wait_for_action(client, &ended, "succeeded");
    let vmm = client.show("a")["pid"].clone();

    // A node handles its pods in one loop, so once it has seen this fork wake, it has seen the cordon.
    plane.kubectl("cordon n1");
    client.ok(&["fork", "a"]);
    eventually("both have a placeholder", || cluster.placeholders("memory").len() == 2);
    client.ok(&["rm", "a-2", "--purge", "--yes"]);
    assert!(client.list(&["ls"]).iter().all(|vm| vm["node"] == "n1"));
    assert!(!cluster.machine("n1").home.log().contains("being drained"));

    // A VM with nowhere to go runs on, and holds the drain.
    let mut draining = plane.spawn_kubectl(&drain("n1"));
    assert!(cluster.wait_for_reason("a", "Unschedulable").contains("no node can take it"));
    eventually("the sleeping fork has moved", || client.show("a-1")["node"] != "n1");
    assert_eq!(client.show("a")["pid"], vmm);
    assert!(draining.try_wait().unwrap().is_none());

    // The scheduler would choose n3, which has most room, but that cannot reach the archive.
    let unfit = cluster.machine("n3");
    let waiter = client.spawn(&[
        "act",
        "a",
        "--no-stdin",
        "--risk",
        "high",
        "--key",
        "waiting",
        "--",
        "sh",
        "-c",
        "echo waiting >> /tmp/runs-waiting",
    ]);
    unfit.to_archive.set_cut(true);
    plane.kubectl("label node n3 pool=agents");
    eventually("n3 is passed over", || {
        cluster.wait_for_reason("a", "Unschedulable").contains("; n3: the archive")
    });
    plane.kubectl("label node n2 pool=agents");
    let output = draining.wait_with_output().unwrap();
    unfit.to_archive.set_cut(false);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(cluster.wait_for_state("a", "running"), "n2");
    cluster.wait_for_event("a", "from n1 to n2");
    assert_eq!(client.ask_keeper("a"), keeper);
    let fork = client.show("a-1");
    assert!(fork["state"] == "hibernated" && fork["held"] == true, "{fork}");
    eventually("nothing is left", || cluster.machine("n1").local().list(&["ls", "--removed"]).is_empty());

    // The action that has run does not run again, and the one that waits runs once.
    let repeat = client.json(&[
        "act",
        "a",
        "--risk",
        "high",
        "--key",
        "ended",
        "--",
        "sh",
        "-c",
        "echo ended >> /tmp/runs-ended",
    ]);
    assert!(repeat["id"] == ended && repeat["state"] == "succeeded", "{repeat}");
    client.ok(&["approve", &waiting, "--yes"]);
    wait_for_action(client, &waiting, "succeeded");
    assert_eq!(client.sh("a", "cat /tmp/runs-*"), "ended\nwaiting");
    assert_eq!(client.list(&["actions"]).len(), 2);
    let waited = waiter.wait_with_output().unwrap();
    assert!(waited.status.success(), "{}", String::from_utf8_lossy(&waited.stderr));
    assert!(!client.ok(&["events"]).contains("deleted a for good"));

    cluster.machine("n1").switch_off();
    eventually("the drained node is not missed", || client.run(&["ls"]).stderr.is_empty());
}

#[test]
fn a_move_is_finished_wherever_either_node_is_killed_in_it() {
    let Some(cluster) = Cluster::start() else { return };
    let client = &cluster.client;
    cluster.apply("a", json!({ "idle": "never" }));
    let mut node = cluster.wait_for_state("a", "running");
    let keeper = client.start_keeper("a");
    let action = ask_to_run(client, "a", "once");
    let at_source =
        ["archive.packed", "archive.written", "archive.left", "cluster.archived", "cluster.handed-over"];
    for point in at_source.into_iter().chain(["cluster.adopted", "adopt.claimed"]) {
        // An adopted VM is copied to the archive once, which passes some of these points. This waits its turn.
        client.ok(&["hibernate", "a", "--archive"]);
        client.ok(&["restore", "a"]);
        let armed =
            if at_source.contains(&point) { vec![cluster.machine(&node)] } else { cluster.others(&node) };
        armed.iter().for_each(|machine| machine.home.arm(point, "crash"));
        cluster.plane.kubectl(&drain(&node));
        let former = std::mem::replace(&mut node, cluster.wait_for_state("a", "running"));
        assert_ne!(node, former, "{point}");
        assert_eq!(armed.iter().filter(|machine| !machine.home.is_armed(point)).count(), 1, "{point}");
        armed
            .iter()
            .for_each(|machine| drop(std::fs::remove_file(machine.home.scratch("failpoints").join(point))));
        cluster.uncordon(&former);
        cluster.wait_until_whole();
        assert_eq!(client.ask_keeper("a"), keeper, "{point}");
        assert_eq!(
            cluster
                .machines
                .iter()
                .filter(|machine| machine.local().list(&["ls"]).iter().any(|vm| vm["pid"].is_u64()))
                .count(),
            1
        );
        // A node that died between its claim and its commit cannot know that the VM never ran.
        wait_for_action(client, &action, if point == "adopt.claimed" { "unknown" } else { "pending" });
    }
    assert_eq!(client.sh("a", "ls /tmp/runs-* || true"), "");
}
