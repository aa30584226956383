//! The Debian images that these tests boot. Each has the user `app`, who is also in the group `staff`.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;

use serde_json::json;

use crate::common::*;

const MAKE_ROOTFS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/vm/machine/make-rootfs");
pub const IMAGE_PATH: &str = "/opt/tools:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// One of the root filesystems that `make-rootfs` knows. It is built once, and kept in the tests' cache.
pub fn rootfs(kind: &str) -> Option<PathBuf> {
    static BUILDING: Mutex<()> = Mutex::new(());
    let _building = BUILDING.lock();
    let kept = cache().join(format!("test-{kind}-rootfs.tar"));
    // The emulated host has no network to build it with, and sees the outer machine's cache here.
    let outer = PathBuf::from(format!("/run/outer{}", kept.display()));
    if outer.exists() {
        return Some(outer);
    }
    if !kept.exists() {
        tool("mmdebstrap")?;
        std::fs::create_dir_all(cache()).unwrap();
        let built = Command::new(MAKE_ROOTFS).arg(kind).arg(&kept).output().unwrap();
        assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    }
    Some(kept)
}

/// A home with the running VM `a`, whose image's user is `app`. `flags` are passed to `create`.
pub fn home_with_vm(flags: &[&str]) -> Option<Home> {
    let layer = std::fs::read(rootfs("machine")?).unwrap();
    let home = Home::new();
    let digest = ring::digest::digest(&ring::digest::SHA256, &layer);
    let digest: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    let config = json!({
        "architecture": "amd64",
        "os": "linux",
        "config": {"Env": [format!("PATH={IMAGE_PATH}"), "FROM_IMAGE=yes"], "User": "app"},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{digest}")]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": ["debian:1"], "Layers": ["layer.tar"]}]);
    let saved = home.scratch("saved.tar");
    let mut archive = tar::Builder::new(std::fs::File::create(&saved).unwrap());
    for (name, contents) in [
        ("layer.tar", layer),
        ("config.json", config.to_string().into_bytes()),
        ("manifest.json", manifest.to_string().into_bytes()),
    ] {
        let mut header = tar::Header::new_gnu();
        header.set_size(contents.len() as u64);
        archive.append_data(&mut header, name, &contents[..]).unwrap();
    }
    archive.finish().unwrap();
    home.ok(&["image", "import", "debian", saved.to_str().unwrap()]);
    home.ok(&[&["create", "a", "--image", "debian", "--idle", "never"], flags].concat());
    Some(home)
}

/// Runs a script in the VM `a`.
#[track_caller]
pub fn sh_as(home: &Home, user: &str, script: &str) -> String {
    home.ok(&["exec", "a", "--user", user, "--", "sh", "-ec", script])
}
