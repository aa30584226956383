//! Stands in for a node's kubelet, since a real one would change this machine's kernel settings.
//!
//! It keeps its Node ready, and runs the pods of the shipped manifests as processes, with their own arguments and
//! service accounts. A container that ends takes every process in it along, VMMs included, and is started again.
//! Placeholders are only reported as running.

use std::collections::HashMap;
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::control_plane::{ADMIN_TOKEN, ControlPlane};
use super::relay::Relay;
use crate::common::*;

const HEARTBEAT: Duration = Duration::from_secs(2);

pub struct Machine {
    pub name: String,
    pub memory: &'static str,
    pub home: Home,
    pub controller_home: Home,
    pub api_port: u16,
    pub e2b_port: u16,
    pub to_api_server: Relay,
    pub to_archive: Relay,
    pub is_off: AtomicBool,
    /// By their pods' uids.
    pub containers: Mutex<HashMap<String, Container>>,
}

pub struct Container {
    process: Child,
    is_orchestrator: bool,
    is_terminating: bool,
}

impl Machine {
    /// Every process dies at once, and the disk stays.
    pub fn switch_off(&self) {
        self.stop_kubelet();
        for (_, container) in self.containers.lock().unwrap().drain() {
            self.destroy(container);
        }
    }

    /// Its kubelet stops, and its processes run on.
    pub fn stop_kubelet(&self) {
        self.is_off.store(true, Ordering::SeqCst);
    }

    pub fn switch_on(&self) {
        self.is_off.store(false, Ordering::SeqCst);
    }

    /// A command that reaches this node's own orchestrator and never starts one, as `kubectl exec` would.
    pub fn local(&self) -> Home {
        let mut client = Home::new();
        client.env.push(("TORPOR_SOCKET".into(), self.home.path.join("torpor.sock").display().to_string()));
        client
    }

    fn destroy(&self, mut container: Container) {
        let _ = container.process.kill().and_then(|()| container.process.wait());
        if container.is_orchestrator {
            self.home.processes().into_iter().for_each(kill);
        }
    }
}

pub struct Kubelet {
    machine: Arc<Machine>,
    plane: Arc<ControlPlane>,
    http: reqwest::Client,
    runtime: Handle,
}

impl Kubelet {
    pub fn new(machine: Arc<Machine>, plane: Arc<ControlPlane>, runtime: Handle) -> Self {
        #[expect(deprecated, reason = "it is the provider that Torpor uses")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let roots =
            reqwest::Certificate::from_pem_bundle(&std::fs::read(plane.path("certs/apiserver.crt")).unwrap());
        let http = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only(roots.unwrap())
            .timeout(Duration::from_secs(5));
        Self { machine, plane, http: http.build().unwrap(), runtime }
    }

    /// Returns nothing if the API server cannot be reached.
    fn call(&self, method: Method, path: &str, body: Value) -> Option<Value> {
        let url = format!("https://127.0.0.1:{}{path}", self.machine.to_api_server.port);
        let media_type = if method == Method::PATCH {
            "application/strategic-merge-patch+json"
        } else {
            "application/json"
        };
        let mut request =
            self.http.request(method, url).bearer_auth(ADMIN_TOKEN).header("content-type", media_type);
        if !body.is_null() {
            request = request.body(body.to_string());
        }
        self.runtime.block_on(async { request.send().await.ok()?.json().await.ok() })
    }

    pub fn run(&self, is_ending: &AtomicBool) {
        let name = &self.machine.name;
        let labels = json!({ "kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64" });
        self.call(Method::POST, "/api/v1/nodes", json!({ "metadata": { "name": name, "labels": labels } }));
        let (mut pods, mut beaten_at) = (Vec::new(), None::<Instant>);
        while !is_ending.load(Ordering::SeqCst) {
            std::thread::sleep(Duration::from_millis(400));
            if self.machine.is_off.load(Ordering::SeqCst) {
                continue;
            }
            if beaten_at.is_none_or(|at| at.elapsed() > HEARTBEAT) {
                self.report_ready();
                beaten_at = Some(Instant::now());
            }
            let listed = self.call(
                Method::GET,
                &format!("/api/v1/pods?fieldSelector=spec.nodeName={name}"),
                Value::Null,
            );
            if let Some(Value::Array(listed)) = listed.map(|mut list| list["items"].take()) {
                pods = listed;
            }
            pods.iter().for_each(|pod| self.sync(pod));
        }
    }

