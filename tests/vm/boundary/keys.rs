//! Keys that a guest can use and cannot read.

use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use hyper::Version;

use super::*;

fn bearer(key: &str) -> String {
    format!("Bearer {key}")
}

#[test]
fn a_key_goes_to_its_own_host_alone_and_never_comes_back() {
    let mut lab = Lab::without_vm("", "");
    let tls_port = lab.server.tls_port;
    let more = format!(
        "[credentials.one-port]\ncommand = 'echo from-$TORPOR_VM'\ninject = {{ host = 'pay.test', port = {tls_port}, header = 'X-Key' }}\n\
         [credentials.unproven]\nfile = 'model.key'\ninject = {{ host = 'unproven.test' }}\n"
    );
    lab.prepare(&lab.home, &format!("{MODEL_KEY}{more}"), "");
    lab.create(&[
        "--allow",
        "*.test:*",
        "--credential",
        "model",
        "--credential",
        "one-port",
        "--credential",
        "unproven",
    ]);
    let Lab { home, server, .. } = &lab;
    let scrubbed = format!("got Bearer {}.", "*".repeat(KEY.len()));
    let key_of = |arguments: &[&str]| {
        assert!(lab.curl(arguments).ends_with(" 200"), "{arguments:?}");
        server.last().header("authorization").to_owned()
    };

    // The guest sends its placeholder, with the proxy or with nothing.
    assert_eq!(home.sh("a", "cat /run/torpor/credentials/model"), "torpor-placeholder-model");
    let wget = "wget -qO- --header \"Authorization: Bearer $(cat /run/torpor/credentials/model)\"";
    assert_eq!(home.sh("a", &format!("{wget} {}", lab.http("model.test", "/echo"))), scrubbed);
    assert_eq!(server.last().header("authorization"), bearer(KEY));

    // Each version of HTTP meets each, and an echo is scrubbed wherever it is.
    let old_server = format!("https://model.test:{}/echo", server.old_tls_port);
    let echo = lab.https("model.test", "/echo");
    for (flag, url, spoken, passed_on) in [
        ("--http2", &echo, "HTTP/2 200", Version::HTTP_2),
        ("--http2", &old_server, "HTTP/2 200", Version::HTTP_11),
        ("--http1.1", &echo, "HTTP/1.1 200", Version::HTTP_11),
    ] {
        let replies = lab.curl(&[flag, "-i", "--suppress-connect-headers", url, url]);
        assert!(
            replies.starts_with(spoken) && replies.matches(&scrubbed).count() == 2 && !replies.contains(KEY),
            "{replies}"
        );
        assert_eq!(
            (server.last().version, server.last().header("authorization")),
            (passed_on, &*bearer(KEY))
        );
    }
    assert_eq!(
        lab.curl(&["--compressed", &lab.https("model.test", "/echo-gzip")]),
        format!("{scrubbed} 200")
    );
    assert_eq!(server.last().header("accept-encoding"), "identity");
    assert_holds(&lab.curl(&[&lab.https("model.test", "/echo-brotli")]), &["is compressed", " 502"]);

    // A reply may end with its connection, without a word in TLS.
    let abrupt = format!("https://model.test:{}/abrupt", server.old_tls_port);
    assert_eq!(lab.curl(&[&abrupt]), "done 200");

    // A streamed reply arrives as it is sent, and a large upload arrives whole.
    let mut streaming = lab.start_curl(&["-N", &lab.https("model.test", "/stream")]);
    let mut lines = BufReader::new(streaming.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "first");
    server.release();
    let second = lines.next().unwrap();
    assert!(second.starts_with("Bearer ") && second.ends_with(&"*".repeat(KEY.len() / 2)), "{second}");
    assert!(streaming.wait().unwrap().success());
    let upload = Vec::from_iter((0..17 * MIB as u32 / 4).flat_map(u32::to_le_bytes));
    std::fs::write(home.scratch("upload"), &upload).unwrap();
    assert_eq!(
        key_of(&["-T", home.scratch("upload").to_str().unwrap(), &lab.https("model.test", "/upload")]),
        bearer(KEY)
    );
    assert!(server.last().body == upload);

    // No other host, port or name gets it.
    let elsewhere = lab.https("other.test", "/");
    assert_eq!(key_of(&["-L", &lab.https("model.test", &format!("/redirect?{elsewhere}"))]), "");
    assert_holds(&lab.curl(&["-v", &elsewhere]), &[server::ROOT_NAME]);
    assert_eq!(key_of(&["-H", "Host: model.test", &elsewhere]), "");
    assert_eq!(key_of(&["--proxytunnel", "-H", "Host: other.test", &lab.http("model.test", "/")]), "");
    let under_another_name = format!("other.test:{tls_port}:model.test:{tls_port}");
    assert_eq!(key_of(&["--connect-to", &under_another_name, &elsewhere]), "");
    for (url, key) in [(lab.https("pay.test", "/"), "from-a"), (lab.http("pay.test", "/"), "")] {
        assert_eq!((key_of(&[&url]).as_str(), server.last().header("x-key")), ("", key));
    }
    let received = server.received().len();
    assert!(lab.curl(&["-H", "Host: other.test", &echo]).ends_with(" 421"));
    assert_holds(&lab.curl(&[&lab.https("unproven.test", "/")]), &["certificate", " 502"]);
    assert_eq!(server.received().len(), received);

    // A new key is used at once, and one that is gone fails the request.
    std::fs::write(home.path.join("model.key"), "\u{feff}sk-rotated-77\r\n").unwrap();
    assert_eq!(key_of(&[&echo]), bearer("sk-rotated-77"));
    std::fs::remove_file(home.path.join("model.key")).unwrap();
    assert_holds(&lab.curl(&[&echo]), &["cannot fetch the credential model", " 502"]);
    assert!(!home.all_that_is_kept().contains(KEY));
}

