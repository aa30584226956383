//! The system programs that the agent stands in for, through links that have their names.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::ExitCode;

use super::{modules, overlay};
use crate::{AGENT_PATH, say};

const LINKS: [&str; 2] = ["/usr/local/sbin/modprobe", "/sbin/mount.overlay"];

/// Makes each link, unless the image or a workload has put something else there.
pub fn link() {
    for link in LINKS.map(Path::new) {
        let _ = fs::create_dir_all(link.parent().unwrap_or(link)).and_then(|()| symlink(AGENT_PATH, link));
    }
}

/// Does the work of the program that this process was started as, if it is one of them.
pub fn run(arguments: &[OsString]) -> Option<ExitCode> {
    let program = std::env::args_os().next()?;
    let outcome = match Path::new(&program).file_name()?.to_str()? {
        "modprobe" => modules::modprobe(arguments).map(|()| ExitCode::SUCCESS),
        "mount.overlay" => overlay::mount(arguments),
        _ => return None,
    };
    Some(outcome.unwrap_or_else(|error| {
        say(error);
        ExitCode::FAILURE
    }))
}
