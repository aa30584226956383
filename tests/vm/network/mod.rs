//! Programs that reach allowed hosts with no set-up.

mod clients;
mod names;
pub mod servers;

use std::net::{Shutdown, TcpListener};
use std::path::Path;
use std::process::Command;

use crate::common::*;

/// Starts a script in which no program can find the proxy.
pub const WITHOUT_PROXY: &str = "unset http_proxy https_proxy all_proxy HTTP_PROXY HTTPS_PROXY ALL_PROXY";

/// Imports a Debian image with curl, git, ssh, Python, pip, requests, Node, ws, psql, redis-cli and sudo,
/// and returns its name.
pub fn clients_image(home: &Home) -> &'static str {
    home.ok(&["image", "import", "clients", rootfs("clients").unwrap().to_str().unwrap()]);
    "clients"
}

/// Runs one of the scripts in `tests` that make `output`.
fn run_script(name: &str, output: &Path) {
    succeed(Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(name)).arg(output));
}

#[track_caller]
fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// A home in which the host resolves each of `names` to its own loopback address.
fn home_with_names(names: &[&str]) -> Home {
    let hosts = String::from_iter(names.iter().map(|name| format!("'{name}' = '127.0.0.1'\n")));
    Home::with_config(&format!("[gate]\ndry_run_timeout = '10m'\n[network.hosts]\n{hosts}"))
}

/// Starts a server that sends each client's bytes back and then its end, and returns its port.
fn echo_server(address: &str) -> u16 {
    let listener = TcpListener::bind((address, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            std::thread::spawn(move || {
                let _ = std::io::copy(&mut &socket, &mut &socket);
                let _ = socket.shutdown(Shutdown::Write);
            });
        }
    });
    port
}
