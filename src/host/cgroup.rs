//! The memory limits of the control groups that this process, and so each VMM that it starts, is in.

use std::path::{Path, PathBuf};

use super::facts::Memory;

/// Where each version of the interface keeps the same figures.
struct Version {
    mount: &'static str,
    limit: &'static str,
    used: &'static str,
    /// The keys in `memory.stat` of page cache, which the kernel takes back as needed.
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

/// Those that allow less than `host_bytes`. `membership` is the text of `/proc/self/cgroup`.
pub fn limiting_groups(root: &Path, membership: &str, host_bytes: u64) -> Vec<Group> {
    let own = membership.lines().filter_map(|line| match line.split_once(':')?.1.split_once(':')? {
        ("", path) => Some((&V2, path)),
        (controllers, path) => controllers.split(',').any(|it| it == "memory").then_some((&V1, path)),
    });
    let all = own.flat_map(|(version, path)| {
        let ancestors = Path::new(path.trim_start_matches('/')).ancestors();
        ancestors.map(move |path| Group { directory: root.join(version.mount).join(path), version })
    });
    all.filter(|group| group.memory().is_some_and(|memory| memory.total < host_bytes)).collect()
}

impl Group {
    pub fn memory(&self) -> Option<Memory> {
        let read = |file: &str| std::fs::read_to_string(self.directory.join(file)).ok();
        let number = |file: &str| read(file)?.trim().parse::<u64>().ok();
        let (total, used, stat) =
            (number(self.version.limit)?, number(self.version.used)?, read("memory.stat")?);
        let cache =
            stat.lines().filter_map(|it| it.split_once(' ')).filter(|it| self.version.cache.contains(&it.0));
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
            let (directory, stat) =
                (root.path().join(group), "anon 400\nactive_file 200\ninactive_file 300\n");
            std::fs::create_dir(&directory).unwrap();
            for (file, text) in [("memory.max", limit), ("memory.current", "900\n"), ("memory.stat", stat)] {
                std::fs::write(directory.join(file), text).unwrap();
            }
        }
        let limits = |host_bytes| {
            let groups = limiting_groups(root.path(), "1:cpu:/\n0::/slice/service\n", host_bytes);
            Vec::from_iter(groups.iter().filter_map(Group::memory).map(|it| (it.total, it.available)))
        };
        assert_eq!((limits(2000), limits(1000)), (vec![(1000, 600)], vec![]));
    }
}
