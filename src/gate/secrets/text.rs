//! The two kinds of text: what was really given, and what may be kept.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What stands in a secret's place.
pub const HIDDEN: &str = "[redacted]";

/// Text that may hold a secret. It has no `Display`, so it cannot slip into a message, and it is stored
/// only while it can still run.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Exact(String);

impl Exact {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    /// Returns the exact text, for rating it, running it, or showing it to a decider.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Exact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Exact({} bytes)", self.0.len())
    }
}

/// Text from which secrets have been removed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Redacted {
    pub(super) text: String,
    pub(super) hidden_bytes: u64,
}

impl Redacted {
    /// Accepts text as it is. Use it for Torpor's own words, and for text that was redacted before it was stored.
    pub fn trusted(text: impl Into<String>) -> Self {
        Self { text: text.into(), hidden_bytes: 0 }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn hidden_bytes(&self) -> u64 {
        self.hidden_bytes
    }

    pub fn with_hidden_bytes(self, hidden_bytes: u64) -> Self {
        Self { hidden_bytes, ..self }
    }

    /// Drops this many bytes from the start.
    pub fn without_start(mut self, bytes: usize) -> Self {
        self.text.drain(..self.text.ceil_char_boundary(bytes));
        self
    }

    /// Keeps about `limit` bytes, and returns them with how many were cut. The cut is in the middle, so
    /// that padding cannot push the end of a command out of sight.
    pub fn bounded(&self, limit: usize) -> (String, u64) {
        if self.text.len() <= limit {
            return (self.text.clone(), 0);
        }
        let head = self.text.floor_char_boundary(limit * 2 / 3);
        let tail = self.text.ceil_char_boundary(self.text.len() - limit / 3);
        let cut = tail - head;
        (format!("{}[{cut} bytes cut]{}", &self.text[..head], &self.text[tail..]), cut as u64)
    }
}

impl From<Redacted> for String {
    fn from(redacted: Redacted) -> Self {
        redacted.text
    }
}

impl fmt::Display for Redacted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}
