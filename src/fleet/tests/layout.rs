//! The shape of the fleet's source, which no compiler error would protect.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// A module's path below `fleet`.
type Module = Vec<String>;

/// The source of each module below `directory`, without tests and comments.
fn sources(directory: &Path, module: &[String]) -> BTreeMap<Module, String> {
    let mut found = BTreeMap::new();
    for entry in std::fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let child = [module, &[name.to_owned()]].concat();
        if name == "tests" {
            continue;
        } else if path.is_dir() {
            found.extend(sources(&path, &child));
        } else {
            let text = std::fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            let lines: Vec<_> = code.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
            found.insert(if name == "mod" { module.to_vec() } else { child }, lines.join("\n"));
        }
    }
    found
}

fn fleet_sources() -> BTreeMap<Module, String> {
    sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/fleet"), &[])
}

/// The paths below `fleet` that a module's `use` declarations name.
fn imports(module: &Module, code: &str) -> Vec<Module> {
    let mut paths = Vec::new();
    for declaration in code.split("\nuse ").skip(1).map(|rest| rest.split(';').next().unwrap()) {
        let (stem, members) = declaration.split_once("::{").unwrap_or((declaration, ""));
        let mut path = module.clone();
        let stem = match stem.strip_prefix("crate::fleet") {
            Some(rest) => {
                path.clear();
                rest
            }
            None if stem.starts_with("super") => stem,
            None => continue,
        };
        for segment in stem.split("::").filter(|segment| !segment.is_empty()) {
            if segment == "super" { drop(path.pop()) } else { path.push(segment.into()) }
        }
        let members = members.split(',').map(|member| member.trim().trim_end_matches('}').trim().to_owned());
        paths.extend(members.map(|member| [&path[..], &[member]].concat()));
    }
    paths
}

#[test]
fn no_modules_of_the_fleet_import_each_other() {
    let sources = fleet_sources();
    // An import counts as one between the two sibling modules that hold its ends.
    let mut edges = BTreeSet::new();
    for (module, code) in &sources {
        for target in imports(module, code) {
            if let Some(depth) = module.iter().zip(&target).position(|(ours, theirs)| ours != theirs) {
                edges.insert((module[..=depth].to_vec(), target[..=depth].to_vec()));
            }
        }
    }
    assert!(edges.len() > 50, "the imports were not understood");
    // Edges to modules that import nothing are peeled off. Whatever remains leads into a cycle.
    loop {
        let importers: BTreeSet<_> = edges.iter().map(|(from, _)| from.clone()).collect();
        if edges.extract_if(.., |(_, to)| !importers.contains(to)).count() == 0 {
            break;
        }
    }
    assert!(edges.is_empty(), "{edges:?}");
}

#[test]
fn the_fleet_names_no_backend_and_has_its_methods_in_one_file() {
    for (module, code) in fleet_sources() {
        let lower_case = code.to_lowercase();
        assert!(!lower_case.contains("qemu") && !lower_case.contains("firecracker"), "{module:?}");
        assert_eq!(code.contains("impl Fleet {"), module.is_empty(), "{module:?}");
    }
}
