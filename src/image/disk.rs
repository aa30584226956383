//! A VM's writable disk: a sparse ext4 file.

use std::fs::OpenOptions;
use std::path::Path;

use super::tools;
use crate::host::files;
use crate::model::units::{MIB, Size};
use crate::model::{Context, Error, Result};

const MIN_DISK_BYTES: u64 = 16 * MIB;

/// The features are listed from `none` up, so that a newer mke2fs adds nothing that an older guest kernel
/// lacks.
const FEATURES: &str = "none,has_journal,extent,huge_file,flex_bg,metadata_csum,64bit,dir_nlink,\
                        extra_isize,sparse_super,large_file,filetype,dir_index,ext_attr";

/// Makes an empty, journalled filesystem in place of any file at `path`.
pub fn format_disk(path: &Path, bytes: u64) -> Result<()> {
    if bytes < MIN_DISK_BYTES {
        return Err(Error::invalid(format!("a disk needs at least {}", Size(MIN_DISK_BYTES))));
    }
    // The journal is kept small because it is a ring: in time all of it is allocated, and is part of
    // every snapshot.
    let journal_mib = (bytes / MIB / 256).clamp(4, 16);
    let format = || {
        files::create(path)?.set_len(bytes)?;
        tools::run(
            tools::command("mke2fs")?
                .args(["-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-i", "16384", "-m", "0"])
                .args(["-O", FEATURES, "-J", &format!("size={journal_mib}")])
                .args(["-E", "lazy_itable_init=1,lazy_journal_init=1,root_owner=0:0"])
                .arg(std::path::absolute(path)?),
        )
    };
    let formatted = format().with_context(|| format!("cannot make a disk of {}", Size(bytes)));
    formatted.map(drop).inspect_err(|_| files::discard(path))
}

/// Grows a disk that no VM has open. A crash half-way can damage it, so pass a copy.
pub fn grow_disk(path: &Path, bytes: u64) -> Result<()> {
    let grow = || {
        let path = std::path::absolute(path)?;
        let file = OpenOptions::new().write(true).open(&path)?;
        let present = file.metadata()?.len();
        if bytes < present {
            return Err(Error::invalid(format!("it has {} and cannot shrink", Size(present))));
        }
        if bytes == present {
            return Ok(());
        }
        let mut check = tools::command("e2fsck")?;
        let checked = tools::attempt(check.args(["-f", "-p"]).arg(&path))?;
        // A status up to 3 says only that something was repaired, as it is when the journal is replayed.
        if !matches!(checked.status.code(), Some(0..=3)) {
            return Err(tools::failure(&check, &checked));
        }
        file.set_len(bytes)?;
        // The resize is forced, because a guest's clock may have dated its last mount after the check above.
        let mut resize = tools::command("resize2fs")?;
        tools::run(resize.env("RESIZE2FS_FORCE_LAZY_ITABLE_INIT", "1").arg("-f").arg(&path))?;
        Ok(file.sync_all()?)
    };
    grow().with_context(|| format!("cannot grow the disk to {}", Size(bytes)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::units::GIB;

    #[test]
    fn a_disk_is_sparse_journalled_and_sound_before_and_after_it_grows() {
        let directory = tempfile::tempdir().unwrap();
        let disk = directory.path().join("a disk");
        let inspect = |program, flag| tools::run(tools::command(program).unwrap().arg(flag).arg(&disk));
        for (from, to) in [(MIN_DISK_BYTES, GIB), (4 * GIB, 32 * GIB)] {
            format_disk(&disk, from).unwrap();
            assert!(files::allocated_bytes(&disk) < MIB, "{}", files::allocated_bytes(&disk));
            inspect("e2fsck", "-fn").unwrap();
            grow_disk(&disk, to).unwrap();
            assert!(files::allocated_bytes(&disk) < 4 * MIB, "{}", files::allocated_bytes(&disk));
            assert!(inspect("e2fsck", "-fn").unwrap().contains(&format!("/{} blocks", to / 4096)));
            assert!(inspect("dumpe2fs", "-h").unwrap().contains("has_journal"));
        }
        assert!(grow_disk(&disk, GIB).unwrap_err().message.contains("cannot shrink"));
    }
}
