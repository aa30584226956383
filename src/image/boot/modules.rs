//! Chooses the kernel modules that a guest needs, and the order to load them in.
//!
//! A kernel package has no `modules.dep`, so dependencies are read from the modules themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::elf;
use super::initramfs::Cpio;
use crate::host::files;
use crate::image::compression;
use crate::model::units::MIB;
use crate::model::{Context, Error, Result};

const MAX_BYTES: u64 = 256 * MIB;

/// The agent loads `common`, and then the group for its channel.
const GROUPS: [(&str, &[&str]); 3] = [
    ("common", &["virtio", "virtio_mmio", "virtio_blk", "squashfs", "overlay", "ext4"]),
    ("vsock", &["vmw_vsock_virtio_transport"]),
    ("serial", &["virtio_console"]),
];

/// These join `common` if the kernel has them. Without `tun`, only the proxy and forwards lead out of a guest.
const OPTIONAL: [&str; 1] = ["tun"];

#[derive(Default)]
struct Modules {
    loadable: BTreeMap<String, PathBuf>,
    built_in: BTreeSet<String>,
}

/// The `/modules` part of an initramfs. With no directory, the kernel must have everything built in.
pub fn pack(directory: Option<&Path>, release: &str) -> Result<Vec<u8>> {
    let modules = directory.map(Modules::scan).transpose()?;
    let mut archive = Cpio::default();
    archive.directory("modules");
    let mut common = BTreeSet::new();
    for (group, wanted) in GROUPS {
        archive.directory(&format!("modules/{group}"));
        let Some(modules) = &modules else { continue };
        let mut seen = common.clone();
        let mut ordered = Vec::new();
        for name in wanted {
            modules.add_with_dependencies(name, release, &mut seen, &mut ordered)?;
        }
        if group == "common" {
            for name in OPTIONAL.iter().filter(|name| modules.loadable.contains_key(**name)) {
                modules.add_with_dependencies(name, release, &mut seen, &mut ordered)?;
            }
        }
        for (index, (name, bytes)) in ordered.iter().enumerate() {
            archive.file(&format!("modules/{group}/{index:02}-{name}.ko"), 0o644, bytes);
        }
        if group == "common" {
            common = seen;
        }
    }
    Ok(archive.into_part())
}

fn module_name(path: &str) -> Option<String> {
    let (name, compressor) = path.rsplit('/').next()?.split_once(".ko")?;
    ["", ".gz", ".xz", ".zst"].contains(&compressor).then(|| name.replace('-', "_"))
}

impl Modules {
    fn scan(directory: &Path) -> Result<Self> {
        let listed = files::read_limited(&directory.join("modules.builtin"), MIB)
            .with_context(|| format!("{} is not a kernel's modules directory", directory.display()))?;
        let built_in = String::from_utf8_lossy(&listed).lines().filter_map(module_name).collect();
        let mut modules = Self { built_in, ..Self::default() };
        let mut pending = vec![directory.to_owned()];
        while let Some(directory) = pending.pop() {
            for (name, path) in files::entries(&directory) {
                if let Some(name) = module_name(&name) {
                    modules.loadable.insert(name, path);
                } else if path.is_dir() && !path.is_symlink() {
                    pending.push(path);
                }
            }
        }
        Ok(modules)
    }

    /// Appends a module to `ordered`, after every module that it depends on.
    fn add_with_dependencies(
        &self,
        name: &str,
        release: &str,
        seen: &mut BTreeSet<String>,
        ordered: &mut Vec<(String, Vec<u8>)>,
    ) -> Result<()> {
        let name = name.replace('-', "_");
        if self.built_in.contains(&name) || !seen.insert(name.clone()) {
            return Ok(());
        }
        let path = self.loadable.get(&name).ok_or_else(|| {
            Error::invalid(format!("kernel {release} has no {name}, built in or as a module"))
        })?;
        let bytes = compression::decompress(&files::read_limited(path, MAX_BYTES)?, MAX_BYTES)
            .with_context(|| format!("cannot use {}", path.display()))?;
        let info = elf::section(&bytes, ".modinfo")
            .ok_or_else(|| Error::invalid(format!("{} is not a kernel module", path.display())))?;
        for (key, value) in
            String::from_utf8_lossy(info).split('\0').filter_map(|field| field.split_once('='))
        {
            let needed: Vec<String> = match key {
                "depends" => value.split(',').filter(|module| !module.is_empty()).map(Into::into).collect(),
                // A soft dependency names an algorithm, such as crc32c, whose generic module runs on any CPU.
                "softdep" => value
                    .split_whitespace()
                    .take_while(|word| *word != "post:")
                    .flat_map(|algorithm| [algorithm.replace('-', "_"), format!("{algorithm}_generic")])
                    .filter(|module| self.loadable.contains_key(module))
                    .collect(),
                "vermagic" if value.split(' ').next() != Some(release) => {
                    let message = format!("{} was not built for kernel {release}", path.display());
                    return Err(Error::invalid(message));
                }
                _ => continue,
            };
            for dependency in &needed {
                self.add_with_dependencies(dependency, release, seen, ordered)?;
            }
        }
        ordered.push((name, bytes));
        Ok(())
    }
}
