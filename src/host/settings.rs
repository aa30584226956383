//! Where things are and how Torpor is configured, from the environment and the configuration file.

use std::path::{Path, PathBuf};

use super::files;
use crate::model::config::{Config, parse_toml};
use crate::model::units::MIB;
use crate::model::{Context, Error, Result};

/// All paths are absolute.
#[derive(Debug, Clone)]
pub struct Settings {
    pub home: PathBuf,
    pub cache: PathBuf,
    /// An orchestrator to use instead of the home's own, and never to start.
    pub remote_socket: Option<PathBuf>,
    pub config: Config,
    /// The file that `config` came from.
    pub config_file: Option<PathBuf>,
}

impl Settings {
    pub fn load(config_flag: Option<&Path>) -> Result<Self> {
        let home = directory("TORPOR_HOME", "XDG_DATA_HOME", ".local/share")?;
        let cache = directory("TORPOR_CACHE", "XDG_CACHE_HOME", ".cache")?;
        let config_file = match config_flag {
            Some(file) => Some(std::path::absolute(file)?),
            None => [Some(home.clone()), xdg("XDG_CONFIG_HOME", ".config")]
                .into_iter()
                .filter_map(|directory| Some(directory?.join("config.toml")))
                .find(|file| file.exists()),
        };
        let mut config: Config = match &config_file {
            Some(file) => parse_toml(&files::read_limited(file, MIB)?)
                .with_context(|| format!("cannot use {}", file.display()))?,
            None => Config::default(),
        };
        if let Some(backend) = std::env::var_os("TORPOR_BACKEND").filter(|it| !it.is_empty()) {
            config.backend = backend.to_string_lossy().parse().context("cannot use TORPOR_BACKEND")?;
        }
        Ok(Self { home, cache, remote_socket: path_variable("TORPOR_SOCKET"), config, config_file })
    }

    pub fn socket(&self) -> PathBuf {
        self.remote_socket.clone().unwrap_or_else(|| self.home.join("torpor.sock"))
    }

    pub fn log_file(&self) -> PathBuf {
        self.home.join("torpor.log")
    }
}

fn path_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).and_then(|path| std::path::absolute(path).ok())
}

fn xdg(variable: &str, under_home: &str) -> Option<PathBuf> {
    let base = std::env::var_os(variable).map(PathBuf::from).filter(|it| it.is_absolute());
    Some(base.or_else(|| Some(std::env::home_dir()?.join(under_home)))?.join("torpor"))
}

fn directory(own_variable: &str, xdg_variable: &str, under_home: &str) -> Result<PathBuf> {
    path_variable(own_variable)
        .or_else(|| xdg(xdg_variable, under_home))
        .ok_or_else(|| Error::invalid("this user has no home directory").hint(format!("set {own_variable}")))
}
