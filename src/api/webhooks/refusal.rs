//! Why a receiver did not take a message, and what it asked of the sender.

use std::time::{Duration, SystemTime};

use reqwest::{Response, StatusCode, header};

use crate::model::Error;

/// The most that `Retry-After` is obeyed for, so that one mistaken answer cannot silence a receiver for days.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);

pub enum Refusal {
    /// It answered 410, and wants no more messages.
    Gone,
    /// It may take the message later. `retry_after` is zero unless it asked to be left alone.
    Temporary { error: Error, retry_after: Duration },
}

impl Refusal {
    /// `None` if the receiver took the message.
    pub fn of(response: &Response) -> Option<Self> {
        let status = response.status();
        if status.is_success() {
            return None;
        }
        if status == StatusCode::GONE {
            return Some(Self::Gone);
        }
        let header = response.headers().get(header::RETRY_AFTER).and_then(|value| value.to_str().ok());
        let retry_after = header.and_then(|value| parse_retry_after(value, SystemTime::now()));
        Some(Self::Temporary {
            error: Error::unavailable(format!("it answered {status}")),
            retry_after: retry_after.unwrap_or_default(),
        })
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Temporary { error, retry_after: Duration::ZERO }
    }
}

/// The header holds a number of seconds or an HTTP date.
fn parse_retry_after(value: &str, now: SystemTime) -> Option<Duration> {
    let value = value.trim();
    let wait = if !value.is_empty() && value.bytes().all(|byte| byte.is_ascii_digit()) {
        // Digits fail to parse only if the number is too large.
        Duration::from_secs(value.parse().unwrap_or(u64::MAX))
    } else {
        httpdate::parse_http_date(value).ok()?.duration_since(now).unwrap_or_default()
    };
    Some(wait.min(LONGEST_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date_and_at_most_an_hour() {
        let now = httpdate::parse_http_date("Sun, 06 Nov 1994 08:49:00 GMT").unwrap();
        for (value, seconds) in [
            ("120", Some(120)),
            (" 0 ", Some(0)),
            ("86400", Some(3600)),
            ("99999999999999999999999", Some(3600)),
            ("Sun, 06 Nov 1994 08:49:37 GMT", Some(37)),
            ("Sunday, 06-Nov-94 08:49:37 GMT", Some(37)),
            ("Sat, 05 Nov 1994 08:49:37 GMT", Some(0)),
            ("Fri, 31 Dec 9999 23:59:59 GMT", Some(3600)),
            ("", None),
            ("-5", None),
            ("1.5", None),
            ("soon", None),
        ] {
            assert_eq!(parse_retry_after(value, now), seconds.map(Duration::from_secs), "{value:?}");
        }
    }
}
