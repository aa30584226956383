//! The machine that a guest was booted on, and the host on which a snapshot of it was taken.
//!
//! A snapshot loads only into the machine that it was taken from, so a VM keeps its machine until it
//! is rebooted. A field that is added later needs a default which describes the machines made before it.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::artifacts::Artifact;
use crate::host::digest::Digest;
use crate::model::{Accelerator, Backend, Error, Mount, Name, Needs, Result, text};

/// What a guest was booted on.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MachineSpec {
    /// Names the machine's devices:
    ///
    /// 1. A read-only base image, a writable disk, a serial console and a channel to the guest's agent.
    /// 2. The same. Where the backend can hide them, the processor lacks the host's performance counters
    ///    and nested virtualisation.
    /// 3. The same, and then a read-only disk for each mount. A machine without mounts stays at version 2,
    ///    so that an earlier Torpor can still wake it.
    #[serde(default = "first_version", skip_serializing_if = "is_first_version")]
    pub version: u32,
    /// It is text so that a record from any other kind of host can be read, and then refused by name.
    #[serde(default = "first_architecture", skip_serializing_if = "is_first_architecture")]
    pub architecture: Cow<'static, str>,
    pub backend: Backend,
    pub accelerator: Accelerator,
    /// The VMM binary, where the home keeps it.
    pub vmm: Option<Digest>,
    pub base_image: Digest,
    /// The base image's name, if a reboot chose it. Otherwise it is the image that the VM was created from.
    /// The name is kept here so that a rollback brings it back with the image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<Name>,
    /// In the order of their disks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<MountedImage>,
    /// What the backend reads in place of the images, if it cannot read those.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root_filesystem: Option<Digest>,
    pub guest_kernel: String,
    pub memory_bytes: u64,
    pub cpus: u8,
    pub disk_bytes: u64,
}

/// A mount, with the contents that its image had when the guest was booted.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MountedImage {
    pub mount: Mount,
    pub digest: Digest,
}

fn first_version() -> u32 {
    1
}

fn is_first_version(version: &u32) -> bool {
    *version == first_version()
}

fn first_architecture() -> Cow<'static, str> {
    Cow::Borrowed("x86_64")
}

fn is_first_architecture(architecture: &str) -> bool {
    architecture == first_architecture()
}

impl MachineSpec {
    /// The version of new machines without mounts.
    pub const VERSION: u32 = 2;
    /// The version of those with mounts, and the latest that this Torpor can build.
    pub const VERSION_WITH_MOUNTS: u32 = 3;
    /// The architecture of new machines, and the only one that this Torpor can run.
    pub const ARCHITECTURE: &str = std::env::consts::ARCH;

    /// Refuses a machine that a later Torpor or another kind of host made.
    pub fn check_supported(&self) -> Result<()> {
        if self.version > Self::VERSION_WITH_MOUNTS {
            let message = format!(
                "its machine is of version {}, and this Torpor builds up to version {}",
                self.version,
                Self::VERSION_WITH_MOUNTS
            );
            return Err(Error::conflict(message).hint("upgrade Torpor"));
        }
        if self.architecture != Self::ARCHITECTURE {
            let needed = text::quote(&self.architecture);
            let message =
                format!("its machine's architecture is {needed}, and this host's is {}", Self::ARCHITECTURE);
            return Err(Error::conflict(message).hint("a host of that architecture"));
        }
        Ok(())
    }

    pub fn image_name<'a>(&'a self, created_from: &'a Name) -> &'a Name {
        self.image.as_ref().unwrap_or(created_from)
    }

    /// The name and the digest of each image that the machine uses.
    pub fn images<'a>(&'a self, created_from: &'a Name) -> impl Iterator<Item = (&'a Name, Digest)> {
        let mounted = self.mounts.iter().map(|mounted| (&mounted.mount.image, mounted.digest));
        std::iter::once((self.image_name(created_from), self.base_image)).chain(mounted)
    }

    /// The files that the home must keep for as long as it has a snapshot of this machine.
    pub fn artifacts(&self) -> impl Iterator<Item = Artifact> + use<> {
        let mounted = Vec::from_iter(self.mounts.iter().map(|mounted| Artifact::BaseImage(mounted.digest)));
        let root = self.root_filesystem.map(Artifact::RootFilesystem);
        std::iter::once(Artifact::BaseImage(self.base_image))
            .chain(mounted)
            .chain(root)
            .chain(self.vmm_artifact())
    }

    pub fn vmm_artifact(&self) -> Option<Artifact> {
        self.vmm.map(|digest| Artifact::Vmm(self.backend, digest))
    }
}

/// Where a snapshot was taken.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Origin {
    pub hardware: MachineSpec,
    pub vmm_version: String,
    pub cpu_vendor: String,
    pub cpu_model: String,
    /// Empty under emulation, which hides the host's processor.
    pub cpu_features: String,
    pub host_kernel: String,
}

impl Origin {
    /// For a snapshot of files alone, which needs nothing of the host that took it.
    pub fn without_host(hardware: MachineSpec) -> Self {
        Self {
            hardware,
            vmm_version: String::new(),
            cpu_vendor: String::new(),
            cpu_model: String::new(),
            cpu_features: String::new(),
            host_kernel: String::new(),
        }
    }

    pub fn needs(&self) -> Needs {
        Needs {
            backend: self.hardware.backend,
            accelerator: self.hardware.accelerator,
            vmm_version: self.vmm_version.clone(),
            vmm_digest: self.hardware.vmm.map(String::from),
            cpu_vendor: self.cpu_vendor.clone(),
            cpu_model: self.cpu_model.clone(),
            cpu_features: self.cpu_features.split_whitespace().map(String::from).collect(),
            host_kernel: self.host_kernel.clone(),
            guest_kernel: self.hardware.guest_kernel.clone(),
            base_image: self.hardware.base_image.into(),
            memory_bytes: self.hardware.memory_bytes,
            cpus: self.hardware.cpus,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn released_json() -> Value {
        json!({
            "backend": Backend::ALL[0], "accelerator": Accelerator::ALL[0], "vmm": null,
            "base_image": Digest::of(b""), "guest_kernel": "6.1", "memory_bytes": 1, "cpus": 1, "disk_bytes": 1,
        })
    }

    #[test]
    fn a_machine_from_before_versions_is_supported_and_is_written_back_unchanged() {
        let spec: MachineSpec = serde_json::from_value(released_json()).unwrap();
        assert_eq!((spec.version, spec.check_supported()), (1, Ok(())));
        assert_eq!(serde_json::to_value(spec).unwrap(), released_json());
    }

    #[test]
    fn a_later_version_or_another_architecture_is_read_and_refused_by_name() {
        for (field, value, named) in
            [("version", json!(99), "version 99"), ("architecture", json!("riscv64"), "riscv64")]
        {
            let mut stored = released_json();
            stored[field] = value;
            let spec: MachineSpec = serde_json::from_value(stored).unwrap();
            assert!(spec.check_supported().unwrap_err().message.contains(named));
        }
    }
}
