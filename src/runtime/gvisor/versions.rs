//! Finds `runsc`, and refuses a release that Torpor cannot drive.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::host;
use crate::model::{Context, Error, Result, text};

/// gVisor's releases are named by their dates.
pub const RELEASE: &str = "20240729";
pub const INSTALL_HINT: &str = "put the runsc of gVisor's release 20240729 on PATH. Debian 13's package runsc has it, \
    and that file is static, so it runs on any distribution";
const VERSION_TIMEOUT: Duration = Duration::from_secs(10);

pub fn installed_binary() -> Result<PathBuf> {
    host::find_program("runsc").ok_or_else(|| Error::unavailable("runsc is not installed").hint(INSTALL_HINT))
}

pub async fn check(binary: &Path) -> Result<()> {
    let asked = tokio::process::Command::new(binary).arg("--version").kill_on_drop(true).output();
    let output = tokio::time::timeout(VERSION_TIMEOUT, asked)
        .await
        .map_err(|_| Error::unavailable("runsc does not say its version"))?;
    let output = output.with_context(|| format!("cannot run {}", binary.display()))?;
    check_answer(&String::from_utf8_lossy(&output.stdout))
}

fn check_answer(answer: &str) -> Result<()> {
    let version = answer.lines().find_map(|line| line.strip_prefix("runsc version ")).unwrap_or("unknown");
    if version.split(|character: char| !character.is_ascii_digit()).any(|number| number == RELEASE) {
        return Ok(());
    }
    let message = format!("runsc is of version {}, and Torpor needs {RELEASE}", text::quote(version));
    Err(Error::unavailable(message).hint(INSTALL_HINT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_release_is_accepted_under_debians_name_and_its_own() {
        let is_accepted =
            |version: &str| check_answer(&format!("runsc version {version}\nspec: 1.2.0\n")).is_ok();
        assert!(is_accepted("0.0~20240729.0") && is_accepted("release-20240729.0"));
        assert!(
            !is_accepted("0.0~20221219.0") && !is_accepted("release-20250106.0") && check_answer("").is_err()
        );
    }
}
