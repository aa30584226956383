//! What a host must have in order to restore a snapshot.

use super::candidate::{Candidate, installed_binary};
use crate::host::facts::CPU;
use crate::host::settings::Settings;
use crate::image;
use crate::model::{Accelerator, Error, FullName, Name, Result};
use crate::store::{Artifact, Artifacts, Origin};

pub fn check_processor(origin: &Origin, vm: &FullName) -> Result<()> {
    let Some(mismatch) = cpu_mismatch(origin, &CPU.vendor, &CPU.instruction_sets) else { return Ok(()) };
    Err(Error::conflict(mismatch).hint(format!(
        "a host with such a processor ({}), or torpor reboot {vm} to boot its disk here, without its processes",
        origin.cpu_model
    )))
}

/// A guest on KVM has seen the host's processor, and may be in the middle of any instruction that it offered.
fn cpu_mismatch(origin: &Origin, vendor: &str, instruction_sets: &[String]) -> Option<String> {
    if origin.hardware.accelerator == Accelerator::Kvm && origin.cpu_vendor != vendor {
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
            Artifact::Vmm(backend, _) => {
                (installed_binary(backend), format!("{backend} {}", origin.vmm_version))
            }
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

/// Explains a failed restore. Another version of a VMM is tried, since most load each other's state,
/// but if it fails then the difference is the likely cause.
pub async fn blame_version(error: Error, candidate: &Candidate, origin: &Origin) -> Error {
    let taken_with = format!("{} {}", candidate.backend, origin.vmm_version);
    match candidate.version().await {
        Some(installed) if installed != origin.vmm_version => error
            .context(format!("its snapshot was taken with {taken_with}, and {installed} cannot restore it"))
            .hint(format!("install {taken_with}, or torpor reboot to boot its disk without its processes")),
        _ => error.hint("the same again, or torpor verify"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::digest::Digest;
    use crate::model::Backend;
    use crate::store::MachineSpec;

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
