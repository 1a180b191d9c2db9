//! Keeps a process from reading a source far ahead of the others.
//!
//! Rows wait in memory for the partition that is furthest behind. Within a process that one is simply read first.
//! Across processes, each says at the end of an epoch how far it has read, and one that leads by more than an epoch
//! waits for the next cut.

use std::time::{Duration, Instant};

use tidewell_model::Position;

/// The process that is behind may run dry, and then has no cause to close an epoch. So one that waits does, after this.
const WAIT_MAX: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Pace {
    /// How far this process had read at the end of the last two epochs, if it had more to read.
    reached: [Option<Position>; 2],
    /// Partitions beyond this position wait, until this time at the latest.
    limit: Option<(Position, Instant)>,
}

impl Pace {
    /// Keeps how far this process has read as an epoch closes, and hands that on.
    pub fn note(&mut self, reached: Option<Position>) -> Option<Position> {
        self.reached = [self.reached[1].take(), reached.clone()];
        reached
    }

    /// `slowest` is the least that any process noted for that epoch.
    pub fn compare(&mut self, slowest: Option<&Position>, now: Instant) {
        let leads = |slowest: &&Position| self.reached.iter().all(|reached| reached.as_ref() > Some(slowest));
        self.limit = slowest.filter(leads).map(|slowest| (slowest.clone(), now + WAIT_MAX));
    }

    /// Whether to read on in a partition that has come as far as `high`.
    pub fn allows(&self, high: &Position) -> bool {
        self.limit.as_ref().is_none_or(|(limit, _)| high <= limit)
    }

    /// When to close the epoch, if this process is waiting.
    pub fn until(&self) -> Option<Instant> {
        self.limit.as_ref().map(|(_, until)| *until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_process_that_leads_by_more_than_an_epoch_waits() {
        let at = |position: u8| Position(vec![position]);
        let mut pace = Pace::default();
        for (own, slowest, waits) in [(10, 1, false), (20, 2, true), (20, 19, true), (20, 20, false), (30, 25, false)] {
            pace.note(Some(at(own)));
            pace.compare(Some(&at(slowest)), Instant::now());
            assert_eq!((!pace.allows(&at(own)), pace.until().is_some()), (waits, waits), "{own} against {slowest}");
            assert!(pace.allows(&at(0)), "a partition that is behind is always read");
        }
    }
}
