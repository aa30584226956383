//! A rate limit that allows a burst.

use std::time::{Duration, Instant};

pub struct Pace {
    step: Duration,
    burst: u32,
    /// When all turns so far would have been taken at the steady rate.
    caught_up_at: Instant,
}

impl Pace {
    pub fn new(step: Duration, burst: u32) -> Self {
        Self { step, burst, caught_up_at: Instant::now() }
    }

    /// Takes a turn, and says how long to wait for it.
    pub fn reserve(&mut self, now: Instant) -> Duration {
        self.caught_up_at = self.caught_up_at.max(now) + self.step;
        (self.caught_up_at - now).saturating_sub(self.step * self.burst)
    }

    pub fn has_turn(&self, now: Instant) -> bool {
        self.caught_up_at + self.step <= now + self.step * self.burst
    }

    /// Takes a turn if one is free now.
    pub fn allows(&mut self, now: Instant) -> bool {
        let is_free = self.reserve(now).is_zero();
        if !is_free {
            self.caught_up_at -= self.step;
        }
        is_free
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_and_the_rest_keeps_the_steady_rate() {
        let (second, mut pace) = (Duration::from_secs(1), Pace::new(Duration::from_secs(1), 3));
        let now = Instant::now();
        assert_eq!((0..100).filter(|_| pace.allows(now)).count(), 3);
        assert_eq!((0..100).filter(|_| pace.allows(now + 2 * second)).count(), 2);
        assert_eq!(pace.reserve(now + 2 * second), second);
    }
}
