//! A real agent: a Debian guest with a cloned repository and a Python server, which a request wakes.

use std::io::Write;
use std::net::TcpStream;
use std::process::Command;

use serde_json::json;

use crate::api::Connection;
use crate::common::*;
use crate::contest::{contest, runs, timed};
use crate::sleeper::{Sleep, settle, unconfined, wake_by};
use crate::standby::private_bytes;
use crate::{Target, mebibytes, median, report};

const MEMORY_BYTES: u64 = 256 * MIB;
/// The repository holds the example's server, and this project's source for bulk.
const MAKE_BUNDLE: &str = r#"cp -r "$0/examples/coding-agent/project" app; cp -r "$0/src" app; cd app
    git init --quiet; git add .; git -c user.name=bench -c user.email=bench@localhost commit --quiet -m "Add the app"
    git bundle create --quiet ../app.bundle HEAD"#;

/// The server's answer, or nothing while it does not listen yet.
fn visit(port: u16) -> Option<String> {
    let mut socket = TcpStream::connect(("127.0.0.1", port)).ok()?;
    socket.write_all(b"GET / HTTP/1.0\r\n\r\n").ok()?;
    std::io::read_to_string(socket).ok().filter(|answer| answer.contains("visit "))
}

/// Returns the host's port for its server.
fn create_agent(home: &Home) -> u16 {
    let mut shell = Command::new("sh");
    shell.args(["-ec", MAKE_BUNDLE, env!("CARGO_MANIFEST_DIR")]).current_dir(home.scratch(""));
    assert!(shell.status().unwrap().success());
    std::fs::write(home.path.join("token"), "monday").unwrap();
    home.ok(&["image", "import", "debian", kept("test-debian-rootfs.tar").to_str().unwrap()]);
    let memory = MEMORY_BYTES.to_string();
    let flags = ["--image", "debian", "--memory", &memory, "--publish", "0:8000", "--credential", "token"];
    let vm = home.json(&[&["create", "agent", "--idle", "never"], &flags[..]].concat());
    home.ok(&["cp", home.scratch("app.bundle").to_str().unwrap(), "agent:/tmp/app.bundle"]);
    home.sh("agent", "git clone --quiet /tmp/app.bundle app; rm /tmp/app.bundle; sync");
    home.ok(&["set", "agent", "--run", "exec python3 app/server.py"]);
    let port = vm["ports"][0]["host_port"].as_u64().unwrap() as u16;
    eventually("the server answers", || visit(port).is_some());
    port
}

#[test]
#[ignore = "a benchmark"]
fn a_real_agent() {
    let home = unconfined("[credentials.token]\nfile = \"token\"");
    let port = create_agent(&home);
    let figure = |name: &str| mebibytes(home.show("agent")[name].as_u64().unwrap());
    report("a real agent's memory before its first sleep", figure("memory_bytes"), "MiB", Target::None);
    let respond = |sleep| wake_by(&home, "agent", sleep, || timed(|| visit(port).unwrap()));
    contest(
        "A real agent's first response",
        runs(5, 3),
        [("Torpor, hot", &mut || respond(Sleep::Standby)), ("Torpor, warm", &mut || respond(Sleep::Warm))],
    );
    measure_sleeps(&home, port);
    report("its first cold wake", respond(Sleep::Cold), "ms", Target::None);
    contest("A real agent's first response", 3, [("Torpor, cold", &mut || respond(Sleep::Cold))]);
    report("its cold size, without the image", figure("stored_bytes"), "MiB", Target::None);
}

/// Reports what a sleep costs, beside what `torpor replay` assumes.
fn measure_sleeps(home: &Home, port: u16) {
    let hibernate = |body| {
        let mut connection = Connection::open(home);
        timed(|| connection.post("/v1/vms/agent/hibernate", body))
    };
    let mut written = Vec::new();
    let mut sleep = || {
        visit(port).unwrap();
        settle(home);
        let took = hibernate(json!({}));
        written.push(mebibytes(home.list(&["snapshots", "agent"])[0]["written_bytes"].as_u64().unwrap()));
        took
    };
    let [sleep_millis, _] = contest(
        "A real agent, going to sleep",
        runs(5, 3),
        [
            ("Torpor, hibernate", &mut sleep),
            ("Torpor, then standby", &mut || hibernate(json!({ "standby": true }))),
        ],
    );
    report("what such a sleep adds to the store", median(written), "MiB", Target::None);

    let private = private_bytes(home, "agent");
    report("its private memory on standby", mebibytes(private), "MiB", Target::None);
    let assumed = home.json(&["replay"]);
    let fraction = Target::AtMost(assumed["standby_memory_fraction"].as_f64().unwrap());
    report(
        "that / its whole memory, beside what replay assumes",
        private as f64 / MEMORY_BYTES as f64,
        "",
        fraction,
    );
    // The assumption is QEMU's time. Firecracker's in an emulated host is good only as a ratio.
    if backend() == "qemu" {
        let sleep_time = humantime::parse_duration(&text(&assumed["sleep_time"])).unwrap();
        let target = Target::AtMost(sleep_time.as_millis() as f64);
        report("its sleep, beside what replay assumes", sleep_millis, "ms", target);
    }
}
