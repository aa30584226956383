//! Finds the files that processes hold, because a write through memory sends no event.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, io};

use super::super::entry::encode;

/// Paths are encoded and relative to the root.
#[derive(Default)]
pub struct InUse {
    pub open: BTreeSet<String>,
    /// Files that are mapped shared and writable. They can change while their times stay the same.
    pub mapped: BTreeSet<String>,
}

impl InUse {
    pub fn under(root: &Path) -> io::Result<Self> {
        let mut in_use = Self::default();
        let relative = |path: &Path| path.strip_prefix(root).ok().map(encode);
        for process in fs::read_dir("/proc")?.flatten() {
            let is_process = process.file_name().as_bytes().iter().all(u8::is_ascii_digit);
            let process = process.path();
            // The kernel's own threads have no program.
            if !is_process || fs::read_link(process.join("exe")).is_err() {
                continue;
            }
            for descriptor in fs::read_dir(process.join("fd")).into_iter().flatten().flatten() {
                in_use.open.extend(fs::read_link(descriptor.path()).ok().and_then(|path| relative(&path)));
            }
            let maps = fs::read(process.join("maps")).unwrap_or_default();
            for path in maps.split(|&byte| byte == b'\n').filter_map(shared_writable_file) {
                in_use.mapped.extend(relative(path).map(|path| path.replace("\\012", "\n")));
            }
        }
        Ok(in_use)
    }
}

/// The file of a line of `/proc/PID/maps`, if the process can write to it through that mapping.
fn shared_writable_file(line: &[u8]) -> Option<&Path> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let [_, b'w', _, b's'] = fields.nth(1)? else { return None };
    Some(Path::new(OsStr::from_bytes(fields.nth(3)?.trim_ascii_start())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_shared_and_writable_mapping_can_change_its_file() {
        let line = |mode: &str| format!("7f00-7f10 {mode} 00000000 00:13 42       /workspace/a b");
        assert_eq!(shared_writable_file(line("rw-s").as_bytes()), Some(Path::new("/workspace/a b")));
        assert_eq!(shared_writable_file(line("rw-p").as_bytes()), None);
        assert_eq!(shared_writable_file(line("r--s").as_bytes()), None);
    }
}
