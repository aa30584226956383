//! Describes files, with the metadata that clients keep in their extended attributes.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use rustix::fs::{XattrFlags, getxattr, listxattr, removexattr, setxattr};

use crate::user::names_by_id;
use crate::wire::PathEntry;

const METADATA_PREFIX: &str = "user.e2b.";
/// What ext4 has room for, over all the attributes of a file.
const XATTR_BYTES: usize = 4096;

pub struct Entries {
    users: HashMap<u32, String>,
    groups: HashMap<u32, String>,
}

impl Entries {
    pub fn new() -> Self {
        Self { users: names_by_id("/etc/passwd"), groups: names_by_id("/etc/group") }
    }

    pub fn describe(&self, path: &Path) -> io::Result<PathEntry> {
        let mut found = path.symlink_metadata()?;
        let mut target = None;
        if found.is_symlink() {
            let written = path.with_file_name(path.read_link()?);
            target = Some(path.canonicalize().unwrap_or(written).to_string_lossy().into_owned());
            found = path.metadata().unwrap_or(found);
        }
        let name = |names: &HashMap<u32, String>, id: u32| names.get(&id).cloned().unwrap_or(id.to_string());
        Ok(PathEntry {
            path: path.to_string_lossy().into_owned(),
            is_directory: found.is_dir(),
            size: found.len(),
            mode: found.mode() & 0o777,
            owner: name(&self.users, found.uid()),
            group: name(&self.groups, found.gid()),
            modified_unix_ms: found.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis()
                as u64,
            target,
            metadata: metadata_keys(path).into_iter().filter_map(|key| read_metadata(path, key)).collect(),
        })
    }
}

/// A filesystem without extended attributes has none.
fn metadata_keys(path: &Path) -> Vec<String> {
    let mut names = [0; XATTR_BYTES];
    let length = listxattr(path, &mut names).unwrap_or(0);
    let names = names[..length].split(|byte| *byte == 0).filter_map(|name| str::from_utf8(name).ok());
    names.filter_map(|name| name.strip_prefix(METADATA_PREFIX)).map(String::from).collect()
}

fn read_metadata(path: &Path, key: String) -> Option<(String, String)> {
    let mut value = [0; XATTR_BYTES];
    let length = getxattr(path, format!("{METADATA_PREFIX}{key}"), &mut value).ok()?;
    Some((key, String::from_utf8_lossy(&value[..length]).into_owned()))
}

pub fn replace_metadata(path: &Path, metadata: &BTreeMap<String, String>) -> io::Result<()> {
    for key in metadata_keys(path) {
        removexattr(path, format!("{METADATA_PREFIX}{key}"))?;
    }
    for (key, value) in metadata {
        setxattr(path, format!("{METADATA_PREFIX}{key}"), value.as_bytes(), XattrFlags::empty())?;
    }
    Ok(())
}
