//! Throughput against workers, processes, keys, row width, skew and the length of the run.

use std::net::TcpListener;

use tidewell::Result;

use crate::bench::{Bench, Cost, Scale};
use crate::chart::{Chart, count};
use crate::workload::{self, Change, Database, Shape};

const RATE: &str = "Million messages a second";
const MEMORY: &str = "Peak memory (MB)";

struct Case {
    bench: Bench,
    log: Vec<Change>,
    messages: usize,
}

impl Case {
    fn new(mut database: Database, changes: u64, shape: &Shape) -> Result<Self> {
        let (bench, log) = (Bench::new()?, database.run(changes));
        let arrivals = workload::deliver_as_usual(&log);
        // Dealt out in turn, so that a hot key does not also make one file long.
        for (number, part) in arrivals.chunks(1000).enumerate() {
            bench.append(&format!("in/{}", number % 4), &shape.lines(part))?;
        }
        bench.configure("", &shape.source_config(), &shape.table_config())?;
        Ok(Self { bench, log, messages: arrivals.len() })
    }

    /// The rate and the memory of the better of two runs.
    fn measure(&self, run: impl Fn(&Bench) -> Result<Cost>) -> Result<(f64, f64)> {
        let afresh = || {
            self.bench.remove("lake");
            run(&self.bench)
        };
        let (first, second) = (afresh()?, afresh()?);
        workload::check(&self.bench, &self.log)?;
        let best = if first.seconds < second.seconds { first } else { second };
        Ok((self.messages as f64 / best.seconds / 1e6, best.megabytes))
    }
}

fn two_processes(bench: &Bench) -> Result<Cost> {
    let ports = [TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?];
    let cluster = ports
        .map(|port| port.local_addr().map(|address| address.to_string()))
        .into_iter()
        .collect::<Result<Vec<_>, _>>()?
        .join(",");
    let start =
        |process| bench.start("run", &["--once", "--workers", "1", "--cluster", &cluster, "--process", process]);
    let (first, second) = (start("0")?, start("1")?);
    first.wait().and_then(|cost| second.wait().map(|_| cost))
}

pub fn run(scale: Scale) -> Result<Chart> {
    let (changes, plain) = (scale.pick(300_000, 2_000_000), Shape::default());
    let mut chart = Chart::new(format!(
        "Scaling: {} Debezium changes to {} keys, unless varied",
        count(changes),
        count(changes / 8)
    ));
    let usual = |bench: &Bench| bench.load(&[]);
    let case = Case::new(Database::new(changes / 8), changes, &plain)?;
    let pinned = case.measure(|bench| bench.start_on(Some(0), "run", &["--once", "--workers", "1"])?.wait())?;
    chart.add(RATE, "workers", "", "1, pinned", pinned.0);
    for workers in ["2", "4"] {
        chart.add(RATE, "workers", "", workers, case.measure(|bench| bench.load(&["--workers", workers]))?.0);
    }
    chart.add(RATE, "workers", "", "2 processes of 1", case.measure(two_processes)?.0);
    drop(case);

    for skew in [0.0, 0.5, 0.9] {
        let mut database = Database::new(changes / 8);
        database.skew = skew;
        chart.add(
            RATE,
            "share of changes to one key",
            "",
            format!("{}%", skew * 100.0),
            Case::new(database, changes, &plain)?.measure(usual)?.0,
        );
    }
    for keys in [1000, changes / 8, changes * 4] {
        let (rate, memory) = Case::new(Database::new(keys), changes, &plain)?.measure(usual)?;
        chart.add(RATE, "possible keys", "", count(keys), rate);
        chart.add(MEMORY, "possible keys", "", count(keys), memory);
    }
    for changes in [changes / 2, changes * 5] {
        let (rate, memory) = Case::new(Database::new(100_000), changes, &plain)?.measure(usual)?;
        chart.add(RATE, "changes to 100k keys", "", count(changes), rate);
        chart.add(MEMORY, "changes to 100k keys", "", count(changes), memory);
    }
    for columns in [6, 46, 306] {
        let case = Case::new(
            Database::new(changes / 8),
            changes * 6 / columns,
            &Shape { extra_columns: columns - 6, ..Shape::default() },
        )?;
        chart.add("Million values a second", "columns", "", columns, case.measure(usual)?.0 * columns as f64);
    }
    Ok(chart)
}
