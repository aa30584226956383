//! Moves the code that makes system calls off the read-only filesystem, where gVisor can fault on it.
//!
//! gVisor patches each place that makes a system call, and a restore or a `fork` keeps only those patched pages
//! mapped. If an instruction runs from one of them into the next page, gVisor takes that for a read. Its EROFS then
//! maps the page for reading alone, and the process gets `SIGSEGV`. The writable files have no such fault.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::{Doing, wire};

const AGENT: &str = "/init";
const COPY_OF_AGENT: &str = "/disk/init";
const LIBRARY_DIRECTORIES: [&str; 4] = ["/lib/x86_64-linux-gnu", "/lib64", "/lib", "/usr/lib"];
/// A program that is linked dynamically makes its system calls in these.
const LIBRARIES: [&str; 4] = ["libc.so.6", "libpthread.so.0", "ld-linux-x86-64.so.2", "ld-musl-x86_64.so.1"];
/// The one static program that most small images are made of.
const BUSYBOX: &str = "/bin/busybox";

/// Returns only in an agent that already runs from its copy.
pub fn move_agent() -> io::Result<()> {
    if fs::exists(COPY_OF_AGENT)? {
        return Ok(());
    }
    fs::copy(AGENT, COPY_OF_AGENT).doing("cannot copy the agent")?;
    rustix::mount::mount_bind(COPY_OF_AGENT, AGENT).doing("cannot mount the agent's copy")?;
    Err(Command::new(AGENT).arg(wire::IN_SANDBOX).exec()).doing("cannot start the agent's copy")
}

/// Opening a file for writing has the overlay copy it up. An image need not have any of these.
pub fn move_libraries() {
    let libraries =
        LIBRARY_DIRECTORIES.iter().flat_map(|directory| LIBRARIES.map(|name| format!("{directory}/{name}")));
    for path in libraries.chain([BUSYBOX.into()]) {
        if fs::metadata(&path).is_ok_and(|found| found.is_file()) {
            let _ = File::options().write(true).open(path);
        }
    }
}
