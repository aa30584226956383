//! Writes the files that the agent keeps in the guest's root filesystem.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::Path;

use rustix::mount::UnmountFlags;

use crate::Doing;

/// Replaces a file atomically, so that readers see the old content or the new and never a part.
pub fn replace(path: &Path, bytes: &[u8], mode: u32, owner: Option<(u32, u32)>) -> io::Result<()> {
    let staged = path.with_file_name(".torpor-new");
    let write = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let _ = fs::remove_file(&staged);
        let mut file = File::options().write(true).create_new(true).mode(mode).open(&staged)?;
        if let Some((uid, gid)) = owner {
            fchown(&file, Some(uid), Some(gid))?;
        }
        file.write_all(bytes)?;
        fs::rename(&staged, path)
    };
    write().doing(format_args!("cannot write {}", path.display()))
}

/// Makes `path` hold `text` for everyone to read. A symbolic link there is replaced. When the disk is
/// full, a copy in memory is mounted over the file, so that such a guest still boots and wakes.
pub fn write(path: impl AsRef<Path>, text: &str) -> io::Result<()> {
    let path = path.as_ref();
    let could_match = fs::metadata(path).is_ok_and(|old| old.is_file() && old.len() == text.len() as u64);
    if could_match && fs::read(path).is_ok_and(|old| old == text.as_bytes()) {
        return Ok(());
    }
    let _ = rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
    replace(path, text.as_bytes(), 0o644, None).or_else(|error| {
        let in_memory = format!("/run/torpor/stand-ins{}", path.display());
        replace(Path::new(&in_memory), text.as_bytes(), 0o644, None)?;
        rustix::mount::mount_bind(in_memory, path).map_err(|_| error)
    })
}
