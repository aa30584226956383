//! Programs, hooks and filesystems that a test puts in place of the usual ones.

use std::ffi::CStr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};

use crate::common::*;

/// The test's own `PATH`, with `directory` in front.
pub fn path_with(directory: &Path) -> String {
    format!("{}:{}", directory.display(), std::env::var("PATH").unwrap())
}

/// A `PATH` on which a script finds the `torpor` that is being tested.
pub fn path_with_torpor() -> String {
    path_with(Path::new(TORPOR).parent().unwrap())
}

/// Puts a shell script on the home's `PATH`, in front of the real `program`.
pub fn shadow(home: &mut Home, program: &str, script: &str) {
    let directory = home.scratch("bin");
    std::fs::create_dir_all(&directory).unwrap();
    std::fs::write(directory.join(program), format!("#!/bin/sh\n{script}\n")).unwrap();
    // Under root, a VMM runs as another user.
    for path in [&directory.join(program), &directory, directory.parent().unwrap()] {
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o755)).unwrap();
    }
    home.env.push(("PATH".into(), path_with(&directory)));
}

/// `path` is under `/etc/torpor/hooks`, and `script` holds no single quote.
pub fn add_hook(home: &Home, vm: &str, path: &str, script: &str) {
    let file = format!("/etc/torpor/hooks/{path}");
    let write = format!("printf '#!/bin/sh\\n%s\\n' '{script}' > {file}");
    home.sh(vm, &format!("mkdir -p $(dirname {file}); {write}; chmod +x {file}"));
}

/// Mounts an empty tmpfs that only this thread, and what it starts, sees. Says whether that was allowed.
pub fn mount_private_tmpfs(on: &Path, options: Option<&CStr>) -> bool {
    // SAFETY: it unshares mounts alone, which no Rust value depends on.
    let is_private = unsafe { libc::unshare(libc::CLONE_NEWNS) } == 0
        && mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).is_ok();
    is_private && mount("tmpfs", on, "tmpfs", MountFlags::empty(), options).is_ok()
}
