//! What `max_lateness` buys and costs. The stream has 1,000 changes a second, so a place is a millisecond.

use fastrand::Rng;
use tidewell::Result;

use crate::bench::{Bench, Scale};
use crate::chart::Chart;
use crate::workload::{self, Change, Database, Shape};

type Delay = fn(&mut Rng, &Change) -> u64;

const DELAYS: [(&str, Delay); 4] = [
    ("bounded: up to 2 s", |rng, _| rng.u64(..2000)),
    ("heavy-tailed: Pareto", |rng, _| (100.0 / (1.0 - rng.f64())).min(1e6) as u64),
    // One of four partitions stops for the first 8 s of every 20, and then catches up at once.
    (
        "a partition stalls 8 s",
        |_, change| if change.key % 4 == 0 { 8000u64.saturating_sub(change.number % 20_000) } else { 0 },
    ),
    ("one clock is 3 s slow", |rng, change| rng.u64(..50) + if change.key % 4 == 0 { 3000 } else { 0 }),
];

pub fn run(scale: Scale) -> Result<Chart> {
    let mut chart = Chart::new("Reordering: what max_lateness buys and costs, at 1,000 changes a second");
    let shape = Shape { changes_per_second: 1000, ..Shape::default() };
    let log = Database::new(5000).run(scale.pick(20_000, 60_000));
    for (name, delay) in DELAYS {
        let bench = Bench::new()?;
        workload::set_up(&bench, &shape, &workload::deliver(&log, |rng, change| [delay(rng, change)]), 1)?;
        for lateness in ["0s", "1s", "2s", "5s", "10s"] {
            // The frontier moves at each commit, here four times in a second of the stream.
            bench.configure(
                "commit_rows = 250",
                &format!("{}\nmax_lateness = '{lateness}'", shape.source_config()),
                &shape.table_config(),
            )?;
            bench.load(&["--workers", "1"])?;
            workload::check(&bench, &log)?;
            let lake = bench.plan()?.lake()?;
            let ledger = |commit| {
                Ok(lake.record(commit)?.and_then(|record| Some(record.tables.get("t")?.ledger)).unwrap_or_default())
            };
            let ledgers = lake.commits()?.into_iter().map(ledger).collect::<Result<Vec<_>>>()?;
            let held = ledgers.iter().map(|ledger| ledger.held as f64);
            let late = ledgers.last().map_or(0, |ledger| ledger.late);
            chart.add("Late rows (%)", "max_lateness", name, lateness, 100.0 * late as f64 / log.len() as f64);
            chart.add("Most rows buffered", "max_lateness", name, lateness, held.clone().fold(0.0, f64::max));
            // By Little's law, the mean wait is the mean number waiting over the rate.
            chart.add(
                "Mean added latency (s)",
                "max_lateness",
                name,
                lateness,
                held.sum::<f64>() / ledgers.len() as f64 / 1000.0,
            );
        }
    }
    Ok(chart)
}
