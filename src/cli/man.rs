//! The verb that writes manual pages, from the same declarations as `--help`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, Command, CommandFactory};
use clap_mangen::roff::{Roff, roman};

use super::{Cli, Invocation, Verb, output};
use crate::model::{Context, Result};

/// Write a manual page for torpor and for each verb
#[derive(Args)]
#[command(after_help = "Examples:
  torpor man ~/.local/share/man/man1 && man torpor-fork")]
pub struct Man {
    /// Where to write them
    directory: PathBuf,
}

impl Verb for Man {
    const IS_LOCAL: bool = true;

    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let mut root = Cli::command().disable_help_subcommand(true);
        root.build();
        let mut pages = Vec::new();
        let written = std::fs::create_dir_all(&self.directory)
            .and_then(|()| write_pages(&root, &self.directory, &mut pages));
        written.with_context(|| format!("cannot write to {}", self.directory.display()))?;
        call.report(&pages, |pages| format!("wrote {}", output::count(pages.len(), "page")))
    }
}

fn write_pages(command: &Command, directory: &Path, pages: &mut Vec<String>) -> std::io::Result<()> {
    let man = clap_mangen::Man::new(command.clone().after_help(None::<&str>));
    let man = man.date(" ").source(concat!("torpor ", env!("CARGO_PKG_VERSION")));
    let mut page = Vec::new();
    man.render(&mut page)?;
    // The library would run the examples together as one paragraph.
    if let Some(help) = command.get_after_help().map(ToString::to_string) {
        let mut examples = Roff::new();
        examples.control("SH", ["EXAMPLES"]).control("nf", []);
        for line in help.lines().filter(|line| *line != "Examples:") {
            examples.text([roman(line.strip_prefix("  ").unwrap_or(line))]);
        }
        examples.control("fi", []).to_writer(&mut page)?;
    }
    std::fs::write(directory.join(man.get_filename()), page)?;
    pages.push(man.get_filename());
    command
        .get_subcommands()
        .filter(|verb| !verb.is_hide_set())
        .try_for_each(|verb| write_pages(verb, directory, pages))
}
