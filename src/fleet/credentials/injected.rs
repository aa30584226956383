//! The secrets that the host adds to a guest's requests, and that never enter the guest.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::sources::{self, Recipient};
use crate::guest::Secret;
use crate::host::settings::Settings;
use crate::model::{CredentialSource, Destination, Injection, Name, Result};

/// A file is read for each request. A command may be slow, so what it printed is used for this long.
const COMMAND_REUSED_FOR: Duration = Duration::from_secs(10);

/// A credential that is due to a request.
pub struct Key<'a> {
    pub name: Name,
    pub recipient: Recipient<'a>,
    pub injection: &'a Injection,
    is_file: bool,
}

/// Those of `names` that the recipient may use, and that are injected for this destination.
pub fn keys_for<'a>(
    settings: &'a Settings,
    recipient: Recipient<'a>,
    names: &[Name],
    to: &Destination,
) -> Vec<Key<'a>> {
    let key = |name: &Name| {
        let credential = sources::find(settings, recipient, name).ok()?;
        let injection = credential.inject.as_ref().filter(|injection| injection.is_for(to))?;
        let is_file = matches!(credential.source, CredentialSource::File(_));
        Some(Key { name: name.clone(), recipient, injection, is_file })
    };
    names.iter().filter_map(key).collect()
}

/// What credentials' commands have lately printed for one VM.
#[derive(Default)]
pub struct RecentSecrets(Mutex<HashMap<Name, Recent>>);

struct Recent {
    asked_at: Instant,
    /// Requests that come together share one run of the command.
    secret: Arc<OnceCell<Secret>>,
}

impl RecentSecrets {
    pub async fn fetch(&self, settings: &Settings, key: &Key<'_>) -> Result<Secret> {
        let fetch = || sources::fetch_value(settings, key.recipient, &key.name);
        if key.is_file {
            return fetch().await;
        }
        let secret = {
            let mut recent = self.0.lock();
            recent.retain(|_, recent| recent.asked_at.elapsed() < COMMAND_REUSED_FOR);
            let fresh = || Recent { asked_at: Instant::now(), secret: Arc::default() };
            recent.entry(key.name.clone()).or_insert_with(fresh).secret.clone()
        };
        secret.get_or_try_init(fetch).await.cloned()
    }
}
