//! Moments and lengths of time, as the wire and the config write them.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::Duration;

use jiff::{SpanRelativeTo, Timestamp};

use crate::{Invalid, json_string};

/// A moment, kept to the millisecond and written to the second: `2027-01-02T15:21:36Z`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, schemars::JsonSchema)]
#[schemars(with = "String")]
pub struct Time(i64);

impl Time {
    pub fn now() -> Self {
        Timestamp::now().into()
    }

    pub const fn from_millis(millis: i64) -> Self {
        Self(millis)
    }

    pub const fn millis(self) -> i64 {
        self.0
    }

    /// This moment as it reads back from the wire.
    pub const fn whole_seconds(self) -> Self {
        Self(self.0 - self.0.rem_euclid(1000))
    }

    /// How long after `earlier` this is; zero if it is not after.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }

    pub fn timestamp(self) -> Timestamp {
        Timestamp::from_millisecond(self.0).unwrap_or(Timestamp::MAX)
    }
}

impl From<Timestamp> for Time {
    fn from(at: Timestamp) -> Self {
        Self(at.as_millisecond())
    }
}

fn millis(length: Duration) -> i64 {
    length.as_millis().try_into().unwrap_or(i64::MAX)
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, length: Duration) -> Self {
        Self(self.0.saturating_add(millis(length)))
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, length: Duration) -> Self {
        Self(self.0.saturating_sub(millis(length)))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.0}", self.timestamp())
    }
}

impl FromStr for Time {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let shaped = matches!(
            text.as_bytes(),
            [_, _, _, _, b'-', _, _, b'-', _, _, b'T', _, _, b':', _, _, b':', _, _, b'Z']
        );
        match text.parse::<Timestamp>() {
            Ok(at) if shaped => Ok(at.into()),
            _ => Err(Invalid::new("a time is written YYYY-MM-DDTHH:MM:SSZ")),
        }
    }
}

json_string!(Time);

/// A length of time with its unit: `30s`, `5m`, `1h30m`, `7d`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, schemars::JsonSchema)]
#[schemars(with = "String")]
pub struct Period(pub Duration);

impl Period {
    /// The most days that can be written, so that every length reads back.
    const LONGEST: Duration = Duration::from_hours(7_304_484 * 24);

    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl FromStr for Period {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        text.trim()
            .to_lowercase()
            .parse::<jiff::Span>()
            .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
            .and_then(Duration::try_from)
            .ok()
            .filter(|length| *length <= Self::LONGEST)
            .map(Self)
            .ok_or_else(|| {
                Invalid(format!("'{text}' is not a duration; give a unit, as in 30s, 5m, 2h or 7d"))
            })
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rest = self.0.as_millis();
        if rest == 0 {
            return f.write_str("0s");
        }
        for (size, unit) in [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s"), (1, "ms")] {
            if rest >= size {
                write!(f, "{}{unit}", rest / size)?;
                rest %= size;
            }
        }
        Ok(())
    }
}

json_string!(Period);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wire_times_have_one_spelling() {
        assert_eq!(Time::from_millis(1_798_903_296_999).to_string(), "2027-01-02T15:21:36Z");
        assert_eq!("2027-01-02T15:21:36Z".parse(), Ok(Time::from_millis(1_798_903_296_000)));
        for bad in ["2027-01-02T15:21:36.2Z", "2027-01-02T15:21:36+00:00", "2027-02-30T15:21:36Z", ""] {
            assert!(bad.parse::<Time>().is_err(), "{bad}");
        }
    }

    #[test]
    fn periods_need_a_unit() {
        for (text, seconds) in [("30s", 30), ("1h30m", 5400), ("7d", 604_800), ("2 Hours", 7200)] {
            assert_eq!(text.parse(), Ok(Period::seconds(seconds)));
        }
        assert_eq!(Period::seconds(5400).to_string(), "1h30m");
        for bad in ["30", "-5m", "1 month", "soon", "7304484d 24h"] {
            assert!(bad.parse::<Period>().is_err(), "{bad}");
        }
    }
}
