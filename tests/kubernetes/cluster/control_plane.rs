//! A real etcd, API server, scheduler and controller manager, on loopback.

use std::fs::File;
use std::io::Write;

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::Mutex;

use serde_json::{Value, json};

use crate::common::*;

pub const ADMIN_TOKEN: &str = "admin-token";
/// Only what Torpor does is logged.
const AUDIT_POLICY: &str = r#"{"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts:torpor-system"]}]}"#;

pub struct ControlPlane {
    pub port: u16,
    etcd_port: u16,
    api_server: Mutex<Option<Child>>,
    others: Vec<Child>,
    directory: tempfile::TempDir,
}

impl ControlPlane {
    pub fn start() -> Option<Self> {
        tool("kube-apiserver")?;
        let [port, etcd_port, peer_port] = free_ports();
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let mut plane = Self { port, etcd_port, api_server: Mutex::default(), others: Vec::new(), directory };
        let key = rcgen::KeyPair::generate().unwrap();
        let tokens = format!("{ADMIN_TOKEN},admin,admin,system:masters\n");
        for (name, content) in [
            ("sa.key", key.serialize_pem()),
            ("sa.pub", key.public_key_pem()),
            ("tokens", tokens),
            ("audit.json", AUDIT_POLICY.into()),
        ] {
            std::fs::write(plane.path(name), content).unwrap();
        }
        plane.write_kubeconfig(&plane.path("admin.json"), port, ADMIN_TOKEN);
        let (client, peer) =
            (format!("http://127.0.0.1:{etcd_port}"), format!("http://127.0.0.1:{peer_port}"));
        plane.others.push(plane.spawn(
            "etcd",
            &format!(
                "--data-dir=etcd --unsafe-no-fsync --listen-client-urls={client} --advertise-client-urls={client} \
                 --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"
            ),
        ));
        plane.start_api_server();
        let shared = "--kubeconfig=admin.json --secure-port=0 --leader-elect=false";
        plane.others.push(plane.spawn("kube-scheduler", shared));
        let manager = format!("{shared} --node-monitor-period=1s --node-monitor-grace-period=20s");
        plane.others.push(plane.spawn("kube-controller-manager", &manager));
        Some(plane)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = tool(program).unwrap();
        command
            .env_clear()
            .env("HOME", self.directory.path())
            .current_dir(self.directory.path())
            .stdin(Stdio::null());
        command
    }

    fn spawn(&self, program: &str, arguments: &str) -> Child {
        let log = File::create(self.path(&format!("{program}.log"))).unwrap();
        self.command(program)
            .args(arguments.split_whitespace())
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()
            .unwrap()
    }

    pub fn start_api_server(&self) {
        let arguments = format!(
            "--etcd-servers=http://127.0.0.1:{} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={} \
             --endpoint-reconciler-type=none --cert-dir=certs --token-auth-file=tokens --authorization-mode=RBAC \
             --service-account-key-file=sa.pub --service-account-signing-key-file=sa.key --service-account-issuer=test \
             --service-cluster-ip-range=10.96.0.0/24 --allow-privileged --audit-policy-file=audit.json --audit-log-path=audit.log \
             --audit-log-maxsize=0 --enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            self.etcd_port, self.port
        );
        *self.api_server.lock().unwrap() = Some(self.spawn("kube-apiserver", &arguments));
        eventually("the API server is ready", || self.run("get --raw /readyz", "").status.success());
    }

    pub fn stop_api_server(&self) {
        if let Some(mut server) = self.api_server.lock().unwrap().take() {
            let _ = server.kill().and_then(|()| server.wait());
        }
    }

    pub fn write_kubeconfig(&self, file: &Path, port: u16, token: &str) {
        let cluster = json!({ "server": format!("https://127.0.0.1:{port}"), "certificate-authority": self.path("certs/apiserver.crt") });
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{ "name": "test", "cluster": cluster }],
            "users": [{ "name": "test", "user": { "token": token } }],
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test" } }],
        });
        std::fs::write(file, config.to_string()).unwrap();
    }

    pub fn spawn_kubectl(&self, arguments: &str) -> Child {
        let mut kubectl = self.command("kubectl");
        kubectl.arg("--kubeconfig=admin.json").args(arguments.split_whitespace());
        kubectl.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    pub fn run(&self, arguments: &str, input: &str) -> Output {
        let mut kubectl = self.spawn_kubectl(arguments);
        let _ = kubectl.stdin.take().unwrap().write_all(input.as_bytes());
        kubectl.wait_with_output().unwrap()
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        let output = self.run(arguments, "");
        assert!(output.status.success(), "kubectl {arguments}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).trim().into()
    }

    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {what} -o json"))).unwrap()
    }

    pub fn has(&self, what: &str) -> bool {
        !self.kubectl(&format!("get {what} --ignore-not-found -o name")).is_empty()
    }

    /// Every request that a Torpor process has made, as the API server logged it.
    pub fn requests(&self) -> Vec<Value> {
        let log = std::fs::read_to_string(self.path("audit.log")).unwrap_or_default();
        log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    pub fn writes(&self) -> Vec<Value> {
        let is_write =
            |request: &Value| !["get", "list", "watch"].contains(&request["verb"].as_str().unwrap());
        self.requests().into_iter().filter(is_write).collect()
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        self.stop_api_server();
        for process in &mut self.others {
            let _ = process.kill().and_then(|()| process.wait());
        }
    }
}
