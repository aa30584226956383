//! A local copy of some of the API server's objects, which a watch keeps up to date.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

const RETRY_AFTER: Duration = Duration::from_secs(2);

/// While the API server is down, it keeps what it last saw.
pub struct Mirror<Key, Object> {
    objects: Mutex<BTreeMap<Key, Arc<Object>>>,
    /// Whether the first listing has come. It is sent again at every change.
    is_filled: watch::Sender<bool>,
}

impl<Key, Object> Default for Mirror<Key, Object> {
    fn default() -> Self {
        Self { objects: Mutex::default(), is_filled: watch::Sender::new(false) }
    }
}

impl<Key: Ord + Clone, Object> Mirror<Key, Object> {
    pub fn get(&self, key: &Key) -> Option<Arc<Object>> {
        self.objects.lock().get(key).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Object>> {
        self.objects.lock().values().cloned().collect()
    }

    pub fn keys(&self) -> Vec<Key> {
        self.objects.lock().keys().cloned().collect()
    }

    /// The keys from `first` on, for as long as `is_wanted` holds.
    pub fn keys_from(&self, first: Key, is_wanted: impl Fn(&Key) -> bool) -> Vec<Key> {
        self.objects
            .lock()
            .range(first..)
            .map(|(key, _)| key)
            .take_while(|key| is_wanted(key))
            .cloned()
            .collect()
    }

    /// Until this returns, an object that is absent may only not have been listed yet.
    pub async fn filled(&self) {
        let _ = self.changes().wait_for(|is_filled| *is_filled).await;
    }

    pub fn changes(&self) -> watch::Receiver<bool> {
        self.is_filled.subscribe()
    }

    /// Never returns. `on_change` gets the key of each object that comes, changes or goes.
    pub async fn follow(
        &self,
        api: Api<Object>,
        config: watcher::Config,
        key_of: fn(&Object) -> Key,
        on_change: impl Fn(Key),
    ) where
        Object: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let keep = |mut object: Object| {
            object.meta_mut().managed_fields = None;
            (key_of(&object), Arc::new(object))
        };
        let mut events = watcher::watcher(api, config).boxed();
        let mut listing = BTreeMap::new();
        let mut is_failing = false;
        while let Some(event) = events.next().await {
            let changed = match event {
                Err(error) => {
                    if !std::mem::replace(&mut is_failing, true) {
                        tracing::warn!("cannot watch {}, and will try again: {error}", Object::plural(&()));
                    }
                    tokio::time::sleep(RETRY_AFTER).await;
                    continue;
                }
                Ok(Event::Init) => {
                    listing.clear();
                    continue;
                }
                Ok(Event::InitApply(object)) => {
                    listing.extend([keep(object)]);
                    continue;
                }
                Ok(Event::InitDone) => {
                    let former = std::mem::replace(&mut *self.objects.lock(), std::mem::take(&mut listing));
                    former.into_keys().chain(self.keys()).collect()
                }
                Ok(Event::Apply(object)) => {
                    let (key, object) = keep(object);
                    self.objects.lock().insert(key.clone(), object);
                    vec![key]
                }
                Ok(Event::Delete(object)) => {
                    self.objects.lock().remove(&key_of(&object));
                    vec![key_of(&object)]
                }
            };
            is_failing = false;
            self.is_filled.send_replace(true);
            changed.into_iter().for_each(&on_change);
        }
    }
}
