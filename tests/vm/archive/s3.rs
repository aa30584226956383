//! With a real S3 server on loopback.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};

use rustix::process::Signal;

use super::*;

struct Seaweed {
    process: Child,
    port: u16,
    _directory: tempfile::TempDir,
}

impl Seaweed {
    fn start() -> Option<Self> {
        let (mut weed, directory) =
            (tool("weed")?, tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        let identities = r#"{"identities": [{"name": "torpor", "actions": ["Admin", "Read", "Write", "List"],
            "credentials": [{"accessKey": "torpor", "secretKey": "right"}]}]}"#;
        std::fs::write(directory.path().join("s3.json"), identities).unwrap();
        let listeners = [(); 8].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = listeners.map(|it| it.local_addr().unwrap().port());
        weed.args(
            "server -s3 -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3.port.iceberg=0"
                .split(' '),
        );
        weed.args("-dir=. -s3.config=s3.json -volume.max=50 -master.volumeSizeLimitMB=64".split(' '));
        for (part, ports) in ["s3", "filer", "master", "volume"].iter().zip(ports.chunks(2)) {
            weed.args([format!("-{part}.port={}", ports[0]), format!("-{part}.port.grpc={}", ports[1])]);
        }
        let process =
            weed.current_dir(directory.path()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let server = Self { process, port: ports[0], _directory: directory };
        // A directory under /buckets is a bucket.
        eventually("the bucket is made", || answer(ports[2], "POST /buckets/fleet/").contains(" 201 "));
        eventually("it takes data", || {
            answer(ports[4], "GET /dir/assign?collection=fleet").contains("\"fid\"")
        });
        eventually("it speaks S3", || answer(ports[0], "GET /fleet").contains(" 403 "));
        Some(server)
    }

    fn configure(&self, home: &Home, port: u16, secret: &str, timeout: &str) {
        std::fs::write(home.path.join("s3.secret"), secret).unwrap();
        home.configure(&format!(
            "[archive]\nurl = \"s3://fleet/torpor\"\nendpoint = \"http://127.0.0.1:{port}\"\n\
             access_key_id = \"torpor\"\nsecret_key_file = \"s3.secret\"\ntimeout = \"{timeout}\"\npoll = \"1h\"\n"
        ));
        home.ok(&["reload"]);
    }

    fn host(&self) -> Home {
        let mut home = Home::new();
        home.env.push(("NO_PROXY".into(), "127.0.0.1".into()));
        home.ok(&["ls"]);
        self.configure(&home, self.port, "right", "2m");
        home
    }
}

impl Drop for Seaweed {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn answer(port: u16, request: &str) -> String {
    let mut answer = String::new();
    if let Ok(mut stream) = TcpStream::connect(("127.0.0.1", port)) {
        let _ = write!(stream, "{request} HTTP/1.0\r\nHost: localhost\r\nContent-Length: 0\r\n\r\n");
        let _ = stream.read_to_string(&mut answer);
    }
    answer
}

#[test]
fn a_store_that_fails_loses_nothing_and_of_hosts_that_race_for_a_vm_one_gets_it() {
    let Some(server) = Seaweed::start() else { return };
    let first = server.host();
    let whole = start_agent(&first, &["--retain", "90d"]);
    let (closed, pid) =
        (TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port(), server.process.id().into());
    let each_fault = |request: &[&str]| {
        server.configure(&first, server.port, "wrong", "2m");
        assert!(first.fails(request).contains("refuses these credentials"));
        server.configure(&first, closed, "right", "2m");
        assert!(first.fails(request).contains("Connection refused"));
        signal(pid, Signal::STOP);
        server.configure(&first, server.port, "right", "1s");
        assert!(first.fails(request).contains("did not answer within 1s"));
        signal(pid, Signal::CONT);
        server.configure(&first, server.port, "right", "2m");
    };
    each_fault(&["hibernate", "a", "--archive"]);
    assert_eq!(contents(&first, "a"), whole);
    assert_eq!(first.list(&["hibernate", "a", "--archive"])[0]["tier"], "archive");
    eventually("the local copy is gone", || holds_no_data(&first));
    each_fault(&["restore", "a"]);
    assert_eq!(contents(&first, "a"), whole);

    // Its owner wakes it while two other hosts adopt it.
    first.ok(&["hibernate", "a", "--archive"]);
    let hosts = [first, server.host(), server.host()];
    let racers =
        [hosts[0].spawn(&["restore", "a"]), hosts[1].spawn(&["adopt", "a"]), hosts[2].spawn(&["adopt", "a"])];
    let outputs = racers.map(|it| it.wait_with_output().unwrap());
    let (mut winners, mut losers): (Vec<_>, Vec<_>) =
        hosts.into_iter().zip(&outputs).partition(|it| it.1.status.success());
    assert_eq!(winners.len(), 1, "{outputs:?}");
    let (winner, _) = winners.remove(0);
    assert_eq!(contents(&winner, "a"), whole);
    losers.iter().for_each(|(loser, _)| drop(loser.fails(&["exec", "a", "--", "true"])));

    // The winner's disk is gone, and a new host has all that it needs.
    let expiry = |vm: &Value| humantime::parse_rfc3339(&text(&vm["expires_at"])).unwrap();
    let expires_at = expiry(&winner.list(&["hibernate", "a", "--archive"])[0]);
    drop(winner);
    losers.clear();
    let heir = server.host();
    assert_eq!(entry(&heir, "a")["is_at_rest"], true);
    let adopted = expiry(&heir.json(&["adopt", "a"]));
    let drift = adopted.duration_since(expires_at).unwrap_or_else(|it| it.duration());
    assert!(drift.as_secs() < 2, "{drift:?}");
    assert_eq!(contents(&heir, "a"), whole);
}
