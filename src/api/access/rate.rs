//! Bounds how fast each caller may send requests.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::model::{Error, ErrorKind, Result};

/// A caller who has been quiet may spend this much of its allowance at once.
const BURST: Duration = Duration::from_secs(5);

pub struct Rates {
    per_second: NonZeroU32,
    /// When each caller's requests so far would have ended, had they come at the allowed pace.
    paid_until: Mutex<HashMap<String, Instant>>,
}

impl Rates {
    pub fn new(per_second: NonZeroU32) -> Self {
        Self { per_second, paid_until: Mutex::default() }
    }

    pub fn admit(&self, caller: &str, now: Instant) -> Result<()> {
        let mut callers = self.paid_until.lock();
        if !callers.contains_key(caller) {
            callers.retain(|_, until| *until > now);
        }
        let paid_until = callers.entry(caller.into()).or_insert(now);
        let with_this = now.max(*paid_until) + Duration::from_secs(1) / self.per_second.get();
        if with_this > now + BURST {
            let message = format!("{caller} has sent more than {} requests a second", self.per_second);
            return Err(Error::new(ErrorKind::Throttled, message)
                .safe("nothing was changed")
                .hint("the same in a second, or raise access.requests_per_second"));
        }
        *paid_until = with_this;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_gets_a_burst_and_then_its_rate_and_costs_others_nothing() {
        let rates = Rates::new(10.try_into().unwrap());
        let start = Instant::now();
        let admitted = |caller, seconds| {
            (0..1000).filter(|_| rates.admit(caller, start + Duration::from_secs(seconds)).is_ok()).count()
        };
        assert_eq!([admitted("a", 0), admitted("b", 0), admitted("a", 0)], [50, 50, 0]);
        assert_eq!([admitted("a", 1), admitted("a", 3), admitted("a", 3600)], [10, 20, 50]);
    }
}
