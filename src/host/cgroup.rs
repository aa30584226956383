//! The memory limits of the control groups that this process, and so each VMM that it starts, is in.

use std::path::{Path, PathBuf};

use procfs::ProcessCGroup;

use super::facts::Memory;

/// Where each version of the interface keeps the same figures.
struct Version {
    mount: &'static str,
    limit: &'static str,
    used: &'static str,
    /// The keys in `memory.stat` that count page cache, which the kernel takes back as needed.
    cache: [&'static str; 2],
}

const V1: Version = Version {
    mount: "memory",
    limit: "memory.limit_in_bytes",
    used: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
};
const V2: Version = Version {
    mount: "",
    limit: "memory.max",
    used: "memory.current",
    cache: ["active_file", "inactive_file"],
};

pub struct Group {
    directory: PathBuf,
    version: &'static Version,
}

/// The groups in `membership` and their ancestors, as far as they allow less than `host_bytes`.
pub fn limiting_groups(root: &Path, membership: &[ProcessCGroup], host_bytes: u64) -> Vec<Group> {
    let mut groups = Vec::new();
    for own in membership {
        let version = if own.controllers.is_empty() {
            &V2
        } else if own.controllers.iter().any(|name| name == "memory") {
            &V1
        } else {
            continue;
        };
        for path in Path::new(own.pathname.trim_start_matches('/')).ancestors() {
            groups.push(Group { directory: root.join(version.mount).join(path), version });
        }
    }
    groups.retain(|group| group.memory().is_some_and(|memory| memory.total < host_bytes));
    groups
}

impl Group {
    pub fn memory(&self) -> Option<Memory> {
        let read = |file: &str| std::fs::read_to_string(self.directory.join(file)).ok();
        let number = |file: &str| read(file)?.trim().parse::<u64>().ok();
        let total = number(self.version.limit)?;
        let used = number(self.version.used)?;
        let stat = read("memory.stat")?;
        let cache = stat
            .lines()
            .filter_map(|line| line.split_once(' '))
            .filter(|(key, _)| self.version.cache.contains(key));
        let cache: u64 = cache.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum();
        Some(Memory { total, available: total.saturating_sub(used.saturating_sub(cache)) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_on_any_enclosing_group_counts_and_page_cache_is_available() {
        let root = tempfile::tempdir().unwrap();
        for (group, limit) in [("slice", "1000\n"), ("slice/service", "max\n")] {
            let directory = root.path().join(group);
            let stat = "anon 400\nactive_file 200\ninactive_file 300\n";
            std::fs::create_dir(&directory).unwrap();
            for (file, text) in [("memory.max", limit), ("memory.current", "900\n"), ("memory.stat", stat)] {
                std::fs::write(directory.join(file), text).unwrap();
            }
        }
        let membership: procfs::ProcessCGroups =
            procfs::FromRead::from_read(&b"1:cpu:/\n0::/slice/service\n"[..]).unwrap();
        let limits = |host_bytes| {
            let groups = limiting_groups(root.path(), &membership.0, host_bytes);
            Vec::from_iter(
                groups.iter().filter_map(Group::memory).map(|memory| (memory.total, memory.available)),
            )
        };
        assert_eq!((limits(2000), limits(1000)), (vec![(1000, 600)], vec![]));
    }
}
