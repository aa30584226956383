//! `image commit`, and whose an image is.

use std::collections::BTreeMap;
use std::io::{BufReader, Read};

use backhand::{FilesystemReader, InnerNode};
use serde_json::json;

use super::*;

const CHANGE_FILES: &str = r#"
mkdir -p /opt/tool /etc/ssh /mnt; cd /opt/tool; head -c 200000 /dev/urandom > data; ln data twin; ln -s ../nowhere link
mkfifo pipe; mknod null c 1 3; chown 7:8 data; chmod 4750 data; touch -d '2001-02-03 04:05' data
echo long > $(printf 'n%.0s' $(seq 150)); echo odd > "$(printf 'a\377 b')"; rm /unwanted; echo work > /workspace/notes
echo scratch > /tmp/scratch; echo key > /etc/ssh/ssh_host_rsa_key; echo '10.0.0.1 db' >> /etc/hosts
mount -t tmpfs none /mnt; echo mounted > /mnt/elsewhere
"#;
const DESCRIBE_FILES: &str = r#"
cd /opt/tool; for name in *; do stat -c '%N %F %a %u:%g %h %s %t,%T %Y' "$name"; done | od -c | md5sum
md5sum twin; cat /workspace/notes; test ! -e /unwanted
"#;

/// Every path in an image, with the text of those that are files, as another library reads them.
fn contents(image: &Path) -> BTreeMap<String, String> {
    let squashfs =
        FilesystemReader::from_reader(BufReader::new(std::fs::File::open(image).unwrap())).unwrap();
    let mut contents = BTreeMap::new();
    for node in squashfs.files() {
        let mut bytes = Vec::new();
        if let InnerNode::File(file) = &node.inner {
            squashfs.file(file).reader().read_to_end(&mut bytes).unwrap();
        }
        contents.insert(node.fullpath.display().to_string(), String::from_utf8_lossy(&bytes).into_owned());
    }
    contents
}

fn image_file(home: &Home, name: &str) -> std::path::PathBuf {
    let is_it = |file: &std::path::PathBuf| {
        file.file_name().unwrap().to_string_lossy().starts_with(&format!("{name}@"))
    };
    home.files("images").into_iter().find(is_it).unwrap()
}

