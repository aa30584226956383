//! What a cluster of sleeping VMs costs the API server, and what the Service adds to a wake.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::cluster::{Cluster, only_on};
use crate::common::*;
use crate::contest::{contest, timed};
use crate::{Target, figure, is_trial, mebibytes, proc_file, report};

const SLEEPERS: usize = 5000;
const IDLE_FOR: Duration = Duration::from_secs(120);
const CYCLES: usize = 10;

fn resident_mebibytes(pid: &Value) -> f64 {
    mebibytes(figure(&proc_file(pid, "status"), "RssAnon:") * 1024)
}

/// Waits until Torpor has written nothing for some seconds.
fn settle(cluster: &Cluster) -> usize {
    let mut writes = 0;
    loop {
        std::thread::sleep(Duration::from_secs(5));
        if std::mem::replace(&mut writes, cluster.plane.writes().len()) == writes {
            return writes;
        }
    }
}

#[test]
#[ignore = "a benchmark"]
fn a_cluster_of_sleeping_vms() {
    if backend() != "qemu" {
        return not_for_this_backend("the emulated host is too slow for a control plane");
    }
    let Some(cluster) = Cluster::start() else { return };
    let (plane, client) = (&cluster.plane, &cluster.client);
    let sleepers = if is_trial() { 30 } else { SLEEPERS };
    for node in ["n1", "n2", "n3"] {
        cluster.apply(node, json!({ "idle": "never", "podTemplate": only_on(node) }));
        cluster.wait_for_state(node, "running");
        client.ok(&["hibernate", node]);
    }
    let first = cluster.machine("n1").local();
    let pid = first.json(&["status"])["pid"].clone();
    let (writes_before, memory_before) = (settle(&cluster), resident_mebibytes(&pid));
    let begun = Instant::now();
    let forks = [sleepers / 3 - 1, sleepers / 3 - 1, sleepers - 2 * (sleepers / 3) - 1];
    for (node, count) in ["n1", "n2", "n3"].into_iter().zip(forks) {
        client.ok(&["fork", node, "--hibernated", "--count", &count.to_string()]);
    }
    let writes = settle(&cluster);
    let registered_in = begun.elapsed().as_secs_f64();
    let listed = plane.kubectl("get --raw /apis/torpor.dev/v1alpha1/microvms");
    let resources: Value = serde_json::from_str(&listed).unwrap();
    let states = resources["items"].as_array().unwrap().iter().map(|resource| &resource["status"]["state"]);
    assert_eq!(states.filter(|state| *state == "hibernated").count(), sleepers);
    let per_vm = |total: f64| total / sleepers as f64;
    report(&format!("cluster: {sleepers} forks get their MicroVMs in"), registered_in, "s", Target::None);
    report("cluster: writes for a new fork", per_vm((writes - writes_before) as f64), "", Target::None);
    report("cluster: a MicroVM as JSON", per_vm(listed.len() as f64) / 1024.0, "KiB", Target::None);
    let grown = (resident_mebibytes(&pid) - memory_before) * 1024.0 / forks[0] as f64;
    report("cluster: a node's memory for each of its sleeping VMs", grown, "KiB", Target::None);

    let requests = plane.requests().len();
    std::thread::sleep(if is_trial() { Duration::from_secs(5) } else { IDLE_FOR });
    let idle_writes = plane.writes().len() - writes;
    report(
        &format!("cluster: writes in {} s of idleness", IDLE_FOR.as_secs()),
        idle_writes as f64,
        "",
        Target::AtMost(0.0),
    );
    report(
        "cluster: all requests in that time",
        (plane.requests().len() - requests) as f64,
        "",
        Target::None,
    );

    // Each state lasts until the API server has heard of it, so that no write is saved by merging.
    for _ in 0..CYCLES {
        for (verb, state, pods) in [("restore", "running", 1), ("hibernate", "hibernated", 0)] {
            first.ok(&[verb, "n1"]);
            cluster.wait_for_state("n1", state);
            eventually("its placeholder follows", || cluster.placeholders("memory").len() == pods);
        }
    }
    let cycle = (settle(&cluster) - writes - idle_writes) as f64 / CYCLES as f64;
    report("cluster: writes for a wake and a sleep", cycle, "", Target::None);

    let other_node = cluster.client_of(cluster.machine("n2"));
    let wake = |client: &Home| {
        first.ok(&["hibernate", "n1"]);
        std::thread::sleep(Duration::from_secs(1));
        timed(|| client.ok(&["exec", "n1", "--", "true"]))
    };
    let entrants: [crate::contest::Entrant; 3] = [
        ("on the node's socket", &mut || wake(&first)),
        ("through the Service", &mut || wake(client)),
        ("always through another node", &mut || wake(&other_node)),
    ];
    let [local, service, forwarded] = contest("cluster: exec in a sleeping VM", 31, entrants);
    report(
        "cluster: a wake through the Service, over a local one",
        service / local,
        "x",
        Target::AtMost(1.2),
    );
    report(
        "cluster: a wake through another node, over a local one",
        forwarded / local,
        "x",
        Target::AtMost(1.2),
    );
    report("cluster: ls of every VM through the Service", timed(|| client.ok(&["ls"])), "ms", Target::None);
}
