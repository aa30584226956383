//! Three nodes with real guests under a real control plane, installed from the shipped manifests.

// Each test program uses its own part of this.
#![allow(dead_code)]

mod control_plane;
mod kubelet;
mod relay;

use std::process::Output;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

pub use control_plane::ControlPlane;

use kubelet::Kubelet;
pub use kubelet::Machine;
use relay::Relay;
use serde_json::{Value, json};

use crate::common::*;

/// Long enough for an emulated guest to hibernate within two fifths of it.
pub const LEASE_SECONDS: u64 = 30;

pub struct Cluster {
    pub plane: Arc<ControlPlane>,
    pub machines: Vec<Arc<Machine>>,
    /// Reaches the Service with an operator's token.
    pub client: Home,
    pub e2b_port: u16,
    kubelets: Vec<JoinHandle<()>>,
    is_ending: Arc<AtomicBool>,
    _service: [Relay; 2],
    _archive: Seaweed,
    _runtime: tokio::runtime::Runtime,
}

impl Cluster {
    /// The nodes are `n1`, `n2` and `n3`. Only the last has 8 GiB of memory, and the others have 2.
    pub fn start() -> Option<Self> {
        let archive = Seaweed::start()?;
        let plane = Arc::new(ControlPlane::start()?);
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let machine = |(name, memory): (&str, &'static str)| {
            let [api_port, e2b_port] = free_ports();
            let to_archive = Relay::start(&runtime, vec![archive.port]);
            let home = Home::with_config(&format!(
                "[access]\nlisten = '127.0.0.1:{api_port}'\n[e2b]\nlisten = '127.0.0.1:{e2b_port}'\nmemory = '256MiB'\n\
                 [network]\nhosts = {{ 'beat.test' = '127.0.0.1' }}\n\
                 [archive]\nurl = 's3://fleet/torpor'\nendpoint = 'http://127.0.0.1:{}'\naccess_key_id = 'torpor'\n\
                 secret_key_file = 's3.secret'\nlease = '{LEASE_SECONDS}s'\ntimeout = '20s'\n",
                to_archive.port
            ));
            std::fs::write(home.path.join("s3.secret"), "right").unwrap();
            Arc::new(Machine {
                name: name.into(),
                memory,
                home,
                controller_home: Home::new(),
                api_port,
                e2b_port,
                to_api_server: Relay::start(&runtime, vec![plane.port]),
                to_archive,
                is_off: AtomicBool::new(false),
                containers: Default::default(),
            })
        };
        let machines = Vec::from([("n1", "2Gi"), ("n2", "2Gi"), ("n3", "8Gi")].map(machine));
        let is_ending = Arc::new(AtomicBool::new(false));
        let start_kubelet = |machine: &Arc<Machine>| {
            let kubelet = Kubelet::new(machine.clone(), plane.clone(), runtime.handle().clone());
            let is_ending = is_ending.clone();
            std::thread::spawn(move || kubelet.run(&is_ending))
        };
        let service = [
            Relay::start(&runtime, machines.iter().map(|machine| machine.api_port).collect()),
            Relay::start(&runtime, machines.iter().map(|machine| machine.e2b_port).collect()),
        ];
        let url = format!("https://127.0.0.1:{}", service[0].port);
        let mut cluster = Self {
            kubelets: machines.iter().map(start_kubelet).collect(),
            e2b_port: service[1].port,
            client: Home::new(),
            plane,
            machines,
            is_ending,
            _service: service,
            _archive: archive,
            _runtime: runtime,
        };
        std::os::unix::fs::symlink(
            concat!(env!("CARGO_MANIFEST_DIR"), "/assets/kubernetes"),
            cluster.plane.path("shipped"),
        )
        .unwrap();
        cluster.plane.kubectl("apply -k shipped");
        eventually("every node has its guard", || cluster.placeholders("guard").len() == 3);
        let token = cluster.machines[0].local().json(&["token", "create", "admin", "--role", "operator"]);
        let certificate = cluster.machines[0].home.path.join("listener.crt").display().to_string();
        let variables =
            [("TORPOR_URL", url), ("TORPOR_TOKEN", text(&token["token"])), ("TORPOR_CA", certificate)];
        cluster.client.env.extend(variables.map(|(name, value)| (name.into(), value)));
        cluster.wait_until_whole();
        Some(cluster)
    }

    /// Until each node answers for all three.
    pub fn wait_until_whole(&self) {
        for machine in &self.machines {
            let client = self.client_of(machine);
            eventually("the node answers for all", || {
                String::from_utf8_lossy(&client.run(&["status"]).stdout).contains("  3 nodes")
            });
        }
    }

