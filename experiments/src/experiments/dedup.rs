//! The cost of exact dedup, and what two usual shortcuts would get wrong on the same input.

use tidewell::Result;

use crate::bench::{Bench, Scale};
use crate::chart::{Chart, count};
use crate::workload::{self, Change, Database, Shape};

const DISTANCE: &str = "greatest distance to the repeat (changes)";
/// Five seconds of the stream.
const WINDOW: u64 = 100_000;

/// The duplicates that a filter lets through, and the good rows that it drops.
fn mistakes(arrivals: &[Change], mut admits: impl FnMut(&Change) -> bool) -> (usize, usize) {
    let mut admitted = vec![None; arrivals.len()];
    arrivals
        .iter()
        .for_each(|change| *admitted[change.number as usize].get_or_insert(0) += usize::from(admits(change)));
    let counts = || admitted.iter().flatten();
    (counts().map(|copies| copies.saturating_sub(1)).sum(), counts().filter(|copies| **copies == 0).count())
}

pub fn run(scale: Scale) -> Result<Chart> {
    let log = Database::new(200_000).run(scale.pick(400_000, 2_000_000));
    let mut chart =
        Chart::new(format!("Dedup: {} changes, a fifth of them up to 1,000 places late", count(log.len() as u64)));
    for (percent, distance) in [1, 10, 50]
        .into_iter()
        .flat_map(|percent| [1000, 200_000, log.len() as u64].map(|distance| (percent, distance)))
    {
        let arrivals = workload::deliver(&log, |rng, _| {
            let first = if rng.u8(..5) == 0 { rng.u64(..1000) } else { 0 };
            [Some(first), (rng.u8(..100) < percent).then(|| first + rng.u64(..distance))].into_iter().flatten()
        });
        let bench = Bench::new()?;
        workload::set_up(&bench, &Shape::default(), &arrivals, 1)?;
        let cost = bench.load(&[])?;
        workload::check(&bench, &log)?;
        let (series, x) = (format!("{percent}% repeated"), count(distance));
        chart.add("Million messages a second", DISTANCE, &series, &x, arrivals.len() as f64 / cost.seconds / 1e6);
        chart.add("Peak memory (MB)", DISTANCE, &series, &x, cost.megabytes);
        if percent != 10 {
            continue;
        }
        let (mut is_seen, mut newest, mut highest) = (vec![false; log.len()], 0, None);
        let window = mistakes(&arrivals, |change| {
            newest = change.number.max(newest);
            !std::mem::replace(&mut is_seen[change.number as usize], true) || change.number + WINDOW < newest
        });
        let highest_lsn =
            mistakes(&arrivals, |change| Some(change.number) > highest && highest.replace(change.number) < highest);
        let applied = bench.state()?.tables["t"].ledger.applied as usize;
        let ours = (applied.saturating_sub(log.len()), log.len().saturating_sub(applied));
        for (name, (missed, lost)) in [("5 s window", window), ("highest LSN", highest_lsn), ("Tidewell", ours)] {
            chart.add(
                "Duplicates missed (%), 10% repeated",
                DISTANCE,
                name,
                &x,
                100.0 * missed as f64 / (arrivals.len() - log.len()) as f64,
            );
            chart.add("Good rows lost (%), 10% repeated", DISTANCE, name, &x, 100.0 * lost as f64 / log.len() as f64);
        }
    }
    Ok(chart)
}
