//! Rates a command by the worst thing it can do. Nothing here runs a command or reads a file.
//!
//! The code knows the shape of shells, wrappers, SQL and HTTP. What each program does is data, in
//! `assets/policy`. Every part of a command adds findings and none removes one, so the worst stands.

mod args;
mod code;
mod command;
mod http;
mod judge;
mod limits;
mod paths;
mod policy;
mod processes;
mod request_rule;
mod rule;
mod salvage;
mod shell;
mod sql;
mod targets;
#[cfg(test)]
mod tests;
mod verbs;
mod words;
mod wrappers;

pub use paths::resolve;
pub use policy::Policy;

use crate::gate::subject::is_shell_line;
use crate::model::{Context, Error, Name, Result, Risk};
use judge::{Judge, Stream};

/// What is known about the place where a command will run.
pub struct Surroundings<'a> {
    pub namespace: &'a Name,
    /// Where the command starts, as an absolute and normalised path.
    pub directory: &'a str,
    /// What `~` stands for.
    pub home: &'a str,
    /// Loopback ports of the guest that lead to a server outside it.
    pub forwarded_ports: &'a [u16],
    /// Whether any egress rule lets the guest connect to the outside.
    pub has_egress: bool,
    pub stdin: Stdin<'a>,
    /// Redacts a part of the command before a reason quotes it.
    pub hide: &'a (dyn Fn(&str) -> String + Sync),
}

/// What a command is given on its standard input.
#[derive(Clone, Copy)]
pub enum Stdin<'a> {
    Empty,
    Text(&'a str),
    /// The input is too long to rate, or is not text.
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Verdict {
    pub risk: Risk,
    /// One sentence that names the part responsible, escaped and redacted.
    pub reason: String,
    /// Files that the command names as code or as input to run, as absolute paths.
    pub scripts: Vec<String>,
    /// The distinct names of the programs that the command would look up on the guest's `PATH`.
    pub programs: Vec<String>,
    /// Whether the command may change something in the guest that a workspace checkpoint cannot undo.
    pub needs_full_snapshot: bool,
    /// What to dry-run in the command's place.
    pub preview: Option<Vec<String>>,
    /// The most approvers that the tier or any matching rule asks for.
    pub approvers: u8,
    /// `host:port` pairs to open for the action once it is approved.
    pub egress: Vec<String>,
    pub credentials: Vec<String>,
}

impl Verdict {
    /// The verdict on something that is no command, and so names no code and is granted nothing.
    pub fn given(risk: Risk, reason: String, approvers: u8) -> Self {
        Self {
            risk,
            reason,
            scripts: Vec::new(),
            programs: Vec::new(),
            needs_full_snapshot: false,
            preview: None,
            approvers,
            egress: Vec::new(),
            credentials: Vec::new(),
        }
    }
}

/// The arguments that are really executed: a shell line goes to `sh`, and anything else is exact.
pub fn argv(command: &[String]) -> Vec<String> {
    match command {
        [line] if is_shell_line(command) => vec!["sh".into(), "-c".into(), line.clone()],
        exact => exact.to_vec(),
    }
}

impl Policy {
    /// Rates a command. Fails only for an empty one, or one past the limits of size and nesting.
    pub fn classify(&self, surroundings: &Surroundings, command: &[String]) -> Result<Verdict> {
        limits::check_size(command)?;
        let rate_with = |input: Stream| Judge::new(self, surroundings).rate(command, &input);
        let rate = || match surroundings.stdin {
            Stdin::Empty => rate_with(Stream::Empty),
            Stdin::Unknown => rate_with(Stream::Unknown),
            // Input counts towards the limits at each command that may read it. Where that passes a
            // limit, it is treated like any other input that is too long to rate.
            Stdin::Text(text) => rate_with(Stream::Text(text.into())).or_else(|_| rate_with(Stream::Unknown)),
        };
        // The parsers recurse, and the caller's stack may be small or half spent.
        let outcome = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name("classify".into()).stack_size(limits::STACK);
            thread.spawn_scoped(scope, rate).map(|thread| thread.join())
        });
        let outcome = outcome.context("cannot classify the command")?;
        outcome.map_err(|_| Error::failed("cannot classify the command: a rule failed"))?
    }

    /// Rates the writing of one file. No shell sees `path`, so a `~` in it is not expanded.
    pub fn classify_write(&self, surroundings: &Surroundings, path: &str) -> Result<Verdict> {
        Judge::new(self, surroundings).rate_write(&resolve(surroundings.directory, path))
    }
}
