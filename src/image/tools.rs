//! The host's programs that this layer runs.

use std::process::{Command, Output, Stdio};

use crate::host;
use crate::model::{Context, Error, Result, text};

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
pub struct MissingTool {
    pub program: &'static str,
    pub package: &'static str,
    pub purpose: &'static str,
}

const DISK_TOOLS: [MissingTool; 3] = [
    MissingTool { program: "mke2fs", package: "e2fsprogs", purpose: "make a VM's disk" },
    MissingTool { program: "e2fsck", package: "e2fsprogs", purpose: "check a VM's disk before it grows" },
    MissingTool { program: "resize2fs", package: "e2fsprogs", purpose: "grow a VM's disk" },
];

/// apt is not among them: `setup_from` does without it, and `can_download` says whether it must.
pub fn missing_tools() -> Vec<MissingTool> {
    DISK_TOOLS.into_iter().filter(|it| host::find_program(it.program).is_none()).collect()
}

pub fn command(program: &str) -> Result<Command> {
    let path = host::find_program(program).ok_or_else(|| {
        let tool = DISK_TOOLS.iter().find(|it| it.program == program);
        Error::unavailable(format!("{program} is not installed"))
            .hint(format!("install {}", tool.map_or(program, |it| it.package)))
    })?;
    let mut command = Command::new(path);
    command.env("LC_ALL", "C").stdin(Stdio::null());
    Ok(command)
}

/// What a program wrote, however it ended.
pub fn attempt(command: &mut Command) -> Result<Output> {
    command.output().with_context(|| format!("cannot run {}", command.get_program().display()))
}

/// The standard output of a program that must succeed.
pub fn run(command: &mut Command) -> Result<String> {
    let output = attempt(command)?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        false => Err(failure(command, &output)),
    }
}

pub fn failure(command: &Command, output: &Output) -> Error {
    let said =
        String::from_utf8_lossy(if output.stderr.is_empty() { &output.stdout } else { &output.stderr });
    let said = said.split_whitespace().collect::<Vec<_>>().join(" ");
    let program = command.get_program().display();
    Error::failed(format!("{program} failed ({}): {}", output.status, text::shorten(&said, 400)))
}
