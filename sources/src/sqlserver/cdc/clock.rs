//! Commit times. SQL Server records them in its local time, with no zone.

use chrono::{DateTime, LocalResult, Offset, TimeDelta, TimeZone};
use chrono_tz::Tz;
use tidewell_model::{Error, Result};

/// Commit times can step back by less than this without a change of the clocks.
const JITTER_MICROS: i64 = 60_000_000;

#[derive(Clone, Copy)]
pub struct Clock(Tz);

impl Clock {
    /// Takes the configured zone, or else UTC, provided that it agrees with the server's clock at `now`.
    pub fn new(zone: Option<Tz>, now: i64, offset_minutes: i64) -> Result<Self> {
        let clock = Self(zone.unwrap_or(Tz::UTC));
        if clock.offset_minutes(now) == offset_minutes {
            return Ok(clock);
        }
        Err(Error::usage(format!("the server's clock is {offset_minutes:+} minutes from UTC, and {} is not", clock.0))
            .detail("SQL Server records commit times without a zone.")
            .hint("Set `time_zone` on the source to the server's zone, such as \"Europe/Berlin\"."))
    }

    /// A zone that has this offset at `now`, and if possible at all times.
    pub fn zone_with(now: i64, offset_minutes: i64) -> Option<Tz> {
        let fitting =
            chrono_tz::TZ_VARIANTS.into_iter().filter(|zone| Self(*zone).offset_minutes(now) == offset_minutes);
        fitting.min_by_key(|zone| !zone.name().starts_with("Etc/"))
    }

    fn offset_minutes(self, utc: i64) -> i64 {
        let time = DateTime::from_timestamp_micros(utc).unwrap_or_default();
        i64::from(self.0.offset_from_utc_datetime(&time.naive_utc()).fix().local_minus_utc()) / 60
    }

    /// When the clocks go back, an hour comes twice. The commit before, at `previous`, tells which this is: the log
    /// has an entry at least every five minutes, so the step back can't be missed.
    pub fn to_utc(self, local: i64, previous: i64) -> i64 {
        let time = DateTime::from_timestamp_micros(local).unwrap_or_default().naive_utc();
        match self.0.from_local_datetime(&time) {
            LocalResult::Single(time) => time.timestamp_micros(),
            LocalResult::Ambiguous(first, _) if first.timestamp_micros() + JITTER_MICROS >= previous => {
                first.timestamp_micros()
            }
            LocalResult::Ambiguous(_, second) => second.timestamp_micros(),
            // The clocks were late in going forward, so yesterday's offset still held.
            LocalResult::None => {
                local - 60_000_000 * self.offset_minutes((time - TimeDelta::days(1)).and_utc().timestamp_micros())
            }
        }
    }
}
