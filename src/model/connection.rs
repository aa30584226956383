//! An entry of a VM's log of connections.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::units::Size;
use super::{Timestamp, word_enum};

word_enum! {
    ConnectionOutcome {
        Allowed = "allowed",
        Refused = "refused",
        /// It was allowed, and the server could not be reached.
        Failed = "failed",
    }
}

/// A connection that a guest asked for.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LoggedConnection {
    /// The name or address that the guest gave.
    pub host: String,
    pub port: u16,
    pub outcome: ConnectionOutcome,
    /// Why it was refused, or why it failed.
    pub reason: Option<String>,
    pub at: Timestamp,
    /// Absent while it is open.
    pub ended_at: Option<Timestamp>,
    /// The bytes that went to the server.
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

impl LoggedConnection {
    /// How it went, in a few words.
    pub fn summary(&self) -> String {
        if let Some(reason) = &self.reason {
            return format!("{}, {reason}", self.outcome);
        }
        let state = if self.ended_at.is_none() { "open" } else { self.outcome.as_str() };
        format!("{state}, sent {}, received {}", Size(self.sent_bytes), Size(self.received_bytes))
    }
}
