//! The Debian images that these tests boot. Each has the user `app`, who is also in the group `staff`.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;

use serde_json::json;

use crate::common::*;

pub const IMAGE_PATH: &str = "/opt/tools:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Gives a home the image `debian`, from one of the root filesystems that `make-rootfs` knows. Importing
/// takes longer than most tests, so it is done once and the result is copied.
pub fn add_image(home: &Home, kind: &str, user: &str) -> Option<()> {
    static MAKING: Mutex<()> = Mutex::new(());
    let _making = MAKING.lock();
    let rootfs = rootfs(kind)?;
    let images = kept(&format!("test-{kind}-images-{}", rootfs.metadata().unwrap().mtime()));
    if !images.exists() {
        let importer = Home::new();
        import(&importer, std::fs::read(rootfs).unwrap(), user);
        let staged = tempfile::tempdir_in(cache()).unwrap();
        copy_files(&importer.path.join("images"), staged.path());
        std::fs::rename(staged.path(), &images).unwrap();
    }
    copy_files(&images, &home.path.join("images"));
    Some(())
}

fn copy_files(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for file in files_under(from) {
        std::fs::copy(&file, to.join(file.file_name().unwrap())).unwrap();
    }
}

/// Imports one layer as `docker save` would give it.
fn import(home: &Home, layer: Vec<u8>, user: &str) {
    let digest = ring::digest::digest(&ring::digest::SHA256, &layer);
    let digest: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    let config = json!({
        "architecture": "amd64",
        "os": "linux",
        "config": {"Env": [format!("PATH={IMAGE_PATH}"), "FROM_IMAGE=yes"], "User": user},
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
}

/// A home with the running VM `a`, whose image's user is `app`. `flags` are passed to `create`.
pub fn home_with_vm(flags: &[&str]) -> Option<Home> {
    let home = Home::new();
    add_image(&home, "machine", "app")?;
    home.ok(&[&["create", "a", "--image", "debian", "--idle", "never"], flags].concat());
    Some(home)
}

/// Runs a script in the VM `a`.
#[track_caller]
pub fn sh_as(home: &Home, user: &str, script: &str) -> String {
    home.ok(&["exec", "a", "--user", user, "--", "sh", "-ec", script])
}
