//! Torpor as an SRE runs it: under a service manager, reloaded, and watched.

mod metrics;
mod reload;
mod unit;

use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use crate::common::{skip_loudly, target_directory};

fn project_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
}

/// A program that `make test` installs or unpacks.
fn tool(name: &str) -> Option<Command> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path).chain([target_directory().join("prometheus/usr/bin")]);
    let found = directories.map(|it| it.join(name)).find(|it| it.is_file());
    if found.is_none() {
        skip_loudly(&format!("{name} is not installed, and make test would install it"));
    }
    found.map(Command::new)
}

/// Both streams of a command that must succeed.
#[track_caller]
fn said(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{command:?}: {said}");
    said
}

/// Ends when it is dropped.
struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}
