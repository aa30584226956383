//! The gate's shape, checked against its source.

use std::path::{Path, PathBuf};

/// A module may import only from those before it.
const LAYERS: [&str; 6] = ["secrets", "subject", "policy", "records", "evidence", "workflow"];

/// Each file's path within the gate, and its text without its tests.
fn sources() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/gate");
    let mut sources = Vec::new();
    let mut pending = vec![root.clone()];
    while let Some(path) = pending.pop() {
        if path.file_stem().is_some_and(|name| name == "tests") {
            continue;
        } else if path.is_dir() {
            pending.extend(std::fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else {
            let text = std::fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned();
            sources.push((path.strip_prefix(&root).unwrap().to_owned(), code));
        }
    }
    sources
}

fn files_with(words: &str) -> Vec<PathBuf> {
    sources().into_iter().filter(|(_, code)| code.contains(words)).map(|(path, _)| path).collect()
}

#[test]
fn the_gates_methods_are_in_one_file() {
    assert_eq!(files_with("impl Gate "), [Path::new("mod.rs")]);
}

#[test]
fn only_records_reach_the_catalog() {
    let users = files_with(".catalog");
    assert!(!users.is_empty() && users.iter().all(|path| path.starts_with("records")), "{users:?}");
}

#[test]
fn imports_point_one_way() {
    for (depth, layer) in LAYERS.iter().enumerate() {
        for user in files_with(&format!("crate::gate::{layer}")) {
            let own = LAYERS.iter().position(|layer| user.with_extension("").starts_with(layer));
            assert!(own >= Some(depth), "{} imports {layer}", user.display());
        }
    }
}
