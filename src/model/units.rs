//! Sizes and durations, read as people write them and shown as people read them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Error, Result, text};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
pub const DAY: Duration = Duration::from_secs(86_400);

/// These bounds keep all arithmetic on sizes and deadlines far from overflow.
const MAX_SIZE: u64 = 1 << 60;
const MAX_SPAN: Duration = Duration::from_secs(1000 * 366 * 86_400);

/// Bytes. JSON carries a number, and also reads text such as `"256MiB"`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = Error;

    fn from_str(size: &str) -> Result<Self> {
        match size.trim().parse::<ByteSize>() {
            Ok(ByteSize(bytes)) if bytes <= MAX_SIZE => Ok(Self(bytes)),
            _ => Err(Error::invalid(format!("{} is not a size", text::quote(size)))
                .hint("a number and a unit, such as 256MiB or 2GB")),
        }
    }
}

/// Three significant figures at most: `48 MiB`, `1.2 GiB`.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let precise = format!("{:.1}", ByteSize(self.0).display().iec());
        match precise.find('.') {
            Some(1) => f.pad(&precise.replace(".0", "")),
            _ => f.pad(&format!("{:.0}", ByteSize(self.0).display().iec())),
        }
    }
}

/// A finite length of time. JSON carries text such as `"30d"`, and also reads a number of seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = Error;

    fn from_str(span: &str) -> Result<Self> {
        // A lone `M` means months to humantime and minutes to most people, so neither is guessed.
        let ambiguous = span.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M");
        match humantime::parse_duration(&span.trim().to_lowercase()) {
            Ok(duration) if duration <= MAX_SPAN && !ambiguous => Ok(Self(duration)),
            _ => Err(Error::invalid(format!("{} is not a duration", text::quote(span)))
                .hint("a number and a unit, such as 90s, 5m or 30d")),
        }
    }
}

/// Exact, with days as the largest unit: `30d`, `1h 30m`.
impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let days = self.0.as_secs() / DAY.as_secs();
        let rest = self.0 - Duration::from_secs(days * DAY.as_secs());
        let text = if days == 0 {
            humantime::format_duration(rest).to_string()
        } else if rest.is_zero() {
            format!("{days}d")
        } else {
            format!("{days}d {}", humantime::format_duration(rest))
        };
        f.pad(&text)
    }
}

/// A length of time, or no limit at all (`forever`, `never`).
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Limit {
    After(Duration),
    #[default]
    Never,
}

impl Limit {
    pub fn duration(self) -> Option<Duration> {
        match self {
            Self::After(duration) => Some(duration),
            Self::Never => None,
        }
    }
}

impl FromStr for Limit {
    type Err = Error;

    fn from_str(limit: &str) -> Result<Self> {
        match limit.trim().to_lowercase().as_str() {
            "forever" | "never" => Ok(Self::Never),
            _ => limit.parse().map(|Span(duration)| Self::After(duration)),
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::After(duration) => Span(*duration).fmt(f),
            Self::Never => f.pad("forever"),
        }
    }
}

/// How long a VM may have nothing to do before it sleeps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Idle {
    After(Duration),
    /// The policy chooses when it sleeps, and whether it stands by.
    Auto,
    Never,
}

impl FromStr for Idle {
    type Err = Error;

    fn from_str(idle: &str) -> Result<Self> {
        if idle.trim().eq_ignore_ascii_case("auto") {
            return Ok(Self::Auto);
        }
        match idle.parse() {
            Ok(Limit::After(duration)) => Ok(Self::After(duration)),
            Ok(Limit::Never) => Ok(Self::Never),
            Err(error) => {
                Err(Error { hint: None, ..error }.hint("a duration such as 90s or 5m, auto, or never"))
            }
        }
    }
}

impl fmt::Display for Idle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::After(duration) => Span(*duration).fmt(f),
            Self::Auto => f.pad("auto"),
            Self::Never => Limit::Never.fmt(f),
        }
    }
}

