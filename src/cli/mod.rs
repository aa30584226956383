//! The command line: one file per group of verbs.
//!
//! A verb is a struct of arguments that implements [`Verb`], and one line in the list below.

mod actions;
mod adopt;
mod approvals;
mod audit;
mod bench;
mod checks;
#[cfg(feature = "kubernetes")]
mod cluster;
mod commands;
mod completions;
mod context;
mod copy;
mod demo;
mod exec;
mod follow;
mod history;
mod ids;
mod image;
mod inspect;
mod invocation;
mod lifecycle;
mod man;
mod mcp;
mod metering;
mod orchestrator;
mod output;
mod processes;
mod progress;
mod race;
mod relay;
mod repair;
mod replay;
mod retention;
mod review;
mod settings;
mod setup;
mod snapshots;
mod ssh;
mod stdin;
mod table;
mod targets;
mod token;
mod transfer;
mod upload;
mod usage;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};

use self::invocation::Invocation;
use crate::host::contexts;
use crate::host::settings::Settings;
use crate::model::{Context, Error, ErrorKind, LOCAL_CONTEXT, Result};

macro_rules! verbs {
    ($($(#[$condition:meta])? $group:ident::$verb:ident,)+) => {
        #[derive(Subcommand)]
        enum AnyVerb {
            $($(#[$condition])? $verb($group::$verb),)+
        }

        impl AnyVerb {
            fn start(self, globals: &Globals) -> ExitCode {
                match self {
                    $($(#[$condition])? Self::$verb(verb) => verb.start(globals),)+
                }
            }
        }
    };
}

// In the order of `--help`.
verbs! {
    demo::Demo,
    lifecycle::Create,
    inspect::Ls,
    inspect::Show,
    inspect::Logs,
    processes::Top,
    processes::Kill,
    history::Events,
    history::Graphs,
    exec::Exec,
    exec::Shell,
    commands::Commands,
    commands::Attach,
    copy::Cp,
    ssh::Ssh,
    ssh::SshConfig,
    lifecycle::Hibernate,
    lifecycle::Restore,
    checks::Recheck,
    checks::Unblock,
    lifecycle::Fork,
    race::Race,
    lifecycle::Reboot,
    settings::Set,
    settings::Rename,
    settings::Hold,
    settings::Release,
    retention::Rm,
    retention::Retain,
    retention::Retention,
    retention::Recover,
    snapshots::Snapshot,
    snapshots::Snapshots,
    snapshots::Prune,
    snapshots::Verify,
    repair::Repair,
    adopt::Adopt,
    metering::Usage,
    replay::Replay,
    actions::Classify,
    actions::Act,
    actions::RestoreWorkspace,
    actions::Actions,
    actions::Action,
    approvals::Approve,
    approvals::Deny,
    approvals::Amend,
    approvals::Cancel,
    approvals::Compensate,
    approvals::Renew,
    audit::Audit,
    mcp::Mcp,
    token::Token,
    context::Context,
    image::Image,
    setup::Setup,
    setup::Doctor,
    bench::Bench,
    orchestrator::Serve,
    orchestrator::Status,
    orchestrator::Reload,
    orchestrator::Stop,
    #[cfg(feature = "kubernetes")]
    cluster::Cluster,
    completions::Completions,
    man::Man,
    relay::Relay,
}

const FAILED: u8 = 1;
const WRONG_USAGE: u8 = 2;
/// Torpor's own failure, in a verb whose other statuses belong to the guest.
const OWN_FAILURE: u8 = 125;

/// Hibernate, wake and fork the microVMs that AI agents live in
///
/// With no verb, torpor opens the console.
#[derive(Parser)]
#[command(name = "torpor", bin_name = "torpor", version, max_term_width = 110)]
#[command(subcommand_value_name = "VERB", subcommand_help_heading = "Verbs")]
#[command(after_help = "Examples:
  torpor create coder                Boot a VM
  torpor hibernate coder             Put it to sleep, with its processes intact
  torpor exec coder -- uptime        Wake it and run a command
  torpor fork coder --count 3        Make three copies of it as it is now

A VM is NAME, NAMESPACE/NAME or its id. Exit status: 0 done, 1 failed, 2 wrong usage.")]
struct Cli {
    #[command(subcommand)]
    verb: Option<AnyVerb>,
    #[command(flatten)]
    console: Console,
    #[command(flatten)]
    globals: Globals,
}

/// `torpor exec` alone. A wake waits for its parsing, and declaring every other verb takes a millisecond.
#[derive(Parser)]
struct OnlyExec {
    #[command(flatten)]
    verb: exec::Exec,
    #[command(flatten)]
    globals: Globals,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
struct Globals {
    /// Read this file in place of config.toml
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Use this context: its name, its URL, or local
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Args, Default, PartialEq)]
struct Console {
    /// Open a console that can change nothing
    #[arg(long)]
    read_only: bool,
    /// The console's theme: a name or a file
    #[arg(long)]
    theme: Option<String>,
}

impl Verb for Console {
    const IS_MULTI_THREADED: bool = true;

    async fn run(self, call: &Invocation) -> Result<ExitCode> {
        let options = crate::tui::Options { read_only: self.read_only, theme: self.theme };
        crate::tui::run(call.settings.clone(), options).await.map(|()| ExitCode::SUCCESS)
    }
}

trait Verb: Sized {
    /// Worker threads take time to start, so only a verb that hosts an orchestrator asks for them.
    const IS_MULTI_THREADED: bool = false;
    const PASSES_GUEST_STATUS: bool = false;
    /// It acts on the configuration itself, and not only through an orchestrator.
    const NEEDS_CONFIG: bool = false;

    /// It acts on this machine, whichever context is the current one.
    const IS_LOCAL: bool = false;

    /// An error of the kind `Invalid` counts as wrong usage.
    async fn run(self, call: &Invocation) -> Result<ExitCode>;

    fn start(self, globals: &Globals) -> ExitCode {
        let fail = |error: Error, status| {
            output::note(error.report());
            ExitCode::from(if Self::PASSES_GUEST_STATUS { OWN_FAILURE } else { status })
        };
        // A slip in the file must not lock anyone out of a fleet that still runs on the former one.
        let or_running = |error: Error| {
            let may_do_without = !Self::NEEDS_CONFIG && globals.config.is_none();
            let running = if may_do_without { Settings::of_running_orchestrator() } else { None };
            running.inspect(|_| output::warn(&error.message)).ok_or(error)
        };
        let prepared = Settings::load(globals.config.as_deref())
            .or_else(or_running)
            .and_then(|settings| with_context(settings, globals.context.as_deref(), Self::IS_LOCAL))
            .and_then(|settings| Ok((settings, runtime(Self::IS_MULTI_THREADED)?)));
        let (settings, runtime) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => return fail(error, FAILED),
        };
        let outcome = runtime.block_on(self.run(&Invocation { settings, json: globals.json }));
        // A write to a stalled pipe must not hold up the exit.
        runtime.shutdown_background();
        outcome.unwrap_or_else(|error| match error.kind {
            ErrorKind::Invalid => fail(error, WRONG_USAGE),
            _ => fail(error, FAILED),
        })
    }
}

fn with_context(settings: Settings, flag: Option<&str>, is_local: bool) -> Result<Settings> {
    if !is_local {
        return Ok(Settings { context: contexts::choose(&settings, flag)?, ..settings });
    }
    match flag {
        None | Some(LOCAL_CONTEXT) => Ok(settings),
        Some(_) => {
            Err(Error::invalid("this verb acts on the machine that it runs on, so it takes no other context"))
        }
    }
}

fn runtime(is_multi_threaded: bool) -> Result<tokio::runtime::Runtime> {
    let mut builder = if is_multi_threaded {
        tokio::runtime::Builder::new_multi_thread()
    } else {
        tokio::runtime::Builder::new_current_thread()
    };
    builder.enable_all().build().context("cannot start")
}

fn succeeded_if(ok: bool) -> ExitCode {
    if ok { ExitCode::SUCCESS } else { ExitCode::from(FAILED) }
}

/// Runs the `torpor` command with the process's arguments.
pub fn main() -> ExitCode {
    if let Some(served) =
        crate::runtime::run_pager_if_asked().or_else(crate::runtime::run_log_trimmer_if_asked)
    {
        return succeeded_if(served);
    }
    crate::host::heap::keep_lean();
    if std::env::args_os().nth(1).is_some_and(|verb| verb == "exec")
        && let Ok(OnlyExec { verb, globals }) = OnlyExec::try_parse_from(std::env::args_os().skip(1))
    {
        return verb.start(&globals);
    }
    match Cli::try_parse() {
        Ok(Cli { verb: None, console, globals }) => console.start(&globals),
        Ok(Cli { verb: Some(verb), console, globals }) if console == Console::default() => {
            verb.start(&globals)
        }
        // Ignoring `--read-only` would let a verb change what its user meant to protect.
        Ok(_) => usage::refuse(Error::invalid("--read-only and --theme apply to the console, not to a verb")),
        Err(error) => usage::report(&error),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_arguments_are_declared_consistently() {
        super::Cli::command().debug_assert();
        super::OnlyExec::command().debug_assert();
    }
}
