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
mod rule;
mod salvage;
mod shell;
mod sql;
#[cfg(test)]
mod tests;
mod verbs;
mod words;
mod wrappers;

pub use policy::Policy;

use crate::model::{Context, Error, Name, Result, Risk};
use judge::Judge;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Verdict {
    pub risk: Risk,
    /// One sentence that names the part responsible, escaped and redacted.
    pub reason: String,
    /// Files that the command names as code or as input to run. A relative path starts where the command does.
    pub scripts: Vec<String>,
    /// What to dry-run in the command's place.
    pub preview: Option<Vec<String>>,
    /// The most that the tier or any matching rule asks for.
    pub approvers: u8,
    /// `host:port` pairs to open for the action once it is approved.
    pub egress: Vec<String>,
    pub credentials: Vec<String>,
}

/// What is really executed: one argument that is not a plain word is a shell line, and anything else is exact.
pub fn argv(command: &[String]) -> Vec<String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:,+@".contains(c);
    match command {
        [line] if !line.chars().all(is_plain) => vec!["sh".into(), "-c".into(), line.clone()],
        exact => exact.to_vec(),
    }
}

impl Policy {
    /// Fails only for an empty command, or one past the limits of size and nesting.
    pub fn classify(&self, namespace: &Name, command: &[String]) -> Result<Verdict> {
        limits::check_size(command)?;
        let rate = || Judge::new(self, self.profile(namespace)).rate(command);
        // The parsers recurse, and the caller's stack may be small or half spent.
        let outcome = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name("classify".into()).stack_size(limits::STACK);
            thread.spawn_scoped(scope, rate).map(|thread| thread.join())
        });
        let outcome = outcome.context("cannot classify the command")?;
        let mut verdict =
            outcome.map_err(|_| Error::failed("cannot classify the command: a rule failed"))??;
        verdict.approvers = verdict.approvers.max(self.terms(namespace, verdict.risk).approvers);
        Ok(verdict)
    }
}
