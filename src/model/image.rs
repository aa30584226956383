//! Root filesystems, as they are listed.

use serde::{Deserialize, Serialize};

use super::{Name, Timestamp};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageInfo {
    pub name: Name,
    /// The only namespace that can use it. A shared image has none.
    #[serde(default)]
    pub namespace: Option<Name>,
    /// The BLAKE3 digest of the squashfs file. The default image has none until it is built.
    pub digest: Option<String>,
    pub bytes: u64,
    /// What it was imported from. The default image has no source and no time.
    pub source: Option<String>,
    pub imported_at: Option<Timestamp>,
    #[serde(flatten)]
    pub config: ImageConfig,
}

/// How commands run in an image: its `ENV`, `WORKDIR` and `USER`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ImageConfig {
    /// Each entry is `KEY=VALUE`.
    pub env: Vec<String>,
    pub workdir: Option<String>,
    pub user: Option<String>,
}
