//! The archive tier as it is configured and as clients see it.

use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::units::{Limit, Span};
use super::{FullName, Name, Timestamp, VmId};

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ArchiveConfig {
    /// `s3://BUCKET/PREFIX`, or a directory. Absent for no archive.
    pub url: Option<String>,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub access_key_id: Option<String>,
    pub secret_key_file: Option<PathBuf>,
    /// Whether to ask the cloud that this host runs in for credentials when no key is configured.
    pub instance_role: bool,
    /// The file with the secret that all objects are encrypted with.
    pub encryption_key_file: Option<PathBuf>,
    /// Whether to copy every snapshot to the archive, while keeping the local one.
    pub mirror: bool,
    /// A VM moves to the archive once it has slept this long.
    pub after: Limit,
    /// The time limit for each request to the archive.
    pub timeout: Span,
    /// How often to look for VMs that another host has adopted, and to retry what failed.
    pub poll: Span,
    /// How long this host may be silent before another takes over its VMs that have failover.
    pub lease: Span,
}

impl Default for ArchiveConfig {
    fn default() -> Self {
        Self {
            url: None,
            endpoint: None,
            region: None,
            access_key_id: None,
            secret_key_file: None,
            instance_role: false,
            encryption_key_file: None,
            mirror: false,
            after: Limit::Never,
            timeout: Span(Duration::from_secs(60)),
            poll: Span(Duration::from_secs(30)),
            lease: Span(Duration::from_secs(60)),
        }
    }
}

impl ArchiveConfig {
    pub fn is_mirroring(&self) -> bool {
        self.url.is_some() && self.mirror
    }
}

/// A VM as the archive has it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ArchivedVm {
    pub id: VmId,
    pub name: Name,
    pub namespace: Name,
    /// The name of the host that owns it.
    pub host: String,
    /// Whether this fleet owns the VM and lists it.
    pub is_here: bool,
    /// Whether the VM sleeps in the archive. Otherwise this is a copy, and the VM may have run on its
    /// host since.
    pub is_at_rest: bool,
    /// When its latest snapshot there was taken.
    pub captured_at: Timestamp,
    pub snapshots: usize,
    /// The most that an adoption fetches, including the VM's image.
    pub stored_bytes: u64,
}

impl ArchivedVm {
    pub fn full_name(&self) -> FullName {
        FullName { namespace: self.namespace.clone(), name: self.name.clone() }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AdoptRequest {
    /// The VM's name or id.
    pub vm: String,
    /// A new name, for when its own is taken here.
    pub name: Option<Name>,
    /// Take the VM although it is not at rest. What it did on its host after the copy is left behind.
    #[serde(default)]
    pub force: bool,
}
