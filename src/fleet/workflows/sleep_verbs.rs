//! The verbs by which a guest arranges its own sleep: `keep-awake` and `sleep-until`.

use std::time::Duration;

use crate::fleet::net::{GuestReply, GuestRequest};
use crate::fleet::request::{Request, ScheduleChange};
use crate::fleet::services::Services;
use crate::fleet::shared::Shared;
use crate::host;
use crate::model::units::{Limit, Span};
use crate::model::{Error, Result, Timestamp, VmId, text};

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
    match Timestamp::parse(when) {
        Some(date) if date > now => Ok(date.since(now)),
        Some(date) => Err(Error::invalid(format!("{date} has passed"))),
        None => Err(Error::invalid(format!("{} is neither a time nor a duration", text::quote(when)))
            .hint("2030-01-31T09:00:00Z, or 8h")),
    }
}

pub fn offer(services: &Services) {
    let verbs = &services.tunnels.guest_verbs;
    let shared = services.shared.clone();
    verbs.add("keep-awake", AWAKE_USAGE, move |id, request| {
        let shared = shared.clone();
        async move { keep_awake(&shared, &id, &request).await.unwrap_or_else(GuestReply::from) }
    });
    let shared = services.shared.clone();
    verbs.add("sleep-until", SLEEP_USAGE, move |id, request| {
        let shared = shared.clone();
        async move { sleep_until(&shared, &id, &request).await.unwrap_or_else(GuestReply::from) }
    });
}

async fn keep_awake(shared: &Shared, id: &VmId, request: &GuestRequest) -> Result<GuestReply> {
    let argument = only_argument(request, AWAKE_USAGE)?;
    if argument == "off" {
        shared.send(id, Request::SetSchedule(ScheduleChange::StayAwakeUntil(None))).await?;
        return Ok(GuestReply::line("free to sleep"));
    }
    let span: Span = argument.parse()?;
    let longest = shared.settings().config.idle.longest_keep_awake;
    if span > longest {
        return Err(Error::invalid(format!("a guest can stay awake for {longest} at a time, not {span}"))
            .hint("a shorter time, and ask again before it ends"));
    }
    let until = shared.clock.now() + span.0;
    shared.send(id, Request::SetSchedule(ScheduleChange::StayAwakeUntil(Some(until)))).await?;
    Ok(GuestReply::line(format_args!("awake until {}", shared.clock.date_of(until))))
}

async fn sleep_until(shared: &Shared, id: &VmId, request: &GuestRequest) -> Result<GuestReply> {
    let wait = parse_wait(only_argument(request, SLEEP_USAGE)?, host::now())?;
    let record = shared.registry.record(id)?;
    if !record.renew && record.retain <= Limit::After(wait) {
        return Err(Error::conflict(format!("this VM would expire first, after {}", record.retain))
            .hint("an earlier time"));
    }
    let at = shared.clock.now() + wait;
    shared.send(id, Request::SetSchedule(ScheduleChange::WakeAt(at))).await?;
    let reply = GuestReply::line(format_args!("sleeping until {}", shared.clock.date_of(at)));
    Ok(GuestReply { then_sleep: true, ..reply })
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