macro_rules! serialize_as_text {
    ($($unit:ty),+) => {$(
        impl Serialize for $unit {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    )+};
}
serialize_as_text!(Span, Limit, Idle);

macro_rules! deserialize_text_or_number {
    ($($unit:ty: $suffix:literal, $expected:literal;)+) => {$(
        impl<'de> Deserialize<'de> for $unit {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                #[derive(Deserialize)]
                #[serde(untagged, expecting = $expected)]
                enum Written {
                    Number(u64),
                    Text(String),
                }
                let text = match Written::deserialize(deserializer)? {
                    Written::Number(number) => format!("{number}{}", $suffix),
                    Written::Text(text) => text,
                };
                text.parse().map_err(|error| serde::de::Error::custom(format!("{error}; {}", $expected)))
            }
        }
    )+};
}
deserialize_text_or_number! {
    Size: "", "expected a size such as \"256MiB\"";
    Span: "s", "expected a duration such as \"5m\"";
    Limit: "s", "expected a duration such as \"30d\", or \"forever\"";
    Idle: "s", "expected a duration such as \"5m\", \"auto\" or \"never\"";
}

/// The two largest units, as a countdown shows them: `29d 23h`, `3h 02m`, `0m 40s`.
pub fn countdown(left: Duration) -> String {
    let seconds = left.as_secs();
    let days = seconds / 86_400;
    let hours = seconds / 3600 % 24;
    let minutes = seconds / 60 % 60;
    if days > 0 {
        format!("{days}d {hours:02}h")
    } else if hours > 0 {
        format!("{hours}h {minutes:02}m")
    } else {
        format!("{minutes}m {:02}s", seconds % 60)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn sizes_and_durations_read_as_people_write_them() {
        for (text, bytes) in [("256MiB", 256 * MIB), (" 512 MB ", 512_000_000), ("1.5gib", 3 * GIB / 2)] {
            assert_eq!(text.parse(), Ok(Size(bytes)));
        }
        for (text, seconds) in [("90s", 90), ("5 min", 300), ("30 Days", 30 * 86_400), ("1.5h", 5400)] {
            assert_eq!(text.parse(), Ok(Span(Duration::from_secs(seconds))));
        }
        assert_eq!("Forever".parse(), Ok(Limit::Never));
        assert_eq!([" Auto", "never"].map(str::parse), [Ok(Idle::Auto), Ok(Idle::Never)]);
    }

    #[test]
    fn nonsense_is_refused() {
        for bad in ["", "lots", "-1GiB", "1e99EB", "99999999999999999999 GiB", "NaN"] {
            assert!(bad.parse::<Size>().is_err(), "{bad}");
        }
        for bad in ["", "soon", "5", "-3d", "5M", "9999999999 years"] {
            assert!(bad.parse::<Span>().is_err(), "{bad}");
        }
    }

    #[test]
    fn figures_are_shown_briefly() {
        let shown = [0, 48 * MIB, GIB, 1229 * MIB].map(|bytes| Size(bytes).to_string());
        assert_eq!(shown, ["0 B", "48 MiB", "1 GiB", "1.2 GiB"]);
        assert_eq!(countdown(30 * DAY - Duration::from_secs(1)), "29d 23h");
    }

    proptest! {
        #![proptest_config(crate::model::seeded(256))]

        #[test]
        fn a_span_reads_back_exactly(millis in 0..10_000_000_000_000u64) {
            let span = Span(Duration::from_millis(millis));
            prop_assert_eq!(span.to_string().parse(), Ok(span));
        }

        #[test]
        fn what_parses_is_within_bounds(text in "[0-9.]{0,22} ?(s|d|y|GiB|EB|é)?") {
            prop_assert!(text.parse::<Size>().map_or(true, |size| size.0 <= MAX_SIZE));
            prop_assert!(text.parse::<Span>().map_or(true, |span| span.0 <= MAX_SPAN));
        }
    }
}