    fn report_ready(&self) {
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let room = json!({ "cpu": "4", "memory": self.machine.memory, "pods": "110" });
        let ready = json!({ "type": "Ready", "status": "True", "lastHeartbeatTime": now });
        let status = json!({ "status": { "capacity": room, "allocatable": room, "conditions": [ready] } });
        self.call(Method::PATCH, &format!("/api/v1/nodes/{}/status", self.machine.name), status);
    }

    fn sync(&self, pod: &Value) {
        let metadata = &pod["metadata"];
        let path =
            format!("/api/v1/namespaces/{}/pods/{}", text(&metadata["namespace"]), text(&metadata["name"]));
        let is_deleted = !metadata["deletionTimestamp"].is_null();
        let is_alive =
            pod["spec"]["containers"][0]["args"][0] == "torpor" && self.sync_container(pod, is_deleted);
        if is_deleted && !is_alive {
            self.call(Method::DELETE, &format!("{path}?gracePeriodSeconds=0"), Value::Null);
        }
        let conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
        if !is_deleted && !conditions.into_iter().any(|it| it["type"] == "Ready" && it["status"] == "True") {
            let status = json!({ "phase": "Running", "conditions": [{ "type": "Ready", "status": "True" }] });
            self.call(Method::PATCH, &format!("{path}/status"), json!({ "status": status }));
        }
    }

    /// Returns whether the container runs.
    fn sync_container(&self, pod: &Value, is_deleted: bool) -> bool {
        let mut containers = self.machine.containers.lock().unwrap();
        let uid = text(&pod["metadata"]["uid"]);
        if let Some(container) = containers.get_mut(&uid) {
            if container.process.try_wait().unwrap().is_some() {
                self.machine.destroy(containers.remove(&uid).unwrap());
            } else if is_deleted && !std::mem::replace(&mut container.is_terminating, true) {
                signal(container.process.id().into(), Signal::TERM);
            }
        } else if !is_deleted && !self.machine.is_off.load(Ordering::SeqCst) {
            containers.extend(self.start_container(pod).map(|container| (uid.clone(), container)));
        }
        containers.contains_key(&uid)
    }

    fn start_container(&self, pod: &Value) -> Option<Container> {
        let account = text(&pod["spec"]["serviceAccountName"]);
        let is_orchestrator = account == "torpor-node";
        let home = if is_orchestrator { &self.machine.home } else { &self.machine.controller_home };
        let kubeconfig = home.scratch("kubeconfig");
        if !kubeconfig.exists() {
            let path = format!("/api/v1/namespaces/torpor-system/serviceaccounts/{account}/token");
            let token = self.call(Method::POST, &path, json!({ "spec": { "expirationSeconds": 86400 } }))?;
            self.plane.write_kubeconfig(
                &kubeconfig,
                self.machine.to_api_server.port,
                token["status"]["token"].as_str()?,
            );
        }
        let container = &pod["spec"]["containers"][0];
        let expand = |argument: &Value| {
            text(argument)
                .replace("$(NODE_NAME)", &self.machine.name)
                .replace("$(POD_IP)", "127.0.0.1")
                .replace("$(PLACEHOLDER_IMAGE)", &text(&container["image"]))
                .replace("/etc/torpor", home.path.to_str().unwrap())
        };
        let mut command = home.command(&[]);
        command.args(container["args"].as_array()?.iter().skip(1).map(expand)).env("KUBECONFIG", kubeconfig);
        let log = std::fs::File::options().create(true).append(true).open(home.scratch("stderr")).unwrap();
        let process = command.env("NO_PROXY", "127.0.0.1").stdout(Stdio::null()).stderr(log).spawn().unwrap();
        Some(Container { process, is_orchestrator, is_terminating: false })
    }
}
