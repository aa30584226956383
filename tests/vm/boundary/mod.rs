//! What the host does where it opens a connection: it adds keys, and holds risky requests.
//!
//! A guest's proxy port is published, so that the host's own curl can stand in for a client inside. `clients` has
//! real ones.

mod asking;
mod clients;
mod crashes;
mod keys;
mod requests;
mod server;
mod upstream;

use std::process::{Child, Command, Stdio};

use serde_json::Value;
use server::WebServer;

use crate::common::*;
use crate::gate::assert_holds;
use crate::sockets::host_port;

const KEY: &str = "sk-test-4f9a1c7e2b8d4056a3e1";
const REFUND_RULE: &str = "[[request]]\nhost = 'pay.test'\nmethod = 'POST'\npath = '/v1/refunds*'\nrisk = 'high'\nreason = 'moves money'\n";
const MODEL_KEY: &str = "[credentials.model]\nfile = 'model.key'\ninject = { host = 'model.test', header = 'Authorization', value = 'Bearer {}' }\n";

/// A home, and one server that answers for each of its static names.
struct Lab {
    home: Home,
    server: WebServer,
    /// The host's port for the proxy of the VM `a`.
    proxy: u16,
}

impl Lab {
    /// `network` holds further keys for `[network]`, and may go on with other tables.
    fn without_vm(network: &str, policy: &str) -> Self {
        let server = WebServer::start();
        let home = Home::new();
        let lab = Self { home, server, proxy: 0 };
        lab.prepare(&lab.home, network, policy);
        lab
    }

    fn prepare(&self, home: &Home, network: &str, policy: &str) {
        let hosts = server::NAMES.map(|name| format!("'{name}' = '127.0.0.1'")).join(", ");
        home.configure(&format!(
            "[gate]\ndry_run_timeout = '10m'\n[network]\nhosts = {{ {hosts} }}\nca_file = 'ca.pem'\n{network}"
        ));
        home.set_policy(policy);
        std::fs::write(home.path.join("ca.pem"), &self.server.root).unwrap();
        std::fs::write(home.path.join("model.key"), format!("{KEY}\n")).unwrap();
    }

    /// With the VM `a`.
    fn new(network: &str, policy: &str, flags: &[&str]) -> Self {
        let mut lab = Self::without_vm(network, policy);
        lab.create(flags);
        lab
    }

    fn create(&mut self, flags: &[&str]) {
        let vm =
            self.home.json(&[&["create", "a", "--idle", "never", "--publish", "0:3128"], flags].concat());
        self.proxy = host_port(&vm, 0);
    }

    fn http(&self, host: &str, path: &str) -> String {
        format!("http://{host}:{}{path}", self.server.plain_port)
    }

    fn https(&self, host: &str, path: &str) -> String {
        format!("https://{host}:{}{path}", self.server.tls_port)
    }

    /// Starts a curl that goes through the guest, and that trusts what the guest does and the server's own root.
    /// It prints the body, and then the status.
    fn start_curl(&self, arguments: &[&str]) -> Child {
        let authority = std::fs::read_to_string(self.home.path.join("authority.pem")).unwrap();
        let trusted = self.home.scratch("trusted.pem");
        if !trusted.exists() {
            std::fs::write(&trusted, format!("{}{authority}", self.server.root)).unwrap();
        }
        let mut curl = Command::new("curl");
        curl.args(["-q", "-sS", "--noproxy", "", "--proxy", &format!("http://127.0.0.1:{}", self.proxy)]);
        curl.args(["-w", " %{http_code}", "--max-time", &patience().as_secs().to_string(), "--cacert"])
            .arg(trusted);
        curl.args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    }

    fn curl(&self, arguments: &[&str]) -> String {
        printed(self.start_curl(arguments))
    }

    /// Starts a script in a guest.
    fn start_in(&self, vm: &str, script: &str) -> Child {
        self.home.spawn(&["exec", vm, "--", "sh", "-c", script])
    }

    /// Waits until exactly this many actions are pending, and returns the newest.
    #[track_caller]
    fn await_pending(&self, count: usize) -> (String, Value) {
        let mut pending = Vec::new();
        eventually(&format!("{count} pending actions"), || {
            pending = self.home.list(&["actions", "--state", "pending"]);
            pending.len() == count
        });
        let newest = pending.into_iter().max_by_key(|action| text(&action["created_at"])).unwrap();
        let id = text(&newest["id"]);
        let action = self.home.json(&["action", &id]);
        (id, action)
    }

    #[track_caller]
    fn await_state(&self, id: &str, state: &str) {
        eventually(&format!("{id} is {state}"), || self.home.action_state(id) == state);
    }

    /// Waits until this many retries have joined an action.
    #[track_caller]
    fn await_retries(&self, id: &str, count: usize) {
        eventually("a retry joins", || {
            self.home.audit_trail(id).iter().filter(|event| *event == "merged").count() == count
        });
    }
}

/// Both streams of a client, once it has ended.
fn printed(client: Child) -> String {
    let output = client.wait_with_output().unwrap();
    String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned()
}
