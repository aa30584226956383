//! The command line: one file per group of verbs.

use std::process::ExitCode;

/// Runs the `torpor` command with the process's arguments.
pub fn main() -> ExitCode {
    ExitCode::FAILURE
}
