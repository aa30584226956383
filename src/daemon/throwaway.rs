//! A home for a demo or a benchmark, which goes when that ends.

use std::fs::File;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use tempfile::TempDir;

use crate::host::files;
use crate::host::settings::Settings;
use crate::model::config::Config;
use crate::model::{Context, Result};
use crate::runtime;

const PREFIX: &str = "torpor-throwaway-";
/// Written once the lock is held.
const MARK_FILE: &str = "throwaway";

pub struct Throwaway {
    pub settings: Settings,
    directory: TempDir,
    /// Tells a later one that this one still runs.
    _lock: File,
}

impl Throwaway {
    /// It shares the cache, and nothing else, with the user's fleet.
    pub async fn new(own: Settings) -> Result<Self> {
        clear_abandoned().await;
        let directory = tempfile::Builder::new()
            .prefix(PREFIX)
            .permissions(std::fs::Permissions::from_mode(0o700))
            .tempdir()
            .context("cannot make a throwaway home")?;
        let home = std::path::absolute(directory.path())?;
        let lock = files::open(&home)?;
        lock.lock()?;
        files::create(&home.join(MARK_FILE))?;
        let config = Config {
            backend: own.config.backend,
            timeouts: own.config.timeouts.clone(),
            ..Config::default()
        };
        let settings = Settings { home, config, remote_socket: None, config_file: None, ..own };
        Ok(Self { settings, directory, _lock: lock })
    }

    /// Its orchestrator has ended.
    pub async fn discard(self) -> Result<()> {
        end_vmms(&self.settings.home).await?;
        self.directory.close().with_context(|| format!("cannot remove {}", self.settings.home.display()))
    }
}

async fn end_vmms(home: &Path) -> Result<()> {
    for directory in ["vms", "pool"] {
        for process in runtime::strays(&home.join(directory))? {
            process.kill().await;
        }
    }
    Ok(())
}

/// One that was killed outright could not clear up after itself.
async fn clear_abandoned() {
    for (_, home) in files::entries(&std::env::temp_dir()).into_iter().filter(|it| it.0.starts_with(PREFIX)) {
        let is_ours = home
            .symlink_metadata()
            .is_ok_and(|it| it.is_dir() && it.uid() == rustix::process::geteuid().as_raw());
        let was_locked = || home.join(MARK_FILE).exists();
        if is_ours && was_locked() && File::open(&home).is_ok_and(|lock| lock.try_lock().is_ok()) {
            match end_vmms(&home).await {
                Ok(()) => files::discard(&home),
                Err(error) => tracing::warn!("{error}"),
            }
        }
    }
}
