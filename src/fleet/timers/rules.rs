//! Which of a VM's timers falls due next. These rules read no clock and change nothing.

use std::time::Duration;

use crate::fleet::registry::Entry;
use crate::fleet::request::Timer;
use crate::model::VmState;
use crate::model::auto_idle::TIMER_LEAD;
use crate::model::config::RetentionConfig;
use crate::model::retention::{Due, Moment};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(60);

/// Timers of different kinds are tried, and tried again, independently of each other.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Retention,
    Snapshot,
    Alarm,
    Checkpoint,
    Standby,
}

impl Kind {
    pub fn of(timer: &Timer) -> Self {
        match timer {
            Timer::Retention(_) => Self::Retention,
            Timer::ExpireSnapshot(_) => Self::Snapshot,
            Timer::WarmAhead | Timer::Alarm => Self::Alarm,
            Timer::Checkpoint => Self::Checkpoint,
            Timer::ReviewStandby => Self::Standby,
        }
    }
}

/// What has been done about a VM's timers since the orchestrator started.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Progress {
    /// The start of the countdown whose warning has been given, or whose renewal has been given up.
    pub warned_for: Option<Moment>,
    /// The alarm for which the VM has been unpacked.
    pub warmed_for: Option<Moment>,
    pub attempts: Vec<Attempt>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Attempt {
    pub kind: Kind,
    /// The `since` of the VM's record. Failures are forgotten when that moves.
    pub since: Moment,
    pub failures: u32,
    /// Absent while the attempt is under way.
    pub retry_at: Option<Moment>,
}

/// The next timer of each kind, whatever has become of earlier attempts.
pub fn pending(entry: &Entry, progress: &Progress, config: &RetentionConfig) -> Vec<(Moment, Timer)> {
    let warned = progress.warned_for == Some(entry.record.since);
    let retention = entry.countdown(warned).next(config).map(|(at, due)| (at, Timer::Retention(due)));
    let timers = [
        retention,
        snapshot_expiry(entry, config),
        alarm(entry, progress),
        checkpoint(entry),
        standby_review(entry),
    ];
    timers.into_iter().flatten().collect()
}

/// The timer to fire next. One that is under way is left out, and one that failed waits for its retry.
pub fn next(entry: &Entry, progress: &Progress, config: &RetentionConfig) -> Option<(Moment, Timer)> {
    let timers = pending(entry, progress, config).into_iter().filter_map(|(at, timer)| {
        let attempt = progress.attempts.iter().find(|attempt| attempt.kind == Kind::of(&timer));
        let Some(attempt) = attempt else { return Some((at, timer)) };
        let retry_at = attempt.retry_at?;
        Some((if attempt.since == entry.record.since { at.max(retry_at) } else { at }, timer))
    });
    timers.min_by_key(|(at, _)| *at)
}

/// When a timer that has just failed is tried again. `jitter` is a random fraction from 0 to 1.
pub fn retry_at(
    entry: &Entry,
    timer: &Timer,
    failures: u32,
    jitter: f64,
    now: Moment,
    config: &RetentionConfig,
) -> Moment {
    let back_off = FIRST_RETRY.saturating_mul(2u32.saturating_pow(failures - 1)).min(SLOWEST_RETRY);
    // The jitter keeps VMs that failed together from all trying again together.
    let retry_at = now + back_off.mul_f64(1.0 + jitter / 4.0);
    match timer {
        // The last try of a renewal is at the deadline itself.
        Timer::Retention(Due::Renew) => match entry.countdown(false).deadline(config) {
            Some(deadline) if deadline > now => retry_at.min(deadline),
            _ => retry_at,
        },
        Timer::Checkpoint => retry_at.max(now + entry.record.checkpoint_every.duration().unwrap_or_default()),
        _ => retry_at,
    }
}

fn snapshot_expiry(entry: &Entry, config: &RetentionConfig) -> Option<(Moment, Timer)> {
    // An expired or removed VM comes back whole, so its snapshots wait with it.
    if matches!(entry.record.state(), VmState::Expired | VmState::Removed) {
        return None;
    }
    let expiring = entry.snapshots().filter_map(|snapshot| Some((entry.expiry_of(snapshot)?, snapshot)));
    let unprotected = expiring.filter(|(_, snapshot)| !entry.is_protected(snapshot));
    let (expiry, snapshot) = unprotected.min_by_key(|(expiry, _)| *expiry)?;
    Some((expiry + config.grace.0, Timer::ExpireSnapshot(snapshot.id.clone())))
}

fn alarm(entry: &Entry, progress: &Progress) -> Option<(Moment, Timer)> {
    let record = &entry.record;
    let at = record.schedule.wakes_at?;
    if record.schedule.held || record.adopted_by().is_some() {
        return None;
    }
    match record.state() {
        VmState::Hibernated if progress.warmed_for != Some(at) => {
            Some((at.before(TIMER_LEAD), Timer::WarmAhead))
        }
        VmState::Hibernated | VmState::Running => Some((at, Timer::Alarm)),
        _ => None,
    }
}

fn standby_review(entry: &Entry) -> Option<(Moment, Timer)> {
    if entry.record.state() != VmState::Hibernated {
        return None;
    }
    Some((entry.standby_state()?.review_at?, Timer::ReviewStandby))
}

/// The interval counts from the end of the last capture, so that a slow one cannot keep the guest paused for good.
fn checkpoint(entry: &Entry) -> Option<(Moment, Timer)> {
    let record = &entry.record;
    if record.state() != VmState::Running || record.temporary.is_some() {
        return None;
    }
    let captured_at = entry.head().map(|head| head.since).unwrap_or_default();
    Some((captured_at.max(record.since) + record.checkpoint_every.duration()?, Timer::Checkpoint))
}
