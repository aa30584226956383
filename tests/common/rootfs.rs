//! The Debian root filesystems that `tests/make-rootfs` builds. Each is built once, and kept in the tests' cache.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;

use super::{cache, tool};

/// Where something that is made once is kept. The emulated host has no network and is slow, so it uses
/// what the outer machine has made.
pub fn kept(name: &str) -> PathBuf {
    let path = cache().join(name);
    let outer = PathBuf::from(format!("/run/outer{}", path.display()));
    if outer.exists() { outer } else { path }
}

/// The Makefile builds it beforehand. Under a bare `cargo test`, the first test that needs it does.
pub fn rootfs(kind: &str) -> Option<PathBuf> {
    static BUILDING: Mutex<()> = Mutex::new(());
    let _building = BUILDING.lock();
    let file = kept(&format!("test-{kind}-rootfs.tar"));
    if !file.exists() {
        tool("mmdebstrap")?;
        std::fs::create_dir_all(cache()).unwrap();
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/make-rootfs");
        let built = Command::new(script).arg(kind).arg(&file).output().unwrap();
        assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    }
    Some(file)
}
