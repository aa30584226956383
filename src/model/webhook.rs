//! What webhook receivers can be told, and how they are configured.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Name, Timestamp, word_enum};

word_enum! {
    Topic {
        SnapshotCreated = "snapshot.created",
        SnapshotRestored = "snapshot.restored",
        ApprovalNeeded = "approval.needed",
        ApprovalDecided = "approval.decided",
        ExpiryNear = "expiry.near",
    }
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WebhookConfig {
    pub url: String,
    /// `whsec_` and the key in Base64.
    pub secret: Option<String>,
    /// A file with the secret, for a configuration that others may read.
    pub secret_file: Option<PathBuf>,
    /// The events to send, or absent for all. `namespaces` works the same way.
    pub events: Option<Vec<Topic>>,
    pub namespaces: Option<Vec<Name>>,
}

impl WebhookConfig {
    pub fn wants(&self, topic: Topic, namespace: &Name) -> bool {
        self.events.as_ref().is_none_or(|topics| topics.contains(&topic))
            && self.namespaces.as_ref().is_none_or(|names| names.contains(namespace))
    }
}

/// Shows no field, because the URL can be as secret as the key.
impl fmt::Debug for WebhookConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WebhookConfig").finish_non_exhaustive()
    }
}

/// One message on its way to one receiver.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Delivery {
    /// The id stays the same in every attempt, so that a receiver can drop a repeat.
    pub id: String,
    pub body: String,
    pub created_at: Timestamp,
    pub attempts: u32,
    /// When to try next.
    pub due: Timestamp,
}
