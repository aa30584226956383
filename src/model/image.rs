//! Root filesystems as they are listed, and the request that makes one from a VM.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::units::Size;
use super::{Name, Timestamp};

/// Where an imported image holds its `ImageConfig`, for the guest's agent to read.
pub const IMAGE_CONFIG_FILE: &str = "/.torpor/image.json";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ImageConfig {
    /// Each entry is `KEY=VALUE`.
    pub env: Vec<String>,
    pub workdir: Option<String>,
    pub user: Option<String>,
}

/// Makes an image of a VM's files and variables.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CommitRequest {
    /// What to call the image.
    pub name: Name,
    /// Replace the image of this name.
    #[serde(default)]
    pub replace: bool,
    /// Let every namespace use it, and not only the VM's. That takes an operator of all namespaces.
    #[serde(default)]
    pub share: bool,
    /// The limit on the size of its files together, by default 64 GiB.
    pub max_size: Option<Size>,
}

/// Makes an image that every namespace can use, from the request's body or from a registry.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImageImport {
    /// What to call the image.
    pub name: Name,
    /// A registry reference, which the host pulls with its own credentials. Without one, the body is an archive.
    pub reference: Option<String>,
    /// Which image to take from an archive that holds several.
    pub tag: Option<String>,
    /// Replace the image of this name.
    #[serde(default)]
    pub replace: bool,
    /// The limit on the size of its layers together, by default 64 GiB.
    pub max_size: Option<Size>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ImportedImage {
    pub image: ImageInfo,
    /// What was left out.
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ImageList {
    pub images: Vec<ImageInfo>,
    /// One for each image whose record cannot be read.
    pub problems: Vec<super::Error>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RemovedImage {
    pub name: Name,
    /// Absent if it was shared.
    pub namespace: Option<Name>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ShareRequest {
    /// Replace the shared image of this name.
    pub replace: bool,
}
