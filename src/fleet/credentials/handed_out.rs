//! Remembers the fingerprints of the credentials that were handed out, also across restarts.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::fingerprints::{Fingerprint, Fingerprints};
use super::sources::is_placeholder;
use crate::guest::Secret;
use crate::host::{self, digest::Digest};
use crate::model::units::DAY;
use crate::model::{Result, Timestamp};
use crate::store::Store;

const KEY_SETTING: &str = "credential_key";
/// Each value has a setting of its own, named by this and its keyed digest.
const SETTING_PREFIX: &str = "credential/";
/// Past this many values, the tenth that was handed out longest ago is forgotten.
const MOST_VALUES: usize = 50_000;

#[derive(Clone, Serialize, Deserialize)]
struct Value {
    digest: Digest,
    /// When it was last handed out, to within a day.
    at: Timestamp,
    fingerprints: Vec<Fingerprint>,
}

pub struct HandedOut {
    store: Arc<Store>,
    key: Digest,
    known: Mutex<Known>,
}

struct Known {
    /// The values that the catalog has.
    stored: HashMap<Digest, Value>,
    fingerprints: Arc<Fingerprints>,
}

impl HandedOut {
    pub fn open(store: Arc<Store>) -> Result<Self> {
        let key = store.catalog.setting(KEY_SETTING)?.unwrap_or_else(|| Digest(host::random()));
        let values: Vec<Value> = store.catalog.settings_under(SETTING_PREFIX)?;
        let stored: HashMap<Digest, Value> = values.into_iter().map(|value| (value.digest, value)).collect();
        let known = Known { fingerprints: fingerprints_of(key, &stored), stored };
        Ok(Self { store, key, known: Mutex::new(known) })
    }

    pub fn fingerprints(&self) -> Arc<Fingerprints> {
        self.known.lock().fingerprints.clone()
    }

    /// Call this before a guest gets the secrets. A full disk must not stop a wake, so a failure is only logged.
    pub fn remember<'a>(&self, secrets: impl IntoIterator<Item = &'a Secret>) {
        for secret in secrets.into_iter().filter(|secret| !is_placeholder(secret)) {
            if let Err(error) = self.remember_one(&secret.0) {
                tracing::warn!("after a restart, a credential may not be redacted by its value: {error}");
            }
        }
    }

    fn remember_one(&self, secret: &[u8]) -> Result<()> {
        let known = &mut *self.known.lock();
        let digest = known.fingerprints.digest(secret);
        let now = host::now();
        if known.stored.get(&digest).is_some_and(|value| now.since(value.at) < DAY) {
            return Ok(());
        }
        let value = Value { digest, at: now, fingerprints: known.fingerprints.of(secret) };
        Arc::make_mut(&mut known.fingerprints).extend(value.fingerprints.iter().copied());

        let forgotten = oldest_if_full(&known.stored);
        // Whatever stores the secret's next appearance makes a durable commit, and this one with it.
        self.store.catalog.commit_lazily(|transaction| {
            transaction.put_setting(KEY_SETTING, &self.key)?;
            for old in &forgotten {
                transaction.delete_setting(&format!("{SETTING_PREFIX}{old}"))?;
            }
            transaction.put_setting(&format!("{SETTING_PREFIX}{digest}"), &value)
        })?;
        for old in &forgotten {
            known.stored.remove(old);
        }
        known.stored.insert(digest, value);
        if !forgotten.is_empty() {
            known.fingerprints = fingerprints_of(self.key, &known.stored);
        }
        Ok(())
    }
}

fn fingerprints_of(key: Digest, values: &HashMap<Digest, Value>) -> Arc<Fingerprints> {
    Arc::new(Fingerprints::new(key, values.values().flat_map(|value| value.fingerprints.iter().copied())))
}

fn oldest_if_full(values: &HashMap<Digest, Value>) -> Vec<Digest> {
    if values.len() < MOST_VALUES {
        return Vec::new();
    }
    let mut by_age: Vec<&Value> = values.values().collect();
    by_age.sort_by_key(|value| value.at);
    by_age.iter().take(MOST_VALUES / 10).map(|value| value.digest).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_is_still_recognised_after_a_restart_and_is_in_no_file() {
        let home = tempfile::tempdir().unwrap();
        let open = || HandedOut::open(Arc::new(Store::open(home.path()).unwrap())).unwrap();
        open().remember([&Secret(b"opensesame".to_vec())]);
        assert_eq!(open().fingerprints().find("say opensesame").len(), 1);
        for (_, file) in host::files::entries(home.path()) {
            assert!(
                !String::from_utf8_lossy(&std::fs::read(file).unwrap_or_default()).contains("opensesame")
            );
        }
    }
}
