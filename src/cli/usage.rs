//! Reads argument values, and turns a wrong command line into one error in Torpor's form.

use std::process::ExitCode;

use clap::CommandFactory;
use clap::error::{ContextKind, ContextValue, ErrorKind};

use super::{Cli, OWN_FAILURE, WRONG_USAGE, output};
use crate::model::{Error, text};

/// The verbs that end, delete or let through something, which a guess at a slip must not lead anyone to run.
const NEVER_SUGGESTED: [&str; 13] = [
    "stop",
    "rm",
    "prune",
    "kill",
    "reboot",
    "repair",
    "hold",
    "approve",
    "deny",
    "cancel",
    "compensate",
    "unblock",
    "restore-workspace",
];

/// Prints the help or the version that was asked for, or else what is wrong.
pub fn report(error: &clap::Error) -> ExitCode {
    match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => {
            let _ = error.print();
            ExitCode::SUCCESS
        }
        _ => refuse(explain(error)),
    }
}

pub fn refuse(error: Error) -> ExitCode {
    let verb = named_verb();
    let help = verb.as_ref().map_or("torpor --help".into(), |verb| format!("torpor {verb} --help"));
    output::note(error.hint(help).report());
    ExitCode::from(if matches!(verb.as_deref(), Some("exec" | "shell")) { OWN_FAILURE } else { WRONG_USAGE })
}

/// The verb on a command line that did not parse.
fn named_verb() -> Option<String> {
    let mut words = std::env::args_os().skip(1);
    while let Some(word) = words.next() {
        if word == "--config" || word == "--context" || word == "--theme" {
            words.next();
        } else if !word.as_encoded_bytes().starts_with(b"-") {
            return Cli::command().find_subcommand(word).map(|verb| verb.get_name().to_owned());
        }
    }
    None
}

fn explain(error: &clap::Error) -> Error {
    let all = |kind| match error.get(kind) {
        Some(ContextValue::String(one)) => vec![one.clone()],
        Some(ContextValue::Strings(many)) => many.clone(),
        _ => Vec::new(),
    };
    let get = |kind| all(kind).join(", ");
    let argument = get(ContextKind::InvalidArg);
    let value = get(ContextKind::InvalidValue);
    let flag = argument.split(' ').next().filter(|word| word.starts_with("--"));
    let name = flag.unwrap_or(&argument);
    let cause = std::error::Error::source(error);
    if let Some(own) = cause.and_then(|cause| cause.downcast_ref::<Error>()) {
        return flag.map_or_else(|| own.clone(), |flag| own.clone().context(flag));
    }
    let explained = Error::invalid(match (error.kind(), cause) {
        (ErrorKind::InvalidSubcommand, _) => {
            format!("{} is not a verb", text::quote(&get(ContextKind::InvalidSubcommand)))
        }
        (ErrorKind::UnknownArgument, _) => format!("unexpected argument {}", text::quote(&argument)),
        (ErrorKind::MissingRequiredArgument, _) => format!("missing {argument}"),
        (ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand, _) => "more arguments are needed".into(),
        (ErrorKind::InvalidValue, _) if value.is_empty() => format!("{name} needs a value"),
        (ErrorKind::InvalidValue, _) => {
            format!("{} is not one of {}", text::quote(&value), get(ContextKind::ValidValue))
        }
        (ErrorKind::ValueValidation, Some(cause)) => {
            format!("{name} cannot be {}: {cause}", text::quote(&value))
        }
        _ => {
            let rendered = error.render().to_string();
            let summary = rendered.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
            text::shorten(&summary.split_whitespace().collect::<Vec<_>>().join(" "), 200).into_owned()
        }
    });
    // The likeliest suggestion comes last.
    let harmless_verb = all(ContextKind::SuggestedSubcommand)
        .into_iter()
        .rfind(|verb| !NEVER_SUGGESTED.contains(&verb.as_str()));
    match (harmless_verb, all(ContextKind::SuggestedArg).pop()) {
        (Some(verb), _) => explained.hint(format!("torpor {verb}")),
        (_, Some(flag)) => explained.hint(flag),
        _ => explained,
    }
}
