//! Quiet hours: a daily stretch of wall-clock time in which nobody is woken.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use jiff::civil;
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Invalid, Time, json_string, text};

/// A time of day, HH:MM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, JsonSchema)]
#[schemars(with = "String")]
pub struct ClockTime(pub civil::Time);

impl FromStr for ClockTime {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let clock = if text.trim() == "24:00" { "0:00" } else { text.trim() };
        civil::Time::strptime("%H:%M", clock)
            .map(Self)
            .map_err(|_| Invalid(format!("'{text}' is not a time of day; write HH:MM on the 24-hour clock")))
    }
}

impl fmt::Display for ClockTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.strftime("%H:%M").fmt(f)
    }
}

json_string!(ClockTime);

/// An IANA time zone, such as Europe/Berlin.
#[derive(Clone, Debug, PartialEq, Eq, JsonSchema)]
#[schemars(with = "String")]
pub struct Zone(TimeZone);

impl FromStr for Zone {
    type Err = Invalid;

    fn from_str(name: &str) -> Result<Self, Invalid> {
        TimeZone::get(name.trim()).map(Self).map_err(|_| {
            let known: Vec<String> = jiff::tz::db().available().map(|zone| zone.to_string()).collect();
            let city = format!("/{}", name.trim().replace(' ', "_").to_lowercase());
            let known = || known.iter().map(String::as_str);
            let like = known()
                .find(|zone| zone.to_lowercase().ends_with(&city))
                .or_else(|| text::nearest(name, known()));
            let like = like.unwrap_or("Europe/Berlin");
            Invalid(format!("'{name}' is not an IANA time zone, such as {like}"))
        })
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.iana_name().unwrap_or("UTC"))
    }
}

json_string!(Zone);

/// A daily stretch in which `now` becomes `batch`. It may run over midnight.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct QuietHours {
    pub start: ClockTime,
    /// The first minute that is no longer quiet.
    pub end: ClockTime,
    /// Default: this machine's zone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tz: Option<Zone>,
}

impl QuietHours {
    pub fn zone(&self) -> TimeZone {
        self.tz.as_ref().map_or_else(TimeZone::system, |zone| zone.0.clone())
    }

    pub fn contains(&self, now: Time) -> bool {
        let clock = ClockTime(self.zone().to_datetime(now.timestamp()).time());
        if self.start <= self.end {
            self.start <= clock && clock < self.end
        } else {
            self.start <= clock || clock < self.end
        }
    }

    /// The first moment from `now` on that is not quiet.
    pub fn over_at(&self, now: Time) -> Time {
        // Stepping by the minute is right on days when the end is skipped or comes twice.
        let mut at = now;
        while self.contains(at) {
            at = Time::from_millis(at.millis() - at.millis().rem_euclid(60_000)) + Duration::from_mins(1);
        }
        at
    }
}

impl fmt::Display for QuietHours {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{} ", self.start, self.end)?;
        match &self.tz {
            Some(zone) => zone.fmt(f),
            None => f.write_str("local time"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn berlin(start: &str, end: &str) -> QuietHours {
        QuietHours {
            start: start.parse().unwrap(),
            end: end.parse().unwrap(),
            tz: "europe/berlin".parse().ok(),
        }
    }

    fn at(text: &str) -> Time {
        text.parse().unwrap()
    }

    #[test]
    fn hours_over_midnight_follow_the_wall_clock_across_dst() {
        let night = berlin("22:00", "8:00");
        for (time, quiet) in [
            ("2027-03-27T20:59:59Z", false),
            ("2027-03-27T21:00:00Z", true),
            ("2027-03-28T05:59:59Z", true),
            ("2027-03-28T06:00:00Z", false),
            ("2027-10-31T06:59:59Z", true),
            ("2027-10-31T07:00:00Z", false),
        ] {
            assert_eq!(night.contains(at(time)), quiet, "{time}");
        }
    }

    #[test]
    fn an_end_that_dst_skips_falls_at_the_jump() {
        assert_eq!(berlin("23:00", "02:30").over_at(at("2027-03-27T23:10:07Z")), at("2027-03-28T01:00:00Z"));
    }
}
