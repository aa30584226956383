//! Images that are attached read-only to a directory of a guest.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Error, Name, Result, text};

/// Each mount is a device, and a microVM has few interrupt lines.
pub const MOST_MOUNTS: usize = 8;
const LONGEST_PATH: usize = 1024;
/// Nothing may be mounted on or under these, which belong to the kernel or the agent.
const RESERVED_TREES: [&str; 5] = ["/.torpor", "/dev", "/proc", "/run", "/sys"];
/// A guest cannot work with one of these hidden or read-only. A directory inside one can be used.
const NEEDED_DIRECTORIES: [&str; 16] = [
    "/",
    "/bin",
    "/etc",
    "/lib",
    "/lib64",
    "/sbin",
    "/tmp",
    "/usr",
    "/usr/bin",
    "/usr/lib",
    "/usr/lib64",
    "/usr/local",
    "/usr/local/bin",
    "/usr/sbin",
    "/var",
    "/workspace",
];

/// It reads and prints as `IMAGE:/PATH`.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    pub image: Name,
    /// An absolute path in the guest, with no `.`, `..` or needless slash.
    pub path: String,
}

impl Mount {
    fn check(&self) -> Result<()> {
        let path = self.path.as_str();
        let is_plain = |name: &str| !matches!(name, "" | "." | "..") && name.len() <= 255;
        let fault = if NEEDED_DIRECTORIES.contains(&path) {
            "a guest needs that directory as it is".into()
        } else if path.len() > LONGEST_PATH || path.contains(char::is_control) {
            format!("the path is longer than {LONGEST_PATH} bytes, or holds a control character")
        } else if !path.strip_prefix('/').is_some_and(|names| names.split('/').all(is_plain)) {
            "the path is not a plain absolute one".into()
        } else if let Some(tree) = RESERVED_TREES.iter().find(|tree| Path::new(path).starts_with(tree)) {
            format!("{tree} belongs to the guest's kernel or to Torpor")
        } else {
            return Ok(());
        };
        let message = format!("cannot mount {} on {}: {fault}", self.image, text::quote(path));
        Err(Error::invalid(message).hint(format!("--mount {0}:/mnt/{0}", self.image)))
    }
}

/// Checks all the mounts of one VM.
pub fn check_mounts(mounts: &[Mount]) -> Result<()> {
    if mounts.len() > MOST_MOUNTS {
        return Err(Error::invalid(format!("a VM has at most {MOST_MOUNTS} mounts, not {}", mounts.len()))
            .hint("import several directories as one image"));
    }
    for (index, mount) in mounts.iter().enumerate() {
        mount.check()?;
        let path = Path::new(&mount.path);
        let overlaps =
            |other: &&Mount| path.starts_with(&other.path) || Path::new(&other.path).starts_with(path);
        if let Some(other) = mounts[..index].iter().find(overlaps) {
            return Err(Error::invalid(format!("the mounts {other} and {mount} overlap")));
        }
    }
    Ok(())
}

/// Drops the slashes that change nothing.
pub fn tidy_mount_path(path: &str) -> String {
    let names = Vec::from_iter(path.split('/').filter(|name| !name.is_empty())).join("/");
    if path.starts_with('/') { format!("/{names}") } else { names }
}

impl FromStr for Mount {
    type Err = Error;

    fn from_str(mount: &str) -> Result<Self> {
        let parse = || {
            let (image, path) = mount.split_once(':').ok_or_else(|| Error::invalid("it names no path"))?;
            if path.ends_with(":rw") {
                return Err(Error::invalid("a mount is always read-only"));
            }
            if image.contains('/') {
                return Err(Error::invalid("it starts with a path, and not with an image's name")
                    .hint("torpor image import NAME DIRECTORY first"));
            }
            Ok(Self {
                image: image.parse()?,
                path: tidy_mount_path(path.strip_suffix(":ro").unwrap_or(path)),
            })
        };
        parse().map_err(|error| {
            error
                .context(format!("cannot mount {}", text::quote(mount)))
                .hint("IMAGE:/PATH, such as corpus:/data")
        })
    }
}

impl fmt::Display for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.image, self.path)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn check(mounts: &[&str]) -> Result<()> {
        check_mounts(&mounts.iter().map(|mount| mount.parse()).collect::<Result<Vec<_>>>()?)
    }

    #[test]
    fn a_mount_covers_nothing_that_a_guest_needs_and_no_other_mount() {
        check(&["a:/data/", "a://data2:ro", "b:/etc/models", "c:/process", "d:/workspace/in"]).unwrap();
        for bad in [
            "a:/",
            "a://",
            "a:/proc",
            "a:/proc/1",
            "a:/x/../proc",
            "a:/etc/",
            "a:x",
            "a:",
            "a",
            "./a:/x",
            "a:/x:rw",
        ] {
            assert!(check(&[bad]).is_err(), "{bad}");
        }
        for pair in [["a:/x", "b:/x"], ["a:/x", "b:/x/y"], ["a:/x/y", "b:/x"]] {
            assert!(check(&pair).unwrap_err().message.contains("overlap"));
        }
    }

    proptest! {
        #![proptest_config(crate::model::seeded(1024))]

        #[test]
        fn a_path_that_is_accepted_is_below_the_root_and_outside_proc(words in r"a:(/|\.|\.\.|proc|x|\PC){0,6}") {
            if let Ok(mount) = words.parse::<Mount>() && mount.check().is_ok() {
                let names: Vec<&str> = mount.path.split('/').collect();
                prop_assert!(names[0].is_empty() && names[1] != "proc");
                prop_assert!(names[1..].iter().all(|name| !["", ".", ".."].contains(name)));
            }
        }
    }
}
