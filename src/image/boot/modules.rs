//! Chooses the kernel modules that a guest gets, and the order to load them in.
//!
//! A kernel package has no `modules.dep`, so dependencies are read from the modules themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Serialize;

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

/// The modules that the agent loads when they are asked for, if the kernel has them. Every guest holds them
/// compressed in its memory, so the list is kept to what development tools and container engines use.
const ON_DEMAND: &str = "
    fuse loop binfmt_misc dummy veth bridge br_netfilter xfrm_user tcp_diag udp_diag unix_diag
    nf_tables nf_conntrack_netlink nft_chain_nat nft_compat nft_ct nft_fib_inet nft_limit nft_masq nft_nat
    nft_redir nft_reject_inet
    iptable_filter iptable_mangle iptable_nat iptable_raw ip6table_filter ip6table_nat ipt_REJECT ip6t_REJECT
    xt_addrtype xt_comment xt_conntrack xt_mark xt_MASQUERADE xt_multiport xt_nat xt_REDIRECT xt_state xt_tcpudp";
const COMPRESSION_LEVEL: i32 = 19;

#[derive(Default)]
struct Modules {
    release: String,
    loadable: BTreeMap<String, PathBuf>,
    built_in: BTreeSet<String>,
}

struct Module {
    name: String,
    bytes: Vec<u8>,
    aliases: Vec<String>,
    /// The modules that it depends on directly.
    needs: Vec<String>,
}

/// What the agent's `boot::modules` reads to find a module among those that load on demand.
#[derive(Serialize)]
struct Index<'a> {
    built_in: &'a BTreeSet<String>,
    modules: Vec<IndexEntry>,
}

#[derive(Serialize)]
struct IndexEntry {
    name: String,
    aliases: Vec<String>,
    /// Every module that must be loaded first, directly or not.
    needs: BTreeSet<String>,
    start: usize,
    end: usize,
}

/// The `/modules` part of an initramfs. With no directory, the kernel must have everything built in.
pub fn pack(directory: Option<&Path>, release: &str) -> Result<Vec<u8>> {
    let modules = match directory {
        Some(directory) => Modules::scan(directory, release)?,
        None => Modules::default(),
    };
    let mut archive = Cpio::default();
    archive.directory("modules");
    let mut common = BTreeSet::new();
    for (group, required) in GROUPS {
        archive.directory(&format!("modules/{group}"));
        if directory.is_none() {
            continue;
        }
        let mut wanted = required.to_vec();
        if group == "common" {
            wanted.extend(modules.present(OPTIONAL));
        }
        let ordered = modules.with_dependencies(&wanted, &common)?;
        for (index, module) in ordered.iter().enumerate() {
            archive.file(&format!("modules/{group}/{index:02}-{}.ko", module.name), 0o644, &module.bytes);
        }
        if group == "common" {
            common = ordered.into_iter().map(|module| module.name).collect();
        }
    }
    let on_demand = modules.with_dependencies(&modules.present(ON_DEMAND.split_whitespace()), &common)?;
    pack_on_demand(on_demand, &modules.built_in, &mut archive)?;
    Ok(archive.into_part())
}

/// The modules are compressed together, which makes them a sixth smaller than one by one.
fn pack_on_demand(ordered: Vec<Module>, built_in: &BTreeSet<String>, archive: &mut Cpio) -> Result<()> {
    let mut index = Index { built_in, modules: Vec::new() };
    let mut joined = Vec::new();
    for Module { name, bytes, aliases, needs: direct } in ordered {
        let mut needs = BTreeSet::new();
        for earlier in index.modules.iter().filter(|earlier| direct.contains(&earlier.name)) {
            needs.insert(earlier.name.clone());
            needs.extend(earlier.needs.iter().cloned());
        }
        let start = joined.len();
        joined.extend(bytes);
        index.modules.push(IndexEntry { name, aliases, needs, start, end: joined.len() });
    }
    let packed = zstd::bulk::compress(&joined, COMPRESSION_LEVEL).context("cannot compress the modules")?;
    archive.directory("modules/on-demand");
    archive.file("modules/on-demand/index", 0o644, &serde_json::to_vec(&index)?);
    archive.file("modules/on-demand/modules.zst", 0o644, &packed);
    Ok(())
}

fn module_name(path: &str) -> Option<String> {
    let (name, compressor) = path.rsplit('/').next()?.split_once(".ko")?;
    ["", ".gz", ".xz", ".zst"].contains(&compressor).then(|| name.replace('-', "_"))
}

impl Modules {
    fn scan(directory: &Path, release: &str) -> Result<Self> {
        let listed = files::read_limited(&directory.join("modules.builtin"), MIB)
            .with_context(|| format!("{} is not a kernel's modules directory", directory.display()))?;
        let built_in = String::from_utf8_lossy(&listed).lines().filter_map(module_name).collect();
        let mut modules = Self { release: release.into(), built_in, ..Self::default() };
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

    fn present<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
        names.into_iter().filter(|name| self.loadable.contains_key(*name)).collect()
    }

    /// Reads the `wanted` modules, each after those that it depends on. It leaves out those in `loaded`.
    fn with_dependencies(&self, wanted: &[&str], loaded: &BTreeSet<String>) -> Result<Vec<Module>> {
        let mut seen = loaded.clone();
        let mut ordered = Vec::new();
        for name in wanted {
            self.add(name, &mut seen, &mut ordered)?;
        }
        Ok(ordered)
    }

    fn add(&self, name: &str, seen: &mut BTreeSet<String>, ordered: &mut Vec<Module>) -> Result<()> {
        if self.built_in.contains(name) || !seen.insert(name.into()) {
            return Ok(());
        }
        let module = self.read(name)?;
        for dependency in &module.needs {
            self.add(dependency, seen, ordered)?;
        }
        ordered.push(module);
        Ok(())
    }

    fn read(&self, name: &str) -> Result<Module> {
        let release = &self.release;
        let path = self.loadable.get(name).ok_or_else(|| {
            Error::invalid(format!("kernel {release} has no {name}, built in or as a module"))
        })?;
        let bytes = compression::decompress(&files::read_limited(path, MAX_BYTES)?, MAX_BYTES)
            .with_context(|| format!("cannot use {}", path.display()))?;
        let info = elf::section(&bytes, ".modinfo")
            .ok_or_else(|| Error::invalid(format!("{} is not a kernel module", path.display())))?;
        let mut aliases = Vec::new();
        let mut needs = Vec::new();
        for (key, value) in
            String::from_utf8_lossy(info).split('\0').filter_map(|field| field.split_once('='))
        {
            // Linux makes no difference between these two characters in a module's names.
            let names = value.replace('-', "_");
            match key {
                "alias" => aliases.push(names),
                "depends" => needs.extend(names.split_terminator(',').map(String::from)),
                // A soft dependency names an algorithm, such as crc32c, whose generic module runs on any CPU.
                "softdep" => needs.extend(
                    names
                        .split_whitespace()
                        .take_while(|word| *word != "post:")
                        .flat_map(|algorithm| [algorithm.into(), format!("{algorithm}_generic")])
                        .filter(|module: &String| self.loadable.contains_key(module)),
                ),
                "vermagic" if value.split(' ').next() != Some(release) => {
                    let message = format!("{} was not built for kernel {release}", path.display());
                    return Err(Error::invalid(message));
                }
                _ => {}
            }
        }
        Ok(Module { name: name.into(), bytes, aliases, needs })
    }
}
