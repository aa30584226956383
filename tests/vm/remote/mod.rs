//! Torpor from another machine: its port, tokens that expire, contexts and images through the API.

mod console;

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::access::http::{bearer, port_of, request_on};
use crate::access::token;
use crate::access::webhooks::{Receiver, SECRET};
use crate::common::*;
use crate::gate::assert_holds;

/// A home that listens on loopback, and keeps its port through a restart.
fn listening(config: &str) -> (Home, u16) {
    let home = Home::with_config("[access]\nlisten = 0\n");
    let port = port_of(&home, "api");
    home.configure(&format!("[access]\nlisten = {port}\n{config}"));
    home.kill_orchestrator();
    home.ok(&["ls"]);
    (home, port)
}

/// Another machine, whose current context is the one named `far`.
fn laptop(url: &str, token: &str) -> Home {
    let laptop = Home::new();
    let added = laptop.command(&["context", "add", "far", url]).env("TORPOR_TOKEN", token).output().unwrap();
    assert!(added.status.success(), "{}", String::from_utf8_lossy(&added.stderr));
    laptop.ok(&["context", "use", "far"]);
    laptop
}

#[test]
fn every_verb_works_over_tls_and_a_webhook_leads_to_its_request() {
    let pager = Receiver::start("204 No Content");
    let (home, port) = listening(&format!(
        "url = 'https://announced.test'\n[webhooks.pager]\nurl = '{}'\nsecret = '{SECRET}'\n",
        pager.url
    ));
    let mut laptop = laptop(&format!("https://127.0.0.1:{port}"), &token(&home, "dana", "operator", &[]));
    laptop.ok(&["create", "a", "--memory", "128MiB"]);
    let bytes = Vec::from_iter((0..3_000_000u32).map(|number| (number % 251) as u8));
    let (sent, back) = (laptop.scratch("sent"), laptop.scratch("back"));
    std::fs::write(&sent, &bytes).unwrap();
    laptop.ok(&["cp", sent.to_str().unwrap(), "a:/tmp/file"]);
    laptop.ok(&["hibernate", "a"]);
    laptop.ok(&["cp", "a:/tmp/file", back.to_str().unwrap()]);
    assert!(std::fs::read(back).unwrap() == bytes);
    assert_eq!(laptop.run(&["exec", "a", "--", "sh", "-c", "exit 7"]).status.code(), Some(7));
    assert_holds(&laptop.ok(&["ssh-config"]), &["--context far"]);

    let (id, _) = home.pending("a", &["--risk", "high"], "touch /workspace/approved");
    let message = pager.await_message("approval.needed", "action", &id.clone().into());
    assert_eq!(message["host"], home.json(&["status"])["host"]);
    assert_holds(&message["summary"].to_string(), &["approved"]);
    laptop.ok(&["context", "use", "local"]);
    let open = text(&message["open"]).replace('\'', "");
    laptop.env.push(("TORPOR_TOKEN".into(), "meant for another host".into()));
    assert_holds(&laptop.ok(&Vec::from_iter(open.split(' ').skip(1))), &[&id, "touch /workspace/approved"]);
    laptop.env.clear();
    assert_eq!(laptop.json(&["--context", "far", "approve", &id, "--yes"])["decided_by"], "dana");
    assert_holds(&home.ok(&["audit"]), &["\"127.0.0.1:", "with a token"]);
    assert!(!laptop.path.join("catalog.db").exists(), "the laptop started a fleet of its own");
    laptop.ok(&["stop", "--context", "far"]);
    assert_holds(&laptop.fails(&["--context", "far", "ls"]), &["cannot reach far", "https://127.0.0.1"]);
}