#[test]
fn an_image_has_a_vms_files_and_variables_and_nothing_of_its_identity_credentials_or_host() {
    let home = Home::with_config("[credentials.token]\ncommand = \"echo very-hush\"\n");
    let files = [
        ("unwanted", ""),
        ("etc/ssl/certs/ca-certificates.crt", "a public root\n"),
        (".torpor/image.json", r#"{"env": ["FROM_IMAGE=1", "BOTH=image"], "workdir": "/workspace"}"#),
    ];
    import_busybox(&home, "base", &files);
    let id = home.json(&[
        "create",
        "original",
        "--image",
        "base",
        "--env",
        "BOTH=vm",
        "--credential",
        "token",
    ])["id"]
        .clone();
    home.sh("original", CHANGE_FILES);
    let keeper = home.start_keeper("original");
    let described = home.sh("original", DESCRIBE_FILES);
    let machine_id = home.sh("original", "cat /etc/machine-id");
    let authority = home.sh("original", "sed -n 3p /etc/ssl/certs/ca-certificates.crt");
    assert!(authority.len() > 40, "the guest was given no authority");

    let image = home.json(&["image", "commit", "made", "original"]);
    assert_eq!(
        (&image["namespace"], &image["env"]),
        (&json!("default"), &json!(["FROM_IMAGE=1", "BOTH=vm"]))
    );
    let contents = contents(&image_file(&home, "made"));
    for (path, text) in &contents {
        assert!(!path.contains("torpor") || path == "/.torpor" || path == "/.torpor/image.json", "{path}");
        for private in ["very-hush", &machine_id, &authority, id.as_str().unwrap(), "localhost original"] {
            assert!(!text.contains(private), "{path} holds {private}");
        }
    }
    for absent in
        ["/etc/hostname", "/etc/resolv.conf", "/etc/ssh/ssh_host_rsa_key", "/tmp/scratch", "/mnt/elsewhere"]
    {
        assert!(!contents.contains_key(absent), "{absent}");
    }
    assert_eq!(contents["/etc/ssl/certs/ca-certificates.crt"], "a public root\n");
    assert_eq!(contents["/etc/hosts"], "10.0.0.1 db\n");
    assert_eq!(home.ask_keeper("original"), keeper);
    assert_eq!(home.list(&["ls", "--removed"]).len(), 1);

    home.ok(&["create", "copy", "--image", "made"]);
    assert_eq!(home.sh("copy", DESCRIBE_FILES), described);
    assert_eq!(
        home.sh("copy", "echo $FROM_IMAGE $BOTH $(hostname); test ! -e /run/torpor/credentials/token"),
        "1 vm copy"
    );
    assert_ne!(home.sh("copy", "cat /etc/machine-id"), machine_id);
    assert_eq!(audited(&home, "image commit").len(), 1);
}

#[test]
fn an_image_belongs_to_its_namespace_until_it_is_shared_and_a_failed_commit_changes_nothing() {
    let mut home = Home::new();
    home.ok(&["create", "team/a", "--disk", "64MiB"]);
    // The guest's own disk is full, which a commit must not mind.
    home.sh("team/a", "echo kept > note; dd if=/dev/zero of=/filler bs=1M 2>/dev/null || sync");
    home.ok(&["hibernate", "team/a"]);
    let snapshots = home.list(&["snapshots"]).len();
    let assert_unchanged = |home: &Home| {
        assert_eq!((home.state("team/a"), home.list(&["snapshots"]).len()), ("hibernated".into(), snapshots));
        assert_eq!((home.files("images"), home.vmms()), (vec![], vec![]));
    };
    assert_says(
        &home.fails(&["image", "commit", "x", "team/a", "--max-size", "1MiB"]),
        "more than the limit",
    );
    assert_says(&home.fails(&["image", "commit", "default", "team/a"]), "the built-in image's name");
    for (config, cause) in [
        ("[store]\nreserve = \"900TiB\"", "the host's disk is full"),
        ("[quotas.team]\nstorage = \"1KiB\"", "its quota"),
    ] {
        home.configure(config);
        home.kill_orchestrator();
        let error = home.fails(&["image", "commit", "x", "team/a"]);
        assert_says(&error, cause);
        assert_says(&error, "team/a is as it was");
    }
    assert_unchanged(&home);
    home.configure("");
    home.kill_orchestrator();

    let token = home.ok(&["token", "create", "lead", "--role", "operator", "--namespace", "team"]);
    home.env.push(("TORPOR_TOKEN".into(), token));
    assert_says(&home.fails(&["image", "commit", "x", "team/a", "--share"]), "operator in every namespace");
    assert_eq!(home.json(&["image", "commit", "x", "team/a"])["namespace"], "team");
    assert_says(&home.fails(&["image", "commit", "x", "team/a"]), "has that name already");
    home.env.clear();
    assert_eq!(home.state("team/a"), "hibernated");

    assert_says(&home.fails(&["create", "b", "--image", "x"]), "there is no image named x");
    assert_says(&home.fails(&["image", "rm", "x"]), "there is no image named x");
    home.ok(&["create", "team/b", "--image", "x"]);
    assert_says(&home.fails(&["image", "rm", "team/x"]), "it is used by team/b");
    assert_eq!(home.json(&["image", "share", "team/x"])["namespace"], Value::Null);
    home.ok(&["create", "b", "--image", "x"]);
    assert_eq!(home.sh("b", "cat note"), "kept");
    assert_eq!(home.list(&["image", "ls"]).len(), 2);
    assert_says(
        &home.fails(&["image", "commit", "x", "team/a", "--replace"]),
        "a shared image has that name",
    );
}
