//! The verb that shows Torpor at work.

use std::process::ExitCode;

use clap::Args;

use super::{Invocation, Verb};
use crate::model::Result;
use crate::tui::{self, Options, Pace};

/// Watch real guests sleep, wake, fork and ask for approval
///
/// It opens the console over a throwaway fleet, with captions. Every key works. Your own fleet is not
/// touched, and nothing is left when you quit.
#[derive(Args)]
#[command(after_help = "Examples:
  torpor demo
  torpor demo --step --theme light    For a talk: the right arrow goes on")]
pub struct Demo {
    /// Wait for the right arrow after each step
    #[arg(long)]
    step: bool,
    /// The console's theme: a name or a file
    #[arg(long)]
    theme: Option<String>,
}

impl Verb for Demo {
    const IS_LOCAL: bool = true;
    const IS_MULTI_THREADED: bool = true;

    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let options = Options { theme: self.theme, ..Options::default() };
        let pace = if self.step { Pace::ByKey } else { Pace::ByItself };
        tui::run_demo(call.settings.clone(), options, pace).await.map(|()| ExitCode::SUCCESS)
    }
}
