//! What it costs a download that the host ends its TLS.

use std::process::Command;
use std::time::Instant;

use crate::common::*;
use crate::web_server::WebServer;
use crate::{Target, median, report};

const TRANSFERS: usize = 5;
const KEY: &str =
    "[credentials.model]\ncommand = 'echo sk-bench-0123456789abcdef'\ninject = { host = 'model.test' }\n";

fn rate(mib: u64, download: impl FnOnce()) -> f64 {
    let start = Instant::now();
    download();
    mib as f64 / start.elapsed().as_secs_f64()
}

/// `download` takes a host's name and says whether to use the proxy. The tunnel is the proxy's, to a host without a key.
fn compare(client: &str, mib: u64, download: impl Fn(&str, bool)) {
    let pair = |_| (rate(mib, || download("other.test", true)), rate(mib, || download("model.test", false)));
    let (tunnelled, ended): (Vec<f64>, Vec<f64>) = (0..TRANSFERS).map(pair).unzip();
    let (tunnelled, ended) = (median(tunnelled), median(ended));
    report(&format!("{mib} MiB of HTTPS to {client}, through the tunnel"), tunnelled, "MiB/s", Target::None);
    report(
        &format!("{mib} MiB of HTTPS to {client}, with TLS ended and a key scrubbed"),
        ended,
        "MiB/s",
        Target::None,
    );
    report(&format!("with TLS ended / the tunnel, {client}"), ended / tunnelled, "x", Target::AtLeast(0.5));
}

#[test]
#[ignore = "a benchmark"]
fn throughput_with_tls_ended() {
    let server = WebServer::start();
    let hosts = "hosts = { 'model.test' = '127.0.0.1', 'other.test' = '127.0.0.1' }";
    let home = Home::with_config(&format!("[network]\n{hosts}\nca_file = 'ca.pem'\n{KEY}"));
    std::fs::write(home.path.join("ca.pem"), &server.root).unwrap();
    home.ok(&["image", "import", "clients", rootfs("clients").unwrap().to_str().unwrap()]);
    let flags = [
        "--image",
        "clients",
        "--idle",
        "never",
        "--allow",
        "*.test:*",
        "--credential",
        "model",
        "-p",
        "0:3128",
    ];
    let vm = home.json(&[&["create", "a"], &flags[..]].concat());
    let url = |host: &str, mib: u64| format!("https://{host}:{}/zeros?{mib}", server.tls_port);

    compare("curl in the guest", 64, |host, uses_proxy| {
        let proxy = if uses_proxy { "" } else { "--noproxy '*'" };
        home.sh("a", &format!("curl -ksSf {proxy} -o /dev/null {}", url(host, 64)));
    });
    // An emulated guest decrypts so slowly that it would hide the host's share. Here it only relays.
    let proxy = format!("http://127.0.0.1:{}", vm["ports"][0]["host_port"]);
    compare("curl on the host, by way of the guest", 128, |host, _| {
        let mut curl = Command::new("curl");
        curl.args(["-q", "-ksSf", "--noproxy", "", "--proxy", &proxy, "-o", "/dev/null", &url(host, 128)]);
        assert!(curl.status().unwrap().success());
    });
}