    /// As `client`, with every connection going to this node.
    pub fn client_of(&self, machine: &Machine) -> Home {
        let mut client = Home::new();
        client.env.clone_from(&self.client.env);
        client.env.push(("TORPOR_URL".into(), format!("https://127.0.0.1:{}", machine.api_port)));
        client
    }

    pub fn machine(&self, name: &str) -> &Machine {
        self.machines.iter().find(|machine| machine.name == name).unwrap()
    }

    pub fn others(&self, name: &str) -> Vec<&Machine> {
        self.machines.iter().map(|machine| &**machine).filter(|machine| machine.name != name).collect()
    }

    pub fn try_apply(&self, name: &str, spec: Value) -> Output {
        let resource = json!({ "apiVersion": "torpor.dev/v1alpha1", "kind": "MicroVM", "metadata": { "name": name }, "spec": spec });
        self.plane.run("apply -f -", &resource.to_string())
    }

    #[track_caller]
    pub fn apply(&self, name: &str, spec: Value) {
        let output = self.try_apply(name, spec);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }

    pub fn patch(&self, name: &str, spec: Value) {
        self.plane.kubectl(&format!("patch microvm {name} --type=merge -p {}", json!({ "spec": spec })));
    }

    /// Null if there is no such MicroVM.
    pub fn status(&self, name: &str) -> Value {
        let found = self.plane.kubectl(&format!("get microvm {name} --ignore-not-found -o json"));
        serde_json::from_str(&found).map_or(Value::Null, |mut resource: Value| resource["status"].take())
    }

    /// Returns its node.
    #[track_caller]
    pub fn wait_for_state(&self, name: &str, state: &str) -> String {
        let mut status = Value::Null;
        eventually(&format!("{name} is {state}"), || {
            status = self.status(name);
            status["state"] == state && status["node"] == status["assignedNode"]
        });
        text(&status["node"])
    }

    /// Returns the condition's message.
    #[track_caller]
    pub fn wait_for_reason(&self, name: &str, reason: &str) -> String {
        let mut message = None;
        eventually(&format!("{name} has a condition with the reason {reason}"), || {
            let status = self.status(name);
            let found =
                status["conditions"].as_array().and_then(|all| all.iter().find(|it| it["reason"] == reason));
            message = found.map(|condition| text(&condition["message"]));
            message.is_some()
        });
        message.unwrap()
    }

    pub fn placeholders(&self, role: &str) -> Vec<Value> {
        self.plane.get(&format!("pods -n torpor-placeholders -l torpor.dev/role={role}"))["items"]
            .as_array()
            .unwrap()
            .clone()
    }

    pub fn wait_for_event(&self, name: &str, words: &str) {
        let list = format!("get events --field-selector involvedObject.name={name}");
        eventually(&format!("an Event says {words}"), || self.plane.kubectl(&list).contains(words));
    }

    /// Returns once the node has a sentinel and a guard again.
    pub fn uncordon(&self, node: &str) {
        self.plane.kubectl(&format!("uncordon {node}"));
        eventually("it is guarded", || {
            ["sentinel", "guard"].iter().all(|role| self.placeholders(role).len() == 3)
        });
    }
}

/// A spec's `podTemplate` for one node.
pub fn only_on(node: &str) -> Value {
    json!({ "spec": { "nodeSelector": { "kubernetes.io/hostname": node } } })
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.is_ending.store(true, Ordering::SeqCst);
        self.kubelets.drain(..).for_each(|kubelet| drop(kubelet.join()));
        self.machines.iter().for_each(|machine| machine.switch_off());
        if std::thread::panicking() {
            for what in ["get microvms -A -o wide", "get pods -A -o wide", "get events"] {
                eprintln!("{}", String::from_utf8_lossy(&self.plane.run(what, "").stdout));
            }
            for machine in &self.machines {
                eprintln!(
                    "{}",
                    std::fs::read_to_string(machine.controller_home.scratch("stderr")).unwrap_or_default()
                );
            }
            return;
        }
        // An API server that is starting refuses everyone, so a refusal counts only if that request never passed.
        let mut has_passed = std::collections::BTreeMap::<String, bool>::new();
        for request in self.plane.requests() {
            let (user, object) = (&request["user"]["username"], &request["objectRef"]);
            let kind = format!("{user} {} {} {}", request["verb"], object["resource"], object["subresource"]);
            *has_passed.entry(kind).or_default() |=
                request["annotations"]["authorization.k8s.io/decision"] == "allow";
        }
        has_passed.retain(|_, has_passed| !*has_passed);
        assert!(has_passed.is_empty(), "the shipped RBAC is not enough: {has_passed:?}");
    }
}
