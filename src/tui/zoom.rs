//! How long a time the graphs show.

use std::time::Duration;

use super::command::Direction;
use super::data::Data;
use crate::model::units::DAY;
use crate::model::{RESOLUTIONS, Timestamp};

const fn minutes(count: u64) -> Duration {
    Duration::from_secs(60 * count)
}

pub const SPANS: [Duration; 9] = [
    minutes(1),
    minutes(2),
    minutes(5),
    minutes(10),
    minutes(30),
    minutes(60),
    minutes(360),
    DAY,
    DAY.saturating_mul(7),
];
/// The steps of the zoom keys.
const STOPS: [Duration; 6] = [minutes(2), minutes(10), minutes(60), minutes(360), DAY, DAY.saturating_mul(7)];
/// A graph that fits itself to its wakes shows about this many of the latest.
const WAKES_FITTED: usize = 100;
/// A graph that fits itself to its measurements goes no further back than this.
const LONGEST_FITTED: Duration = RESOLUTIONS[0].reach;

/// The time that the user has chosen. Without one, each graph shows as long a time as its data fills.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Zoom(pub Option<Duration>);

impl Zoom {
    /// The next longer or shorter time, from the one that is on screen.
    pub fn step(shown: Duration, direction: Direction) -> Self {
        let next = match direction {
            Direction::Next => STOPS.into_iter().find(|stop| *stop > shown),
            Direction::Previous => STOPS.into_iter().rfind(|stop| *stop < shown),
        };
        Self(next.or(Some(shown)))
    }

    /// How much of the history the graphs may need.
    pub fn fetched(self) -> Duration {
        self.0.unwrap_or(LONGEST_FITTED).max(LONGEST_FITTED)
    }

    pub fn of_wakes(self, data: &Data) -> Shown {
        let oldest = data.all_wakes().rev().take(WAKES_FITTED).last().map(|wake| wake.restore.at);
        self.fitted(oldest, SPANS[SPANS.len() - 1], data.now)
    }

    pub fn of_host(self, data: &Data) -> Shown {
        self.fitted(data.host_points().next().map(|point| point.at), LONGEST_FITTED, data.now)
    }

    /// For the graphs of the VM whose page is open.
    pub fn of_vm(self, data: &Data) -> Shown {
        self.fitted(data.inspection.graphs.points.first().map(|point| point.at), LONGEST_FITTED, data.now)
    }

    fn fitted(self, oldest: Option<Timestamp>, longest: Duration, now: Timestamp) -> Shown {
        let (None, Some(oldest)) = (self.0, oldest) else {
            return Shown { span: self.0.unwrap_or(SPANS[0]), outgrown_at: None };
        };
        match SPANS.into_iter().find(|span| *span < longest && now < oldest + *span) {
            Some(span) => Shown { span, outgrown_at: Some(oldest + span) },
            None => Shown { span: longest, outgrown_at: None },
        }
    }
}

/// The time that one graph shows.
#[derive(Debug, Clone, Copy)]
pub struct Shown {
    pub span: Duration,
    /// When its oldest data would leave it, so that it shows a longer time.
    pub outgrown_at: Option<Timestamp>,
}
