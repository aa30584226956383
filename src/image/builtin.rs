//! The `default` image: BusyBox, and the few files that programs expect. The same BusyBox always
//! gives the same bytes.

use std::path::Path;
use std::process::{Command, Stdio};

use super::boot::elf;
use super::rootfs::{Kind, Metadata, Spool, Tree, squashfs};
use super::tools;
use crate::host::files;
use crate::model::units::MIB;
use crate::model::{Context, Error, Result};

const DIRECTORIES: [(u16, &[&str]); 3] = [
    (0o755, &["dev", "home", "mnt", "opt", "proc", "run", "srv", "sys", "workspace"]),
    (0o755, &["usr/local/bin", "usr/local/sbin", "var/lib", "var/log", "var/www"]),
    (0o1777, &["tmp", "var/tmp"]),
];

const FILES: [(&str, &str); 4] = [
    ("etc/passwd", "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n"),
    ("etc/group", "root:x:0:\ntty:x:5:\nnogroup:x:65534:\n"),
    ("etc/hosts", "127.0.0.1 localhost\n::1 localhost\n"),
    ("etc/os-release", "NAME=BusyBox\nID=busybox\nPRETTY_NAME=\"BusyBox (Torpor's default image)\"\n"),
];

pub fn build(busybox: &Path, output: &Path) -> Result<()> {
    let program = files::read_limited(busybox, 64 * MIB)?;
    let applets = elf::check_static(&program).and_then(|()| applets(busybox)).map_err(|error| {
        error.context(format!("cannot use {}", busybox.display())).hint("an executable, static BusyBox")
    })?;
    let mut spool = Spool::new(output.parent().unwrap_or(output))?;
    let mut tree = Tree::default();
    let mut add = |path: &str, mode, kind| tree.insert(path.as_bytes(), Metadata::owned_by_root(mode), kind);
    for (mode, paths) in DIRECTORIES {
        for path in paths {
            add(path, mode, Kind::directory())?;
        }
    }
    add("root", 0o700, Kind::directory())?;
    for (path, contents) in FILES {
        add(path, 0o644, Kind::File(spool.add(contents.as_bytes())?))?;
    }
    for applet in applets.lines().filter(|path| path.contains('/')) {
        add(applet, 0o777, Kind::Symlink(b"/bin/busybox".into()))?;
    }
    add("bin/busybox", 0o755, Kind::File(spool.add(&program[..])?))?;
    add("var/run", 0o777, Kind::Symlink(b"/run".into()))?;
    add("etc/mtab", 0o777, Kind::Symlink(b"/proc/mounts".into()))?;
    squashfs::write(&tree, &spool, &files::create(output)?, &|_| {}).context("cannot write it")
}

/// Asks BusyBox for the path of each applet, one to a line.
fn applets(busybox: &Path) -> Result<String> {
    use std::os::unix::process::CommandExt;
    let listed = tools::run(Command::new(busybox).arg0("busybox").arg("--list-full").stdin(Stdio::null()))?;
    if !listed.lines().any(|path| path.ends_with("bin/sh")) {
        return Err(Error::invalid("it is not a BusyBox with a shell"));
    }
    Ok(listed)
}
