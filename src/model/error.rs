//! The one error type: what failed and why, what is safe, and what to do.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{text, word_enum};

pub type Result<T, E = Error> = std::result::Result<T, E>;

word_enum! {
    ErrorKind {
        /// The request is malformed, whatever state the fleet is in.
        Invalid = "invalid",
        NotFound = "not_found",
        /// The request does not fit the present state, or a name is taken.
        Conflict = "conflict",
        /// The token is not a valid one.
        Unauthenticated = "unauthenticated",
        Forbidden = "forbidden",
        /// The caller sends requests too fast. This one was not looked at.
        Throttled = "throttled",
        /// Memory, disk or a quota is used up.
        Exhausted = "exhausted",
        /// Stored data does not match its checksum, or is missing.
        Damaged = "damaged",
        /// The orchestrator, a VMM or a guest cannot be reached.
        Unavailable = "unavailable",
        Failed = "failed",
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Error {
    pub kind: ErrorKind,
    /// What failed and why, on one line.
    pub message: String,
    /// What is still safe.
    pub safe: Option<String>,
    /// What to try.
    pub hint: Option<String>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), safe: None, hint: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    pub fn conflict(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    pub fn exhausted(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Exhausted, message)
    }

    pub fn damaged(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Damaged, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    /// The refusal of a VM that failed a wake check.
    pub fn blocked(vm: &super::FullName, reason: &str) -> Self {
        Self::conflict(format!("{vm} takes no work: {reason}"))
            .safe("it is awake, and nothing was lost")
            .hint(format!("torpor shell {vm} to look, torpor recheck {vm} to retry, or torpor unblock {vm}"))
    }

    /// Puts what was being done in front of the cause.
    pub fn context(mut self, doing: impl fmt::Display) -> Self {
        self.message = format!("{doing}: {}", self.message);
        self
    }

    pub fn safe(mut self, safe: impl Into<String>) -> Self {
        self.safe = Some(safe.into());
        self
    }

    /// Says what to try, unless a layer nearer the cause already did.
    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hint.get_or_insert_with(|| hint.into());
        self
    }

    /// The lines that an operator reads, safe to write to a terminal.
    pub fn report(&self) -> String {
        let mut report = format!("error: {}", text::escape(&self.message));
        if let Some(safe) = &self.safe {
            report += &format!("\n  {}", text::escape(safe));
        }
        if let Some(hint) = &self.hint {
            report += &format!("\n  try: {}", text::escape(hint));
        }
        report
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<tokio::task::JoinError> for Error {
    fn from(panic: tokio::task::JoinError) -> Self {
        Self::failed(panic.to_string())
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        use std::io::ErrorKind::{QuotaExceeded, StorageFull};
        match error.kind() {
            StorageFull | QuotaExceeded => Self::exhausted(error.to_string()),
            _ => Self::failed(error.to_string()),
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::failed(error.to_string())
    }
}

/// Names the step that a failure belongs to.
pub trait Context<T> {
    fn context(self, doing: &str) -> Result<T>;
    fn with_context(self, doing: impl FnOnce() -> String) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context(self, doing: &str) -> Result<T> {
        self.map_err(|error| error.into().context(doing))
    }

    fn with_context(self, doing: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|error| error.into().context(doing()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_says_what_failed_what_is_safe_and_what_to_do() {
        let error = Error::exhausted("the disk is \x1b[2Jfull")
            .hint("free some space")
            .context("cannot hibernate a")
            .safe("a is still running")
            .hint("a vaguer hint");
        assert_eq!(
            error.report(),
            "error: cannot hibernate a: the disk is \\x1b[2Jfull\n  a is still running\n  try: free some space"
        );
    }
}
