//! The releases of Firecracker that Torpor cannot use, or must work round.

use crate::model::units::GIB;
use crate::model::{Error, Result};
use crate::runtime::version::Version;

pub const INSTALL_HINT: &str = "put Firecracker 1.16 on PATH, or set TORPOR_BACKEND=qemu";

/// Refuses a release that no new VM should be booted on.
pub fn check_for_new_machine(version: &str) -> Result<()> {
    check_can_restore(version).map_err(|error| error.hint(INSTALL_HINT))?;
    if corrupts_diffs(version, u64::MAX) {
        let message = format!(
            "Firecracker {version} corrupts the snapshots of large guests: Torpor needs 1.14.2 or later"
        );
        return Err(Error::unavailable(message).hint(INSTALL_HINT));
    }
    Ok(())
}

/// Before 1.13 a load refuses `track_dirty_pages`.
pub fn check_can_restore(version: &str) -> Result<()> {
    if Version::parse(version).is_some_and(|version| version < Version(1, 13, 0)) {
        return Err(Error::unavailable(format!(
            "Firecracker {version} is too old: Torpor needs 1.13 or later"
        )));
    }
    Ok(())
}

/// Two releases write wrong diffs for a guest whose memory goes on past the device gap. A VM keeps the
/// binary that it booted on, so those that already run on one must take full snapshots.
pub fn corrupts_diffs(version: &str, memory_bytes: u64) -> bool {
    matches!(Version::parse(version), Some(Version(1, 14, 0 | 1))) && memory_bytes > 3 * GIB
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_that_corrupts_diffs_gets_no_new_vm_but_still_wakes_its_own() {
        let verdicts = |version| (check_for_new_machine(version).is_ok(), check_can_restore(version).is_ok());
        assert_eq!(verdicts("1.12.1"), (false, false));
        assert_eq!(verdicts("1.14.1"), (false, true));
        for version in ["1.13.0", "1.14.2", "1.17.0-dev", "a private build"] {
            assert_eq!(verdicts(version), (true, true), "{version}");
        }
        assert!(corrupts_diffs("1.14.0", 4 * GIB) && !corrupts_diffs("1.14.0", GIB));
    }
}