#[test]
fn three_variables_reach_a_host_without_a_context() {
    let (home, port) = listening("");
    let mut laptop = Home::new();
    laptop.env.push(("TORPOR_URL".into(), format!("https://localhost:{port}")));
    laptop.env.push(("TORPOR_TOKEN".into(), token(&home, "dana", "viewer", &[])));
    assert_holds(&laptop.fails(&["ls"]), &["cannot reach https://localhost", "certificate"]);

    let roots = laptop.scratch("roots.pem");
    laptop.env.push(("TORPOR_CA".into(), roots.display().to_string()));
    std::fs::write(&roots, "no certificate").unwrap();
    assert_holds(&laptop.fails(&["ls"]), &["TORPOR_CA", "no certificate in PEM"]);
    std::fs::write(&roots, rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap().cert.pem())
        .unwrap();
    assert_holds(&laptop.fails(&["ls"]), &["cannot reach https://localhost", "certificate"]);
    let certificate = std::fs::read_to_string(home.path.join("listener.crt")).unwrap();
    std::fs::write(&roots, format!("\u{feff}{}", certificate.replace('\n', "\r\n"))).unwrap();
    assert_eq!(laptop.json(&["status"])["pid"], home.json(&["status"])["pid"]);
    assert!(!laptop.path.join("catalog.db").exists(), "the laptop started a fleet of its own");
}

#[test]
fn a_context_accepts_only_the_certificate_that_it_pinned() {
    let (home, port) = listening("");
    let url = format!("https://localhost:{port}");
    let secret = token(&home, "dana", "viewer", &[]);
    let laptop = laptop(&url, &secret);
    let fingerprint = || text(&home.json(&["status"])["addresses"]["api"]["fingerprint"]);
    let first = fingerprint();
    assert_eq!(laptop.json(&["context", "ls"])[1]["fingerprint"], first);
    assert!(!laptop.ok(&["context", "ls", "--json"]).contains(&secret));
    let mode = std::os::unix::fs::MetadataExt::mode(&laptop.path.join("contexts.toml").metadata().unwrap());
    assert_eq!(mode & 0o077, 0);

    let renewed = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let as_windows_saves_it = format!("\u{feff}{}", renewed.cert.pem().replace('\n', "\r\n"));
    std::fs::write(home.path.join("new.crt"), as_windows_saves_it).unwrap();
    std::fs::write(home.path.join("new.key"), renewed.signing_key.serialize_pem()).unwrap();
    home.configure(&format!("[access]\nlisten = {port}\ntls_cert = 'new.crt'\ntls_key = 'listener.key'\n"));
    assert_holds(&home.fails(&["reload"]), &["new.crt", "listener.key"]);
    laptop.ok(&["ls"]);
    home.configure(&format!("[access]\nlisten = {port}\ntls_cert = 'new.crt'\ntls_key = 'new.key'\n"));
    home.ok(&["reload"]);
    assert_holds(&laptop.fails(&["ls"]), &["another certificate", "nothing was sent"]);
    for flags in [&[][..], &["--fingerprint", &first]] {
        assert_holds(
            &laptop.fails(&[&["context", "add", "far", &url, "--replace"], flags].concat()),
            &["not the expected one"],
        );
    }
    laptop.ok(&["context", "add", "far", &url, "--replace", "--fingerprint", &fingerprint()]);
    laptop.ok(&["ls"]);

    assert_holds(&laptop.fails(&["--context", "fra", "ls"]), &["no context", "try: far"]);
    assert_holds(&laptop.fails(&["--context", "far", "repair"]), &["the machine that it runs on"]);
    assert_holds(&laptop.fails(&["context", "add", "open", "http://192.0.2.1"]), &["loopback only"]);
    laptop.ok(&["context", "rm", "far"]);
    assert_eq!(laptop.json(&["context", "ls"])[0]["current"], true);
}

