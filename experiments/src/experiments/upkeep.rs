//! What a long life and many keys cost.

use std::time::Instant;

use tidewell::Result;

use crate::bench::{Bench, Scale, percentile};
use crate::chart::{Chart, count};
use crate::peers;
use crate::workload::{self, Database, Shape};

const IN_ORDER: &str = "format = 'debezium'\nmax_lateness = 0";
const COMMIT_ROWS: u64 = 100;

/// Thousands of small commits to a table of a million rows, in five runs with a restart between.
pub fn commits(scale: Scale) -> Result<Chart> {
    const SO_FAR: &str = "commits so far";
    let (keys, commits_each) = scale.pick((200_000, 200), (1_000_000, 2000));
    let mut chart =
        Chart::new(format!("Upkeep: commits of {COMMIT_ROWS} changes to {} rows, with retention = 2s", count(keys)));
    let (bench, shape, mut database) = (Bench::new()?, Shape::default(), Database::new(keys));
    let mut log = database.fill();
    workload::set_up(&bench, &shape, &log, 1)?;
    bench.load(&[])?;
    bench.remove("in");
    std::fs::create_dir(bench.path("in"))?;
    bench.configure(&format!("commit_rows = {COMMIT_ROWS}\nretention = '2s'"), IN_ORDER, &shape.table_config())?;
    for run in 1..=5 {
        let (before, x) = (bench.state()?, count(run * commits_each));
        let first_version = before.tables["t"].current.version().unwrap_or(0) + 1;
        // Enough for the commits to come one after another, with no wait for input.
        let changes = database.run(COMMIT_ROWS * commits_each * 2);
        bench.append("in/updates", &shape.lines(&changes))?;
        log.extend(changes);
        let (started, mut running) = (Instant::now(), bench.start("run", &["--workers", "1"])?);
        bench.await_version(&mut running, first_version)?;
        let restart = started.elapsed();
        bench.await_version(&mut running, first_version + commits_each)?;
        let commit = (started.elapsed() - restart) / commits_each as u32;
        chart.add("Mean time of a commit (ms)", SO_FAR, "", &x, commit.as_secs_f64() * 1000.0);
        chart.add("Restart to first commit (ms)", SO_FAR, "", &x, restart.as_secs_f64() * 1000.0);
        chart.add("Memory (MB)", SO_FAR, "", &x, running.megabytes());
        running.interrupt()?;
        let table = &bench.state()?.tables["t"];
        chart.add("Live files", SO_FAR, "current", &x, table.current.files.len() as f64);
        chart.add("Live files", SO_FAR, "history", &x, table.history.files.len() as f64);
        chart.add("Files on disk", SO_FAR, "", &x, bench.usage("lake").0 as f64);
    }
    bench.start("snapshot", &["--out", "fresh"])?.wait()?;
    let rows = bench.state()?.tables["t"].current.live_rows() as usize;
    peers::run("add_delta_log", 1, &[bench.path("fresh")])?;
    for (reader, task, name, path) in [
        ("Polars", "polars_scan", "current", "lake/t/current"),
        ("Polars", "polars_scan", "fresh file as Delta", "fresh"),
        ("Polars", "polars_scan", "fresh file", "fresh/t.parquet"),
        ("delta-rs", "delta_scan", "current", "lake/t/current"),
        ("delta-rs", "delta_scan", "fresh file as Delta", "fresh"),
    ] {
        let cost = peers::checked(task, 9, &[bench.path(path)], rows)?;
        chart.add("Full scan at the end (ms)", "", name, reader, cost.seconds * 1000.0);
    }
    bench.configure("", IN_ORDER, &shape.table_config())?;
    bench.start("run", &["--once"])?.wait()?;
    workload::check(&bench, &log)?;
    Ok(chart)
}

/// The time from a start to the first commit, and the median memory over the commits that follow.
pub fn restart(scale: Scale) -> Result<Chart> {
    let mut chart = Chart::new("Restart: time and steady memory against live integer keys");
    let keys = scale.pick(1_000_000, 10_000_000);
    for (keys, extra_columns) in [(keys / 10, 0), (keys, 0), (keys, 40)] {
        let (bench, mut database) = (Bench::new()?, Database::new(keys));
        let shape = Shape { extra_columns, ..Shape::of(workload::Format::ChangeTable) };
        let mut log = database.fill();
        workload::set_up(&bench, &shape, &log, 1)?;
        bench.load(&[])?;
        bench.configure(
            "commit_every = '100ms'",
            &format!("{}\nmax_lateness = 0", shape.source_config()),
            &shape.table_config(),
        )?;
        let first_version = bench.state()?.tables["t"].current.version().unwrap_or(0) + 1;
        bench.append("in/updates", shape.header().as_bytes())?;
        let (started, mut running, mut restart) = (Instant::now(), bench.start("run", &[])?, None);
        let mut memory = Vec::new();
        for round in 0..scale.pick(40, 200) {
            let changes = database.run(1000);
            bench.append("in/updates", &shape.lines(&changes))?;
            log.extend(changes);
            bench.await_version(&mut running, first_version + round)?;
            restart.get_or_insert(started.elapsed());
            memory.push(running.megabytes());
        }
        let (x, megabytes) = (format!("{}, {} columns", count(keys), 6 + extra_columns), percentile(&memory, 0.5));
        chart.add("Restart to first commit (s)", "keys", "", &x, restart.unwrap_or_default().as_secs_f64());
        chart.add("Steady memory (bytes for each key)", "keys", "", &x, megabytes * 1_048_576.0 / keys as f64);
        running.interrupt()?;
        bench.start("run", &["--once"])?.wait()?;
        workload::check(&bench, &log)?;
    }
    Ok(chart)
}
