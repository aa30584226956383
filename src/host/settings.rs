//! Where things are and how Torpor is configured, from the environment and the configuration file.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwap;

use super::files;
use super::socket::ShortPath;
use crate::model::config::{Config, parse_toml};
use crate::model::units::MIB;
use crate::model::{Context, Error, Remote, Result};

pub const SYSTEM_SOCKET: &str = "/run/torpor/torpor.sock";

/// The configuration and the places that it applies to. All paths are absolute.
#[derive(Debug, Clone, PartialEq)]
pub struct Settings {
    pub home: PathBuf,
    pub cache: PathBuf,
    /// The socket of an orchestrator to use instead of the home's own. Torpor never starts that one.
    pub remote_socket: Option<PathBuf>,
    /// The orchestrator on another machine to use instead of either. Only a client ever has one.
    pub context: Option<Remote>,
    pub config: Config,
    /// The file that `config` came from.
    pub config_file: Option<PathBuf>,
}

impl Settings {
    /// The default configuration for a local home, whatever the environment says.
    #[cfg(test)]
    pub(crate) fn for_test(home: PathBuf, cache: PathBuf) -> Self {
        Self { home, cache, remote_socket: None, context: None, config: Config::default(), config_file: None }
    }

    pub fn load(config_flag: Option<&Path>) -> Result<Self> {
        let mut settings = Self::locate(config_flag)?;
        if let Some(file) = &settings.config_file {
            settings.config = parse_toml(&files::read_limited(file, MIB)?)
                .with_context(|| format!("cannot use {}", file.display()))?;
        }
        if let Some(backend) = std::env::var_os("TORPOR_BACKEND").filter(|value| !value.is_empty()) {
            settings.config.backend =
                backend.to_string_lossy().parse().context("cannot use TORPOR_BACKEND")?;
        }
        Ok(settings)
    }

    /// Settings for a client whose configuration is broken. They reach the home's orchestrator if one
    /// runs, and never start one.
    pub fn of_running_orchestrator() -> Option<Self> {
        let settings = Self::locate(None).ok()?;
        let socket = settings.socket();
        UnixStream::connect(ShortPath::new(&socket).ok()?.path()).ok()?;
        Some(Self { remote_socket: Some(socket), ..settings })
    }

    /// Finds the paths, and leaves the configuration at its defaults.
    fn locate(config_flag: Option<&Path>) -> Result<Self> {
        let home = directory("TORPOR_HOME", "XDG_DATA_HOME", ".local/share")?;
        let cache = directory("TORPOR_CACHE", "XDG_CACHE_HOME", ".cache")?;
        let config_file = match config_flag {
            Some(file) => Some(std::path::absolute(file)?),
            None => [Some(home.clone()), xdg("XDG_CONFIG_HOME", ".config")]
                .into_iter()
                .filter_map(|directory| Some(directory?.join("config.toml")))
                .find(|file| file.exists()),
        };
        // This looks for the socket's directory, which outlasts a restart of the service. Otherwise a user
        // would be shown an empty fleet of their own during one.
        let has_service = || {
            path_variable("TORPOR_HOME").is_none()
                && Path::new(SYSTEM_SOCKET).parent().is_some_and(Path::is_dir)
        };
        let remote_socket =
            path_variable("TORPOR_SOCKET").or_else(|| has_service().then(|| SYSTEM_SOCKET.into()));
        Ok(Self { home, cache, remote_socket, context: None, config: Config::default(), config_file })
    }

    pub fn uses_system_service(&self) -> bool {
        self.context.is_none() && self.remote_socket.as_deref() == Some(Path::new(SYSTEM_SOCKET))
    }

    /// Whether the fleet is the one in `home`, whose files this user can work on.
    pub fn uses_own_home(&self) -> bool {
        self.context.is_none() && self.remote_socket.is_none()
    }

    /// `TORPOR_HOME` stands for a world of its own, which the user's contexts do not reach into.
    pub fn contexts_file(&self) -> PathBuf {
        let shared =
            if path_variable("TORPOR_HOME").is_some() { None } else { xdg("XDG_CONFIG_HOME", ".config") };
        shared.as_deref().unwrap_or(&self.home).join("contexts.toml")
    }

    pub fn socket(&self) -> PathBuf {
        self.remote_socket.clone().unwrap_or_else(|| self.home.join("torpor.sock"))
    }

    /// Resolves a path from the configuration, which is relative to the configuration file.
    pub fn beside_config(&self, path: &Path) -> PathBuf {
        self.config_file.as_deref().and_then(Path::parent).unwrap_or(&self.home).join(path)
    }

    /// Whoever holds the lock on this file is the home's orchestrator.
    pub fn lock_file(&self) -> PathBuf {
        self.home.join("lock")
    }

    pub fn log_file(&self) -> PathBuf {
        self.home.join("torpor.log")
    }
}

/// Settings that a reload replaces.
pub struct Reloadable(ArcSwap<Settings>);

impl Reloadable {
    /// Returns the latest settings. A later reload does not change the value that was returned.
    pub fn current(&self) -> Arc<Settings> {
        self.0.load_full()
    }

    /// Returns whether anything changed.
    pub fn replace(&self, settings: Settings) -> bool {
        let settings = Arc::new(settings);
        self.0.swap(settings.clone()) != settings
    }
}

impl From<Settings> for Reloadable {
    fn from(settings: Settings) -> Self {
        Self(ArcSwap::from_pointee(settings))
    }
}

fn path_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).and_then(|path| std::path::absolute(path).ok())
}

fn xdg(variable: &str, under_home: &str) -> Option<PathBuf> {
    let base = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(base.or_else(|| Some(std::env::home_dir()?.join(under_home)))?.join("torpor"))
}

fn directory(own_variable: &str, xdg_variable: &str, under_home: &str) -> Result<PathBuf> {
    path_variable(own_variable)
        .or_else(|| xdg(xdg_variable, under_home))
        .ok_or_else(|| Error::invalid("this user has no home directory").hint(format!("set {own_variable}")))
}
