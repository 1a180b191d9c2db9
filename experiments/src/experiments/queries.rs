//! Reading the past, beside DuckDB doing the same from the history files.

use std::collections::HashMap;

use tidewell::Result;
use tidewell_model::record::Part;

use crate::bench::{Bench, Scale, percentile};
use crate::chart::{Chart, count};
use crate::peers;
use crate::workload::{self, Change, Database, Format, Shape};

pub fn run(scale: Scale) -> Result<Chart> {
    let changes = scale.pick(2_000_000, 40_000_000);
    let mut chart =
        Chart::new(format!("Queries on a history of {} changes to {} keys", count(changes), count(changes / 10)));
    let (bench, shape, log) = (Bench::new()?, Shape::of(Format::ChangeTable), Database::new(changes / 10).run(changes));
    workload::set_up(&bench, &shape, &log, 1)?;
    bench.load(&[])?;
    bench.remove("in");

    // Both points are the last change of a transaction.
    let (from, to) = ((changes / 2) | 3, (changes * 3 / 4) | 3);
    let (from_lsn, to_lsn) = (workload::lsn(from, ""), workload::lsn(to, ""));
    let state = bench.state()?;
    let path =
        |name: &String| format!("'{}'", bench.path(&format!("lake/{}/{name}", Part::History.folder("t"))).display());
    let history =
        format!("read_parquet([{}])", state.tables["t"].history.files.keys().map(path).collect::<Vec<_>>().join(","));
    let (after_from, by_to) =
        (format!("_position >= unhex('0000{from_lsn}')"), format!("_position < unhex('0000{to_lsn}ff')"));
    let within = &log[from as usize - 3..=to as usize];
    let cases = [
        (
            "snapshot --as-of",
            vec!["snapshot", "--as-of", &to_lsn, "--out", "."],
            format!(
                "SELECT id, n, status, amount, city, note FROM {history} WHERE {by_to} QUALIFY row_number() OVER (PARTITION BY id ORDER BY _position DESC) = 1 AND _op != 'delete'"
            ),
            workload::current(&log[..=to as usize]).len(),
        ),
        (
            "changes --mode net",
            vec!["changes", "t", "--mode", "net", "--from", &from_lsn, "--to", &to_lsn, "--out", "t.parquet"],
            format!(
                "WITH h AS NOT MATERIALIZED (FROM {history} WHERE {after_from} AND {by_to}), \
                 ends AS (SELECT id, max(_position) AS _position, arg_min(_op, _position) AS first FROM h GROUP BY id) \
                 SELECT h.* REPLACE (CASE WHEN _op = 'delete' THEN _op WHEN first = 'insert' THEN first ELSE 'update' END AS _op) \
                 FROM h JOIN ends USING (id, _position) WHERE first != 'insert' OR _op != 'delete'"
            ),
            net_rows(within),
        ),
    ];
    let median = |arguments: &[&str]| {
        let times = (0..3).map(|_| Ok(bench.start(arguments[0], &arguments[1..])?.wait()?.seconds));
        times.collect::<Result<Vec<_>>>().map(|times| percentile(&times, 0.5))
    };
    let counting = |file| format!("SELECT count(*) FROM '{}'", bench.path(file).display());
    for (name, arguments, query, rows) in cases {
        chart.add("Seconds", "", "Tidewell", name, median(&arguments)?);
        peers::checked("duckdb_sql", 1, &[counting("t.parquet")], rows)?;
        let statements =
            [format!("COPY ({query}) TO '{}'", bench.path("peer.parquet").display()), counting("peer.parquet")];
        chart.add(
            "Seconds",
            "",
            "DuckDB",
            name,
            peers::checked("duckdb_sql", scale.pick(3, 1), &statements, rows)?.seconds,
        );
    }
    chart.add("Seconds", "", "Tidewell", "explain", median(&["explain", "t", "7"])?);
    let statements = [format!("SELECT id, * FROM {history} WHERE id = 7 ORDER BY _position")];
    chart.add("Seconds", "", "DuckDB", "explain", peers::run("duckdb_sql", 3, &statements)?.0.seconds);
    Ok(chart)
}

/// The oracle for net changes: each key that changes counts, unless it both came and went.
fn net_rows(changes: &[Change]) -> usize {
    let mut ends = HashMap::new();
    changes.iter().for_each(|change| ends.entry(change.key).or_insert((change.op, change.op)).1 = change.op);
    ends.values().filter(|ends| **ends != ('c', 'd')).count()
}
