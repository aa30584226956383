//! The fleet's steady clock, anchored in the catalog so that countdowns carry across restarts.

use std::time::Duration;

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};

use crate::host::{self, facts::BOOT_ID};
use crate::model::retention::{Anchor, Moment, Reading};
use crate::model::{Result, Timestamp};
use crate::store::Catalog;

const KEY: &str = "clock";

pub struct Clock {
    anchor: Mutex<Anchor>,
}

fn read() -> Reading {
    let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
    Reading { boot: BOOT_ID.clone(), uptime, date: host::now() }
}

impl Clock {
    pub fn open(catalog: &Catalog) -> Result<Self> {
        let stored: Option<Anchor> = catalog.setting(KEY)?;
        let clock = Self { anchor: Mutex::new(stored.clone().unwrap_or_else(|| Anchor::new(read()))) };
        if stored.is_none() {
            clock.save(catalog)?;
        }
        clock.follow_date(catalog);
        Ok(clock)
    }

    pub fn now(&self) -> Moment {
        self.anchor.lock().moment_at(&read())
    }

    pub fn date_of(&self, moment: Moment) -> Timestamp {
        self.anchor.lock().date_of(moment)
    }

    /// Notices a jump of the host's date. Deadlines keep their distance, so their dates move with it.
    pub fn follow_date(&self, catalog: &Catalog) -> bool {
        let (former, reading) = (self.anchor.lock().clone(), read());
        let jumped = former.renewed(reading.clone());
        let has_jumped = jumped.is_some();
        let Some(anchor) = jumped.or_else(|| former.refreshed(reading)) else { return false };
        *self.anchor.lock() = anchor;
        if let Err(error) = self.save(catalog) {
            log::warn!("{error}");
        }
        has_jumped
    }

    fn save(&self, catalog: &Catalog) -> Result<()> {
        let anchor = self.anchor.lock().clone();
        catalog.commit(|transaction| transaction.put_setting(KEY, &anchor))
    }
}