/// Reads only what is not a hole.
fn holds(file: &Path, text: &str) -> bool {
    use rustix::fs::{SeekFrom as Sparse, seek};
    let Ok(mut file) = std::fs::File::open(file) else { return false };
    let mut position = 0;
    while let Ok(start) = seek(&file, Sparse::Data(position)) {
        position = seek(&file, Sparse::Hole(start)).unwrap();
        file.seek(SeekFrom::Start(start)).unwrap();
        let mut bytes = Vec::new();
        Read::take(&file, position - start).read_to_end(&mut bytes).unwrap();
        if memchr::memmem::find(&bytes, text.as_bytes()).is_some() {
            return true;
        }
    }
    false
}

#[test]
fn an_injected_key_is_in_no_memory_disk_or_snapshot_where_an_ordinary_one_is() {
    const ORDINARY: &str = "an-ordinary-credential-5b1d";
    let ordinary = format!("[credentials.ordinary]\ncommand = 'echo {ORDINARY}'\n");
    let flags = ["--allow", "model.test:*", "--credential", "model", "--credential", "ordinary"];
    let lab = Lab::new(&format!("{MODEL_KEY}{ordinary}"), "", &flags);
    let home = &lab.home;
    let script = format!(
        "wget -SqO reply {} 2> headers; cat /run/torpor/credentials/* > copy; sync",
        lab.http("model.test", "/echo")
    );
    home.sh("a", &script);
    assert_eq!(lab.server.last().header("authorization"), bearer(KEY));
    home.ok(&["fork", "a", "--inherit-egress"]);
    home.sh("a-1", &script);
    assert_eq!(lab.server.last().header("authorization"), bearer(KEY));

    // The store is compressed, so each snapshot is unpacked from it by a cold wake, and then captured again.
    home.ok(&["hibernate", "a", "a-1", "--cold"]);
    let names_with = |text: &str| {
        let files = home.files("").into_iter().filter(|file| file.is_file() && holds(file, text));
        Vec::from_iter(files.map(|file| file.file_name().unwrap().to_str().unwrap().to_owned()))
    };
    for verb in ["restore", "hibernate"] {
        home.ok(&[verb, "a", "a-1"]);
        assert_eq!(names_with(KEY), ["model.key"], "after {verb}");
        let with_ordinary = names_with(ORDINARY);
        // Without a disk of its own, a guest has its files in one file while it runs, and with its memory afterwards.
        let files = if has("reboot") {
            "disk"
        } else if verb == "restore" {
            "contents"
        } else {
            "memory"
        };
        for part in ["memory", files] {
            assert!(with_ordinary.iter().any(|name| name.contains(part)), "after {verb}: {with_ordinary:?}");
        }
    }
}

#[test]
fn a_key_that_is_granted_to_an_action_is_injected_for_that_action_alone() {
    let mut lab = Lab::without_vm("", "");
    let rule = "[[rule]]\ncommand = 'ask-model'\nrisk = 'high'\ncredentials = ['model']";
    lab.prepare(&lab.home, &format!("{MODEL_KEY}actions_only = true\n"), rule);
    lab.create(&["--allow", "model.test:*"]);
    let script = format!("echo $TORPOR_CREDENTIAL_MODEL; wget -qO- {}", lab.http("model.test", "/"));
    lab.home.sh(
        "a",
        &format!(
            "printf '#!/bin/sh\\n%s\\n' '{script}' > /bin/ask-model; chmod +x /bin/ask-model; ask-model"
        ),
    );
    assert_eq!(lab.server.last().header("authorization"), "");

    let (id, _) = lab.home.pending("a", &[], "ask-model");
    assert_eq!(lab.home.approve(&id)["stdout"], "torpor-placeholder-model\ndone");
    assert_eq!(lab.server.last().header("authorization"), bearer(KEY));
}
