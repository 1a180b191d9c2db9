//! One day of one table, delivered in four ways.
//!
//! Loads run every hour. Streams are committed every 5 s. One change in fifty is made outside the app, as by a
//! script, and so raises no event.

use std::collections::{BTreeMap, HashSet};

use serde_json::json;
use tidewell::{Error, Result};
use tidewell_model::record::Part;

use crate::bench::{Bench, Scale};
use crate::chart::{Chart, count};
use crate::workload::{self, Change, Database, Format, Shape};

const DAY_SECONDS: f64 = 86_400.0;
const LOADS: usize = 24;

/// A way of ingesting: what it has delivered, how often, and the changes that it should leave current.
struct Way {
    name: &'static str,
    bench: Bench,
    every_seconds: f64,
    current: Vec<u64>,
}

fn streamed(name: &'static str, format: Format, changes: &[Change], every_seconds: f64) -> Result<Way> {
    let bench = Bench::new()?;
    workload::set_up(&bench, &Shape::of(format), changes, 1)?;
    Ok(Way { name, bench, every_seconds, current: workload::current(changes) })
}

/// The two kinds of load. Each sees the table only as it stands on the hour.
fn loads(log: &[Change]) -> Result<[Way; 2]> {
    let (full, mut table, mut modified) = (Bench::new()?, BTreeMap::new(), Vec::new());
    full.configure("", "format = 'debezium'", "key = ['id']")?;
    for (hour, changes) in log.chunks(log.len().div_ceil(LOADS)).enumerate() {
        for change in changes {
            if change.op == 'd' {
                table.remove(&change.key)
            } else {
                table.insert(change.key, *change)
            };
        }
        let snapshot = table.values().enumerate().map(|(row, change)| {
            let mark = if row + 1 == table.len() { "last" } else { "true" };
            let source = json!({"connector": "postgresql", "lsn": hour, "snapshot": mark});
            format!("{}\n", json!({"op": "r", "after": {"id": change.key, "n": change.number}, "source": source}))
        });
        full.append("in/snapshots", snapshot.collect::<String>().as_bytes())?;
        modified.extend(table.values().filter(|change| change.number >= changes[0].number));
    }
    let every_seconds = DAY_SECONDS / LOADS as f64;
    let full = Way { name: "full load", bench: full, every_seconds, current: workload::current(log) };
    Ok([full, streamed("incremental load", Format::Csv, &modified, every_seconds)?])
}

pub fn run(scale: Scale) -> Result<Chart> {
    let keys = scale.pick(10_000, 50_000);
    let log = Database::new(keys).run(keys * 8);
    let mut chart = Chart::new(format!(
        "Ingestion: {} changes to {} keys in a day, four ways",
        count(log.len() as u64),
        count(keys)
    ));
    let events: Vec<_> = log.iter().filter(|change| change.number % 50 > 0).copied().collect();
    let streams = [streamed("CDC", Format::Debezium, &log, 5.0)?, streamed("app events", Format::Json, &events, 5.0)?];
    let keys_of = |numbers: &[u64]| numbers.iter().map(|number| log[*number as usize].key).collect::<HashSet<_>>();
    let live = keys_of(&workload::current(&log));
    let deleted: HashSet<_> = log.iter().map(|change| change.key).filter(|key| !live.contains(key)).collect();
    for Way { name, bench, every_seconds, current } in loads(&log)?.into_iter().chain(streams) {
        bench.load(&[])?;
        if bench.numbers(Part::Current)? != current {
            return Err(Error::new(format!("the lake of the {name} is not what the oracle says")));
        }
        let mut captured = bench.numbers(Part::History)?;
        captured.dedup();
        let waits = captured
            .iter()
            .map(|number| every_seconds - (*number as f64 * DAY_SECONDS / log.len() as f64) % every_seconds);
        let mut add = |measure, value| chart.add(measure, "", "", name, value);
        add("Changes captured (%)", 100.0 * captured.len() as f64 / log.len() as f64);
        add(
            "Deleted keys that left current (%)",
            100.0 * deleted.difference(&keys_of(&current)).count() as f64 / deleted.len() as f64,
        );
        add("Mean staleness, from the schedule (s)", waits.sum::<f64>() / captured.len() as f64);
        add("Rows read (thousands)", bench.state()?.tables["t"].ledger.received as f64 / 1e3);
    }
    Ok(chart)
}
