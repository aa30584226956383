//! The verb that prints a shell's completion script.

use std::process::ExitCode;

use clap::{Args, CommandFactory};

use super::{Cli, Invocation, Verb, output};
use crate::model::Result;

/// Print a completion script for a shell
#[derive(Args)]
#[command(after_help = "Examples:
  source <(torpor completions bash)
  torpor completions fish > ~/.config/fish/completions/torpor.fish")]
pub struct Completions {
    /// The shell that will read it
    shell: clap_complete::Shell,
}

impl Verb for Completions {
    const IS_LOCAL: bool = true;

    async fn run(self, _: &Invocation) -> Result<ExitCode> {
        // The generator panics if a write fails, so it is never given a pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "torpor", &mut script);
        output::write(std::io::stdout(), &script)?;
        Ok(ExitCode::SUCCESS)
    }
}
