//! `tidewell profile`: how disordered and how repetitive each source is.
//!
//! A row's lateness is how far its partition had already come when it arrived. The frontier waits for the slowest
//! partition, so how far partitions are from each other does not count.

use std::hash::BuildHasher;
use std::time::Duration;

use arrow::array::Array;
use foldhash::{HashMap, HashSet};
use indicatif::HumanCount;
use tidewell_dataflows::{Plan, SourcePlan};
use tidewell_model::{ChangeBatch, Op, Result};
use tidewell_sources::{Order, counted};

use super::print;
use crate::terminal;

/// The recommended allowance leaves at most this share of rows late.
const LATE_SHARE: f64 = 0.001;

#[derive(Default)]
struct Profile {
    rows: u64,
    rejected: usize,
    identities: HashSet<u64>,
    hasher: foldhash::quality::RandomState,
    /// By partition and table.
    streams: HashMap<(String, String), Stream>,
    /// For each row that was not a repeat: in microseconds, or in rows where there is no time.
    lateness: Vec<u64>,
    lacks_times: bool,
}

/// The rows that were the highest so far when they came: their positions, and the clock when they did.
#[derive(Default)]
struct Stream {
    rows: i64,
    highs: Vec<(tidewell_model::position::Packed, i64)>,
}

impl Profile {
    fn add(&mut self, partition: &str, table: &str, batch: &ChangeBatch) {
        let stream = self.streams.entry((partition.to_string(), table.to_string())).or_default();
        self.rows += batch.len() as u64;
        self.lacks_times |= batch.times.null_count() > 0;
        for row in 0..batch.len() {
            let position = batch.position(row);
            stream.rows += 1;
            // A snapshot's rows are in no order, and none of them is ever late for another.
            if !self.identities.insert(self.hasher.hash_one((table, batch.key(row), position)))
                || batch.op(row) == Op::Read
            {
                continue;
            }
            let time = batch.times.is_valid(row).then(|| batch.times.value(row));
            let overtaken_by = stream.highs.partition_point(|(high, _)| high[..] <= *position);
            let behind = match (time, stream.highs.get(overtaken_by), stream.highs.last()) {
                (Some(time), Some(_), Some((_, newest))) => newest.saturating_sub(time),
                (None, Some((_, first)), _) => stream.rows - first,
                _ => {
                    stream.highs.push((position.into(), time.unwrap_or(stream.rows)));
                    0
                }
            };
            self.lateness.push(behind.max(0) as u64);
        }
    }

    fn report(mut self, source: &SourcePlan) -> String {
        self.lateness.sort_unstable();
        let share =
            |count: u64, of: u64| format!("{} ({:.2}%)", HumanCount(count), 100.0 * count as f64 / of.max(1) as f64);
        let (duplicates, distinct) = (self.rows - self.identities.len() as u64, self.lateness.len() as u64);
        let later_than =
            |allowance: u64| distinct - self.lateness.partition_point(|behind| *behind <= allowance) as u64;
        let percentile = |share: f64| {
            self.lateness.get((distinct.saturating_sub(1) as f64 * share).ceil() as usize).copied().unwrap_or(0)
        };
        let spell = |amount: u64| match self.lacks_times {
            true => counted(HumanCount(amount), "row"),
            false => format!("{:?}", Duration::from_millis(amount.div_ceil(1000))),
        };
        let mut rows = vec![
            ("changes", HumanCount(self.rows).to_string()),
            ("duplicates", share(duplicates, self.rows)),
            ("unreadable", HumanCount(self.rejected as u64).to_string()),
        ];
        let mut advice = "Its rows are taken in the order that they come, so max_lateness does not apply.".to_string();
        if matches!(source.spec.order, Order::Log | Order::Event) {
            let allowed =
                if self.lacks_times { source.max_lateness_rows } else { source.max_lateness.as_micros() as u64 };
            rows.extend([
                ("out of order", share(later_than(0), distinct)),
                ("90% are behind by at most", spell(percentile(0.9))),
                ("99% are behind by at most", spell(percentile(0.99))),
                ("99.9% are behind by at most", spell(percentile(1.0 - LATE_SHARE))),
                ("the latest is behind by", spell(percentile(1.0))),
                ("could be late with this config", share(later_than(allowed), distinct)),
            ]);
            let setting = match round_up(percentile(1.0 - LATE_SHARE)) {
                0 => "max_lateness = 0".to_string(),
                rows if self.lacks_times => format!("max_lateness_rows = {rows}"),
                micros if micros < 1_000_000 => format!("max_lateness = \"{}ms\"", micros.div_ceil(1000)),
                micros => format!("max_lateness = \"{}s\"", micros / 1_000_000),
            };
            advice = format!(
                "Recommended: {setting}\nThat leaves at most one row in a thousand late. A late row still counts; it is only marked."
            );
        }
        let rows: Vec<_> = rows.into_iter().map(|(name, figure)| vec![format!("  {name}"), figure]).collect();
        format!("Source {}\n{}{advice}\n", source.spec.name, terminal::table(&rows))
    }
}

/// The next of 1, 2, 5, 10, 20 and so on.
fn round_up(amount: u64) -> u64 {
    let power = amount.checked_ilog10().map_or(0, |digits| 10u64.pow(digits));
    [1, 2, 5, 10].map(|step| power.saturating_mul(step)).into_iter().find(|round| *round >= amount).unwrap_or(amount)
}

pub fn profile(plan: &Plan, messages_max: u64) -> Result<()> {
    for source in &plan.sources {
        let mut source = source.clone();
        source.spec.on_error = tidewell_sources::OnError::Reject;
        let mut profile = Profile::default();
        tidewell_dataflows::sample(plan, &source, messages_max, |partition, decoded| {
            profile.rejected += decoded.rejects.len();
            decoded.batches.iter().for_each(|(table, batch)| profile.add(partition, table, batch));
        })?;
        print(&profile.report(&source))?;
    }
    Ok(())
}
