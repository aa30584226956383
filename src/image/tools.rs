//! The host's programs that this layer runs.

use std::process::{Command, Output, Stdio};

use crate::host;
use crate::host::packages::{Package, install_hint};
use crate::model::{Context, Error, Result, text};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MissingTool {
    pub program: &'static str,
    pub package: Package,
    pub purpose: &'static str,
}

const DISK_TOOLS: [MissingTool; 3] = [
    MissingTool { program: "mke2fs", package: Package::E2fsprogs, purpose: "make a VM's disk" },
    MissingTool {
        program: "e2fsck",
        package: Package::E2fsprogs,
        purpose: "check a VM's disk before it grows",
    },
    MissingTool { program: "resize2fs", package: Package::E2fsprogs, purpose: "grow a VM's disk" },
];

/// The programs that every host needs and this one lacks. apt is not among them, because
/// `setup_from` works without it; `can_download` says whether apt is there.
pub fn missing_tools() -> Vec<MissingTool> {
    DISK_TOOLS.into_iter().filter(|tool| host::find_program(tool.program).is_none()).collect()
}

pub fn command(program: &str) -> Result<Command> {
    let path = host::find_program(program).ok_or_else(|| {
        let hint = match DISK_TOOLS.iter().find(|tool| tool.program == program) {
            Some(tool) => install_hint(tool.package),
            None => format!("install {program}"),
        };
        Error::unavailable(format!("{program} is not installed")).hint(hint)
    })?;
    let mut command = Command::new(path);
    command.env("LC_ALL", "C").stdin(Stdio::null());
    Ok(command)
}

/// Runs a program and returns what it wrote, whether or not it succeeded.
pub fn attempt(command: &mut Command) -> Result<Output> {
    command.output().with_context(|| format!("cannot run {}", command.get_program().display()))
}

/// Runs a program that must succeed, and returns its standard output.
pub fn run(command: &mut Command) -> Result<String> {
    let output = attempt(command)?;
    if !output.status.success() {
        return Err(failure(command, &output));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub fn failure(command: &Command, output: &Output) -> Error {
    let message =
        String::from_utf8_lossy(if output.stderr.is_empty() { &output.stdout } else { &output.stderr });
    let message = message.split_whitespace().collect::<Vec<_>>().join(" ");
    let program = command.get_program().display();
    Error::failed(format!("{program} failed ({}): {}", output.status, text::shorten(&message, 400)))
}
