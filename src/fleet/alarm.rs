//! The verbs by which a guest arranges its own sleep: `keep-awake` and `sleep-until`.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::driver::Driver;
use super::vigil::Vigil;
use super::{Fleet, GuestReply, GuestRequest};
use crate::host;
use crate::model::units::{Limit, Span};
use crate::model::{Error, Result, Timestamp, VmId, text};

pub const SLEEP_UNTIL: &str = "sleep-until";
const SLEEP_USAGE: &str =
    "sleep-until TIME|DURATION    sleep now, and be woken then (2030-01-31T09:00:00Z, or 8h)";
const AWAKE_USAGE: &str = "keep-awake DURATION|off      do not fall asleep for so long";

fn only_argument<'a>(request: &'a GuestRequest, usage: &str) -> Result<&'a str> {
    match request.argv.as_slice() {
        [_, argument] => Ok(argument.trim()),
        _ => Err(Error::invalid("it takes one argument").hint(format!("torpor-guest {usage}"))),
    }
}

/// How long from `now` until a time in RFC 3339, with any offset, or a duration.
fn parse_wait(when: &str, now: Timestamp) -> Result<Duration> {
    if let Ok(Span(wait)) = when.trim_start_matches('+').parse() {
        return Ok(wait);
    }
    let date = || {
        let (local, offset) = when.split_at_checked(when.len().checked_sub(6)?)?;
        let Some(sign @ (b'+' | b'-')) = offset.bytes().next() else {
            return humantime::parse_rfc3339_weak(when).ok();
        };
        let (hours, minutes) = offset[1..].split_once(':')?;
        let minutes = u64::from(hours.parse::<u8>().ok()?) * 60 + u64::from(minutes.parse::<u8>().ok()?);
        let (local, offset) = (humantime::parse_rfc3339_weak(local).ok()?, Duration::from_secs(minutes * 60));
        if sign == b'+' { local.checked_sub(offset) } else { local.checked_add(offset) }
    };
    match date().map(Timestamp::from) {
        Some(date) if date > now => Ok(date.since(now)),
        Some(date) => Err(Error::invalid(format!("{date} has passed"))),
        None => Err(Error::invalid(format!("{} is neither a time nor a duration", text::quote(when)))
            .hint("2030-01-31T09:00:00Z, or 8h")),
    }
}

impl Fleet {
    pub(super) fn offer_sleep_verbs(self: &Arc<Self>) {
        let fleet = self.clone();
        self.on_guest_verb("keep-awake", AWAKE_USAGE, move |id, request| {
            let fleet = fleet.clone();
            async move { fleet.stay_awake(id, &request).await.unwrap_or_else(GuestReply::from) }
        });
        let fleet = self.clone();
        self.on_guest_verb(SLEEP_UNTIL, SLEEP_USAGE, move |id, request| {
            let fleet = fleet.clone();
            async move { fleet.set_alarm(id, &request).await.unwrap_or_else(GuestReply::from) }
        });
    }

    /// During a wake or a sleep the caller may be a hook that the VM's task waits for, so the work is only queued.
    async fn call_for_guest(
        self: &Arc<Self>,
        id: VmId,
        work: impl for<'a> FnOnce(&'a mut Driver) -> BoxFuture<'a, Result<()>> + Send + 'static,
    ) -> Result<()> {
        let is_settled = self.roster.lock().entries.get(&id).is_some_and(|entry| entry.phase.is_none());
        let fleet = self.clone();
        let done = tokio::spawn(async move { fleet.call(&id.into(), work).await });
        match is_settled {
            true => done.await?,
            false => Ok(()),
        }
    }

    async fn stay_awake(self: &Arc<Self>, id: VmId, request: &GuestRequest) -> Result<GuestReply> {
        let longest = self.settings.config.idle.longest_keep_awake;
        let until = match only_argument(request, AWAKE_USAGE)? {
            "off" => None,
            span => match span.parse::<Span>()? {
                span if span <= longest => Some(self.clock.now() + span.0),
                span => {
                    return Err(Error::invalid(format!(
                        "a guest can stay awake for {longest} at a time, not {span}"
                    ))
                    .hint("a shorter time, and ask again before it ends"));
                }
            },
        };
        self.call_for_guest(id, move |vm| Box::pin(async move { vm.stay_awake(until) })).await?;
        Ok(GuestReply::line(match until {
            Some(until) => format!("awake until {}", self.clock.date_of(until)),
            None => "free to sleep".into(),
        }))
    }

    async fn set_alarm(self: &Arc<Self>, id: VmId, request: &GuestRequest) -> Result<GuestReply> {
        let wait = parse_wait(only_argument(request, SLEEP_USAGE)?, host::now())?;
        let (vm, at) = (self.vm(&id.clone().into())?, self.clock.now() + wait);
        if !vm.renew && vm.retain <= Limit::After(wait) {
            return Err(Error::conflict(format!("this VM would expire first, after {}", vm.retain))
                .hint("an earlier time"));
        }
        self.call_for_guest(id, move |vm| Box::pin(async move { vm.set_alarm(at) })).await?;
        Ok(GuestReply::line(format_args!("sleeping until {}", self.clock.date_of(at))))
    }

    /// Sleeps now, or else as soon as no command is attached and nothing else of the host's needs the VM.
    pub(super) async fn sleep_as_asked(self: &Arc<Self>, id: &VmId, vigil: &Vigil) {
        vigil.update(|signs| signs.asked_to_sleep = true);
        // The VM's watcher comes to the same decision, and reports a failure.
        let _ = self.call_for_guest(id.clone(), |vm| Box::pin(vm.sleep_if_idle())).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wake_time_is_a_duration_or_a_date_in_any_zone() {
        let now = Timestamp::from(humantime::parse_rfc3339("2030-01-31T08:00:00Z").unwrap());
        let same =
            ["1h", "+60 min", "2030-01-31T09:00:00Z", "2030-01-31 09:00:00", "2030-01-31T10:30:00+01:30"];
        for when in same.into_iter().chain(["2030-01-31T04:00:00-05:00"]) {
            assert_eq!(parse_wait(when, now), Ok(Duration::from_secs(3600)), "{when}");
        }
        for when in ["", "soon", "2030-01-31T07:00:00Z", "2030-01-31T09:00:00+é:00", "ééééé"] {
            assert!(parse_wait(when, now).is_err(), "{when}");
        }
    }
}
