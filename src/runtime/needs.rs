//! What a host must have in order to restore a snapshot.

use std::path::PathBuf;

use crate::host::facts::{self, CPU};
use crate::host::settings::Settings;
use crate::image;
use crate::model::{Accelerator, Capability, Error, ErrorKind, FullName, Name, Result};
use crate::store::{Artifact, Artifacts, MachineSpec, Origin};

/// Where a snapshot of this machine would be taken.
pub fn origin_here(spec: &MachineSpec, vmm_version: &str) -> Origin {
    let is_emulated = spec.accelerator == Accelerator::Tcg;
    Origin {
        hardware: spec.clone(),
        vmm_version: vmm_version.into(),
        cpu_vendor: CPU.vendor.clone(),
        cpu_model: CPU.model.clone(),
        cpu_features: if is_emulated { String::new() } else { CPU.instruction_sets.join(" ") },
        host_kernel: facts::kernel_release(),
    }
}

pub fn check_processor(origin: &Origin, vm: &FullName) -> Result<()> {
    let Some(mismatch) = cpu_mismatch(origin, &CPU.vendor, &CPU.instruction_sets) else { return Ok(()) };
    let mut hint = format!("a host with such a processor ({})", origin.cpu_model);
    if origin.hardware.backend.has(Capability::Reboot) {
        hint += &format!(", or torpor reboot {vm} to boot its disk here, without its processes");
    }
    Err(Error::conflict(mismatch).hint(hint))
}

/// A guest that is not emulated has seen the host's processor, and may be in the middle of any instruction that it offered.
fn cpu_mismatch(origin: &Origin, vendor: &str, instruction_sets: &[String]) -> Option<String> {
    if origin.hardware.accelerator != Accelerator::Tcg && origin.cpu_vendor != vendor {
        return Some(format!(
            "its snapshot needs a {} processor and this host's is {vendor}",
            origin.cpu_vendor
        ));
    }
    let is_lacking = |needed: &&str| !instruction_sets.iter().any(|offered| offered == needed);
    let lacking: Vec<&str> = origin.cpu_features.split_whitespace().filter(is_lacking).collect();
    if lacking.is_empty() {
        return None;
    }
    Some(format!("its snapshot needs a processor with {}", lacking.join(", ")))
}

/// An artifact that is missing is copied again, if the file that it came from is still the same.
pub fn check_artifacts(
    settings: &Settings,
    artifacts: &Artifacts,
    origin: &Origin,
    namespace: &Name,
    created_from: &Name,
    installed_vmm: impl Fn() -> Result<PathBuf>,
) -> Result<()> {
    for artifact in origin.hardware.artifacts() {
        let path = artifacts.path(artifact);
        if path.exists() {
            continue;
        }
        let (source, what) = match artifact {
            Artifact::BaseImage(digest) => {
                let named = origin.hardware.images(created_from).find(|(_, used)| *used == digest);
                let name = named.map_or(created_from, |(name, _)| name);
                (image::find(settings, namespace, name).map(|image| image.path), format!("image {name}"))
            }
            Artifact::RootFilesystem(_) => {
                (Err(Error::not_found("it has no other copy")), "root filesystem".into())
            }
            Artifact::Vmm(backend, _) => (installed_vmm(), format!("{backend} {}", origin.vmm_version)),
        };
        let copied =
            source.and_then(|source| tokio::task::block_in_place(|| artifacts.keep(artifact, &source)));
        if copied.is_err() {
            let missing = format!("the {what} that it needs is missing from {}", path.display());
            return Err(Error::damaged(missing).hint("put that file back from a backup"));
        }
    }
    Ok(())
}

pub fn advise_on_damage(error: Error) -> Error {
    if error.kind != ErrorKind::Damaged {
        return error;
    }
    error.hint("put the file back from a backup, or run torpor verify and restore an older --snapshot")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::digest::Digest;
    use crate::model::Backend;

    fn origin(accelerator: Accelerator, cpu_features: &str) -> Origin {
        let hardware = MachineSpec {
            version: MachineSpec::VERSION,
            architecture: MachineSpec::ARCHITECTURE.into(),
            backend: Backend::Qemu,
            accelerator,
            vmm: None,
            base_image: Digest::of(b""),
            image: None,
            mounts: Vec::new(),
            root_filesystem: None,
            guest_kernel: String::new(),
            memory_bytes: 0,
            cpus: 1,
            disk_bytes: 0,
        };
        Origin {
            cpu_vendor: "GenuineIntel".into(),
            cpu_features: cpu_features.into(),
            ..Origin::without_host(hardware)
        }
    }

    #[test]
    fn a_kvm_snapshot_needs_its_vendor_and_instruction_sets_and_an_emulated_one_neither() {
        let sets = ["avx".to_owned(), "avx2".to_owned()];
        let on_kvm =
            |needed: &str, vendor: &str| cpu_mismatch(&origin(Accelerator::Kvm, needed), vendor, &sets);
        assert_eq!(on_kvm("avx", "GenuineIntel"), None);
        assert!(on_kvm("avx", "AuthenticAMD").unwrap().contains("GenuineIntel"));
        assert!(on_kvm("avx avx512f", "GenuineIntel").unwrap().ends_with("with avx512f"));
        assert_eq!(cpu_mismatch(&origin(Accelerator::Tcg, ""), "AuthenticAMD", &[]), None);
    }
}
