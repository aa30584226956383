//! Keeps a user's contexts in `contexts.toml`, and finds the one that a command is to use.

use super::files;
use super::settings::Settings;
use crate::model::config::parse_toml;
use crate::model::units::MIB;
use crate::model::{Context, Contexts, Error, Remote, Result, text};

pub const CONTEXT_VARIABLE: &str = "TORPOR_CONTEXT";
const URL_VARIABLE: &str = "TORPOR_URL";
const ROOTS_VARIABLE: &str = "TORPOR_CA";

/// The certificates that must vouch for a host without a pin, if `TORPOR_CA` puts any in place of the system's.
pub fn own_roots() -> Result<Option<Vec<reqwest::Certificate>>> {
    let Some(file) = std::env::var_os(ROOTS_VARIABLE).filter(|file| !file.is_empty()) else {
        return Ok(None);
    };
    let read = || {
        let pem = files::read_limited(file.as_ref(), MIB)?;
        let roots = reqwest::Certificate::from_pem_bundle(text::decode(&pem)?.as_bytes()).ok();
        roots.filter(|roots| !roots.is_empty()).ok_or_else(|| Error::failed("it holds no certificate in PEM"))
    };
    read().map(Some).context("cannot use TORPOR_CA")
}

pub fn read(settings: &Settings) -> Result<Contexts> {
    let file = settings.contexts_file();
    if !file.exists() {
        return Ok(Contexts::default());
    }
    let contexts = parse_toml(&files::read_limited(&file, MIB)?);
    contexts.with_context(|| format!("cannot use {}", file.display()))
}

/// Only its owner can read the file, because it holds tokens.
pub fn change<T>(settings: &Settings, change: impl FnOnce(&mut Contexts) -> Result<T>) -> Result<T> {
    let file = settings.contexts_file();
    let directory = file.parent().unwrap_or(&file);
    files::create_private_dir(directory)?;
    let lock = files::open(directory)?;
    lock.lock().with_context(|| format!("cannot lock {}", directory.display()))?;
    let mut contexts = read(settings)?;
    let result = change(&mut contexts)?;
    let written = toml::to_string(&contexts).map_err(|error| Error::failed(error.to_string()))?;
    files::write_atomically(&file, written.as_bytes()).map(|()| result)
}

/// `--context` comes first, and then `TORPOR_CONTEXT`, `TORPOR_URL`, `TORPOR_SOCKET` and the current context.
pub fn choose(settings: &Settings, flag: Option<&str>) -> Result<Option<Remote>> {
    let variable = std::env::var(CONTEXT_VARIABLE).ok().filter(|name| !name.is_empty());
    if let Some(choice) = flag.or(variable.as_deref()) {
        return read(settings)?.find(choice);
    }
    if let Some(url) = std::env::var(URL_VARIABLE).ok().filter(|url| !url.is_empty()) {
        return Ok(Some(read(settings)?.at_url(url.parse().context("cannot use TORPOR_URL")?)));
    }
    if std::env::var_os("TORPOR_SOCKET").is_some_and(|socket| !socket.is_empty()) {
        return Ok(None);
    }
    let contexts = read(settings)?;
    contexts.current.as_ref().map_or(Ok(None), |current| contexts.find(current.as_str()))
}
