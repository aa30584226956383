//! The fleet's steady clock. It is anchored in the catalog, so that countdowns carry across restarts.

#[cfg(test)]
use std::time::Duration;

use parking_lot::Mutex;

use crate::host;
use crate::model::retention::{Anchor, Moment};
use crate::model::{Result, Timestamp};
use crate::store::{CLOCK_SETTING, Catalog};

pub struct Clock {
    anchor: Mutex<Anchor>,
    /// How far a test has moved the clock ahead of the host's.
    #[cfg(test)]
    skipped: Mutex<Duration>,
}

impl Clock {
    /// Reads the anchor from the catalog. A new home's anchor is written by `save`.
    pub fn open(catalog: &Catalog) -> Result<Self> {
        let anchor = catalog.setting(CLOCK_SETTING)?.unwrap_or_else(|| Anchor::new(host::read_clocks()));
        let anchor = anchor.renewed(host::read_clocks()).unwrap_or(anchor);
        Ok(Self {
            anchor: Mutex::new(anchor),
            #[cfg(test)]
            skipped: Mutex::default(),
        })
    }

    pub fn now(&self) -> Moment {
        let now = self.anchor.lock().moment_at(&host::read_clocks());
        #[cfg(test)]
        let now = now + *self.skipped.lock();
        now
    }

    pub fn date_of(&self, moment: Moment) -> Timestamp {
        self.anchor.lock().date_of(moment)
    }

    /// The moment at which the host's date was `date`.
    pub fn moment_of(&self, date: Timestamp) -> Moment {
        let now = self.now();
        now.before(self.date_of(now).since(date))
    }

    /// Says whether the host's date has jumped. Deadlines keep their distance, so their dates move with it.
    pub fn follow_date(&self, catalog: &Catalog) -> bool {
        let former = self.anchor.lock().clone();
        let reading = host::read_clocks();
        let after_jump = former.renewed(reading.clone());
        let has_jumped = after_jump.is_some();
        if let Some(anchor) = after_jump.or_else(|| former.refreshed(reading)) {
            *self.anchor.lock() = anchor;
            self.save(catalog);
        }
        has_jumped
    }

    /// A failure is only logged: the former anchor gives the same moments until the host restarts.
    pub fn save(&self, catalog: &Catalog) {
        let anchor = self.anchor.lock().clone();
        if catalog.setting::<Anchor>(CLOCK_SETTING).is_ok_and(|stored| stored.as_ref() == Some(&anchor)) {
            return;
        }
        if let Err(error) = catalog.commit(|transaction| transaction.put_setting(CLOCK_SETTING, &anchor)) {
            tracing::warn!("{error}");
        }
    }

    #[cfg(test)]
    pub fn skip(&self, duration: Duration) {
        *self.skipped.lock() += duration;
    }
}
