//! What the home takes on disk, and how to make it take less.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DiskReport {
    /// The whole home, as `du` counts it.
    pub home_bytes: u64,
    /// What can still be written to the home's filesystem.
    pub free_bytes: u64,
    /// They add up to `home_bytes`. The largest comes first.
    pub parts: Vec<DiskPart>,
    /// What would free the most, in that order.
    pub savings: Vec<Saving>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DiskPart {
    pub name: String,
    pub bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Saving {
    /// An estimate, because chunks that snapshots share are freed only with the last of them.
    pub bytes: u64,
    /// What would be given up.
    pub what: String,
    pub command: String,
}