#[test]
fn strangers_are_turned_away_audited_slowed_and_cut_off() {
    let (home, port) = listening("");
    let connect = |first_bytes: &[u8]| {
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.set_read_timeout(Some(patience())).unwrap();
        stream.write_all(first_bytes).unwrap();
        stream
    };
    let slow = [connect(b""), connect(b"\x16"), connect(b"GET /v1/vms HTTP/1.1\r\nHost:")];
    let secret = token(&home, "dana", "viewer", &[]);
    let mut events = request_on(port, &bearer(&secret), "GET /v1/events?overview=false", "");

    for route in ["GET /v1/health", "GET /v1/vms", "GET /nowhere"] {
        assert_eq!(request_on(port, "", route, "").status, 401, "{route}");
    }
    eventually("failures are slowed", || {
        request_on(port, &bearer("torpor_guess"), "GET /v1/vms", "").status == 429
    });
    assert_eq!(request_on(port, &bearer(&secret), "GET /v1/vms", "").status, 200);
    let audit = home.ok(&["audit"]);
    assert_holds(&audit, &["authenticate", "127.0.0.1:", "has no token", "not known here"]);
    assert!(!audit.contains("torpor_guess"));

    for mut stream in slow {
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
    home.ok(&["reload"]);
    assert!(events.next_event().is_some(), "a known caller's stream was cut too");
}

#[test]
fn a_token_that_expires_takes_its_streams_with_it() {
    let (home, port) = listening("");
    let lasting = home.ok(&["token", "create", "lasting", "--role", "viewer", "--expires", "1d"]);
    let brief = home.ok(&["token", "create", "brief", "--role", "viewer", "--expires", "3s"]);
    // On a slow host it may have expired already, and this then ends at once.
    request_on(port, &bearer(&brief), "GET /v1/events", "").rest();
    home.kill_orchestrator();
    assert_holds(&home.ok(&["token", "ls"]), &["expired", "23h"]);
    assert_holds(&request_on(port, &bearer(&brief), "GET /v1/vms", "").body, &["the token brief expired at"]);
    assert_eq!(request_on(port, &bearer(&lasting), "GET /v1/vms", "").status, 200);
}

#[test]
fn an_image_is_imported_from_the_clients_bytes_and_never_from_a_path_on_the_host() {
    let (home, port) = listening("");
    let operator = token(&home, "dana", "operator", &[]);
    let mut laptop = laptop(&format!("https://127.0.0.1:{port}"), &operator);
    let directory = laptop.scratch("data");
    std::fs::create_dir(&directory).unwrap();
    std::fs::write(directory.join("note"), "from afar").unwrap();
    std::os::unix::fs::symlink("/etc/hostname", directory.join("link")).unwrap();
    let directory = directory.to_str().unwrap();
    laptop.ok(&["image", "import", "data", directory]);
    laptop.ok(&["create", "a", "--memory", "128MiB", "--mount", "data:/data"]);
    assert_eq!(laptop.sh("a", "cat /data/note; readlink /data/link"), "from afar/etc/hostname");
    assert_holds(&laptop.fails(&["image", "rm", "data"]), &["it is used by a"]);

    // The refusal arrives although most of the upload has not been sent.
    let large = laptop.scratch("large.tar");
    std::fs::File::create(&large).unwrap().set_len(200 * MIB).unwrap();
    assert_holds(
        &laptop.fails(&["image", "import", "data", large.to_str().unwrap()]),
        &["has that name already"],
    );
    for path in [directory, "-", "docker:///etc"] {
        let answer = request_on(
            port,
            &bearer(&operator),
            &format!("POST /v1/images?name=stolen&reference={path}"),
            "",
        );
        assert_holds(&answer.body, &["no registry reference"]);
    }
    let names = |images: Vec<Value>| Vec::from_iter(images.iter().map(|image| text(&image["name"])));
    assert_eq!(names(laptop.list(&["image", "ls"])), ["default", "data"]);
    assert_eq!(names(home.list(&["image", "ls"])), ["default", "data"]);

    laptop.ok(&["rm", "a", "--purge", "--yes"]);
    laptop.env.push(("TORPOR_TOKEN".into(), token(&home, "lee", "operator", &["default"])));
    for args in [&["image", "import", "more", directory][..], &["image", "rm", "data"]] {
        assert_holds(&laptop.fails(args), &["operator in every namespace"]);
    }
    laptop.env.clear();
    laptop.ok(&["image", "rm", "data"]);
    assert_holds(&home.ok(&["audit"]), &["image import", "name=data", "image rm"]);
}
