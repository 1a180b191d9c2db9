//! How soon a change is readable, and what a commit costs as the table grows.

use std::time::{Duration, Instant, SystemTime};

use tidewell::{Error, Result};

use crate::bench::{Bench, Scale, percentile};
use crate::chart::{Chart, count};
use crate::peers;
use crate::workload::{self, Database, Shape};

const IN_ORDER: &str = "format = 'debezium'\nmax_lateness = 0";
const UPDATES: u64 = 10_000;
const ROWS: &str = "rows in the table";

pub fn run(scale: Scale) -> Result<Chart> {
    let mut chart =
        Chart::new("Freshness: latency with commit_every = 250ms, and a commit of 10,000 scattered updates");
    for rate in [1000, 10_000, 100_000] {
        let latencies = latencies(rate, scale.pick(4, if rate < 100_000 { 10 } else { 40 }))?;
        for (name, share) in [("median", 0.5), ("99th percentile", 0.99), ("slowest", 1.0)] {
            chart.add(
                "Until readable in current (ms)",
                "changes a second",
                name,
                count(rate),
                percentile(&latencies, share),
            );
        }
    }
    for rows in scale.pick([100_000, 1_000_000], [1_000_000, 10_000_000]) {
        commit_costs(rows, &mut chart)?;
    }
    Ok(chart)
}

/// Each change's latency, counted from when it was due to be sent, so that a stall in the sender shows too.
fn latencies(rate: u64, seconds: u64) -> Result<Vec<f64>> {
    let (bench, shape) = (Bench::new()?, Shape { changes_per_second: rate, ..Shape::default() });
    let log = Database::new(1_000_000).run(rate * seconds);
    let ticks: Vec<_> = log.chunks(rate as usize / 100).map(|changes| shape.lines(changes)).collect();
    bench.configure("commit_every = '250ms'", IN_ORDER, &shape.table_config())?;
    bench.append("in/log", b"")?;
    let mut running = bench.start("run", &[])?;
    bench.await_version(&mut running, 0)?;
    let (started, start_time) = (Instant::now(), SystemTime::now());
    for (tick, lines) in (1..).zip(&ticks) {
        std::thread::sleep((Duration::from_millis(10) * tick).saturating_sub(started.elapsed()));
        bench.append("in/log", lines)?;
    }
    let deadline = Instant::now() + Duration::from_secs(60);
    while bench.state()?.tables["t"].ledger.applied < log.len() as u64 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(100));
    }
    running.interrupt()?;
    workload::check(&bench, &log)?;

    let (lake, mut latencies) = (bench.plan()?.lake()?, Vec::new());
    for commit in lake.commits()? {
        let Some(table) = lake.record(commit)?.and_then(|mut record| record.tables.remove("t")) else { continue };
        let published = table
            .current
            .log
            .and_then(|log| bench.published(log.version))
            .ok_or_else(|| Error::new("a log entry is missing"))?;
        let readable = published.duration_since(start_time).unwrap_or_default().as_secs_f64();
        latencies.extend(
            (latencies.len() as u64..table.ledger.applied)
                .map(|number| 1000.0 * (readable - number as f64 / rate as f64)),
        );
    }
    Ok(latencies)
}

/// The time is from the append of the updates to the input until they are readable.
fn commit_costs(rows: u64, chart: &mut Chart) -> Result<()> {
    let (bench, shape, mut database) = (Bench::new()?, Shape::default(), Database::new(rows));
    database.deletes = 0.0;
    let mut log = database.fill();
    workload::set_up(&bench, &shape, &log, 1)?;
    bench.load(&[])?;
    std::fs::rename(bench.path("in/0"), bench.path("load"))?;
    std::fs::create_dir(bench.path("updates"))?;
    bench.configure(&format!("commit_rows = {UPDATES}\ncommit_every = '1h'"), IN_ORDER, &shape.table_config())?;

    let first_version = bench.state()?.tables["t"].current.version().unwrap_or(0) + 1;
    let (mut running, mut times, mut sizes) = (bench.start("run", &[])?, Vec::new(), Vec::new());
    for round in 0..41 {
        let updates = database.run(UPDATES);
        let (lines, before, started) = (shape.lines(&updates), bench.usage("lake/t/current").1, Instant::now());
        bench.append("in/updates", &lines)?;
        bench.await_version(&mut running, first_version + round)?;
        // The first round waits for the restart.
        times.extend((round > 0).then(|| started.elapsed().as_secs_f64() * 1000.0));
        sizes.push((bench.usage("lake/t/current").1 - before) as f64 / 1e6);
        bench.append(&format!("updates/{round:02}"), &lines)?;
        log.extend(updates);
    }
    running.interrupt()?;
    bench.start("run", &["--once"])?.wait()?;
    workload::check(&bench, &log)?;

    let (merge, merge_bytes) =
        peers::run("delta_merges", 3, &["load", "updates", "delta"].map(|name| bench.path(name)))?;
    for (name, time, size) in [
        ("Tidewell", percentile(&times, 0.5), percentile(&sizes, 0.5)),
        ("delta-rs MERGE", merge.seconds * 1000.0, merge_bytes as f64 / 1e6),
    ] {
        chart.add("Median time of a commit (ms)", ROWS, name, count(rows), time);
        chart.add("Added to current by a commit (MB)", ROWS, name, count(rows), size);
    }
    Ok(())
}
