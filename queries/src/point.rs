//! Moments in a table's history, and stretches between them.

use std::cmp::Ordering;
use std::str::FromStr;

use tidewell_model::position::FIRST_GENERATION;
use tidewell_model::record::Span;
use tidewell_sources::{lsn, lsn_bytes};

#[derive(Clone, Debug, PartialEq)]
pub enum Point {
    /// Source time, in UTC microseconds.
    Time(i64),
    /// The bytes of a log position that start at [`Log::start`].
    Log(Log, Vec<u8>),
    Commit(u64),
}

/// Whose log a position is in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Log {
    SqlServer,
    Postgres,
    MySql,
}

impl Log {
    /// Tells by the length of a stored position. In a table with no key, most are 16 bytes longer.
    pub(crate) fn of(position: &[u8]) -> Option<Self> {
        match position.len() {
            21 | 27 | 37 | 43 => Some(Self::SqlServer),
            19 | 35 => Some(Self::Postgres),
            23 | 39 => Some(Self::MySql),
            _ => None,
        }
    }

    /// Where a stored position has the part that users know. PostgreSQL's follows that of the transaction before.
    fn start(self) -> usize {
        FIRST_GENERATION.len() + if self == Self::Postgres { size_of::<u64>() } else { 0 }
    }

    pub(crate) fn example(self) -> &'static str {
        match self {
            Self::SqlServer => "a SQL Server LSN such as 00000027:00000758:0005",
            Self::Postgres => "a PostgreSQL LSN such as 0/16B3748",
            Self::MySql => "a MySQL binlog position such as binlog.000002:808",
        }
    }
}

/// What a point is compared with.
#[derive(Clone, Copy)]
pub(crate) struct Moment<'a> {
    pub time: Option<i64>,
    pub position: &'a [u8],
    pub commit: u64,
}

impl FromStr for Point {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let commit = || Some(Self::Commit(text.strip_prefix("commit:")?.parse().ok()?));
        let time = || Some(Self::Time(chrono::DateTime::parse_from_rfc3339(text).ok()?.timestamp_micros()));
        let sql_server =
            || Some(Self::Log(Log::SqlServer, lsn_bytes(lsn(text).filter(|_| text.len() >= 20)?).to_vec()));
        let postgres = || {
            let half = |hex| u32::from_str_radix(hex, 16).ok().map(u64::from);
            let lsn = text
                .split_once('/')
                .map_or_else(|| text.parse().ok(), |(high, low)| Some(half(high)? << 32 | half(low)?))?;
            Some(Self::Log(Log::Postgres, lsn.to_be_bytes().to_vec()))
        };
        let mysql = || {
            let (file, pos) = text.rsplit_once('.')?.1.split_once(':')?;
            Some(Self::Log(
                Log::MySql,
                [&file.parse::<u32>().ok()?.to_be_bytes()[..], &pos.parse::<u64>().ok()?.to_be_bytes()].concat(),
            ))
        };
        commit().or_else(time).or_else(sql_server).or_else(postgres).or_else(mysql).ok_or_else(|| {
            "expected a time such as 2026-01-31T12:00:00Z, commit:N, or a log position such as \
             00000027:00000758:0005, 0/16B3748 or binlog.000002:808"
                .to_string()
        })
    }
}

impl Point {
    /// Where `moment` is relative to this point.
    #[inline]
    fn place(&self, moment: Moment) -> Ordering {
        match self {
            Self::Time(time) => moment.time.cmp(&Some(*time)),
            Self::Log(log, bytes) => moment.position.iter().skip(log.start()).take(bytes.len()).cmp(bytes),
            Self::Commit(commit) => moment.commit.cmp(commit),
        }
    }

    /// Where a file's first and last rows can be, relative to this point.
    fn places(&self, span: &Span) -> (Ordering, Ordering) {
        let (first, last) = (&span.positions.start[..], &span.positions.end[..]);
        // Bounds on whole positions bound a part of them only if all before that part is the same.
        if matches!(self, Self::Log(log, _) if first.get(..log.start()) != last.get(..log.start())) {
            return (Ordering::Less, Ordering::Greater);
        }
        let first = Moment { time: span.times.map(|times| times.0), position: first, commit: span.commits.0 };
        let last = Moment { time: span.times.map(|times| times.1), position: last, commit: span.commits.1 };
        (self.place(first), self.place(last))
    }
}

/// From one point to another, both included.
#[derive(Clone, Debug, Default)]
pub struct Period {
    pub from: Option<Point>,
    pub to: Option<Point>,
    /// Whether `to` is left out after all.
    ends_before: bool,
}

/// How much of a file a period covers.
#[derive(PartialEq)]
pub(crate) enum Cover {
    None,
    Some,
    All,
}

impl Period {
    pub fn new(from: Option<Point>, to: Option<Point>) -> Self {
        Self { from, to, ends_before: false }
    }

    /// All that came before this period, if anything can have.
    pub(crate) fn earlier(&self) -> Option<Self> {
        Some(Self { from: None, to: Some(self.from.clone()?), ends_before: true })
    }

    /// From the start of history to the end of this period.
    pub(crate) fn since_the_start(&self) -> Self {
        Self { from: None, ..self.clone() }
    }

    pub(crate) fn points(&self) -> impl Iterator<Item = &Point> {
        self.from.iter().chain(&self.to)
    }

    fn reaches(&self, place: Ordering) -> bool {
        place.is_lt() || place.is_eq() && !self.ends_before
    }

    #[inline]
    pub(crate) fn contains(&self, moment: Moment) -> bool {
        self.from.as_ref().is_none_or(|from| from.place(moment).is_ge())
            && self.to.as_ref().is_none_or(|to| self.reaches(to.place(moment)))
    }

    pub(crate) fn cover(&self, span: &Span) -> Cover {
        let from = self.from.as_ref().map_or((Ordering::Greater, Ordering::Greater), |from| from.places(span));
        let to = self.to.as_ref().map_or((Ordering::Less, Ordering::Less), |to| to.places(span));
        if from.1.is_lt() || !self.reaches(to.0) {
            Cover::None
        } else if from.0.is_ge() && self.reaches(to.1) {
            Cover::All
        } else {
            Cover::Some
        }
    }
}
