//! The whole job, from disordered input to history and current state, beside other engines.
//!
//! Tidewell's time is that of its whole process, with durable commits. A peer's leaves out Python's start and imports.

use std::fs;

use tidewell::Result;

use crate::bench::{Bench, Cost, Scale};
use crate::chart::{Chart, count};
use crate::peers;
use crate::workload::{self, Change, Database, Format, Shape};

/// The job in DuckDB. `typed` gives it the columns' types, which otherwise it infers as Tidewell does.
fn duckdb(bench: &Bench, shape: &Shape, is_parquet: bool, typed: bool, log: &[Change]) -> Result<Cost> {
    let (files, out) = (bench.path("in/*").display().to_string(), bench.path("peer").display().to_string());
    let row = "STRUCT(id BIGINT, n BIGINT, status VARCHAR, amount DECIMAL(12,2), city VARCHAR, note VARCHAR)";
    let source = "STRUCT(\"table\" VARCHAR, commit_lsn VARCHAR, change_lsn VARCHAR, ts_ms BIGINT)";
    let envelope = format!("STRUCT(before {row}, after {row}, source {source}, op VARCHAR)");
    let json = match (typed, shape.format) {
        (_, Format::DebeziumWithSchema) => {
            format!("(SELECT unnest(payload) FROM read_ndjson('{files}', columns={{payload: '{envelope}'}}))")
        }
        (true, _) => format!(
            "read_ndjson('{files}', columns={{before: '{row}', after: '{row}', source: '{source}', op: 'VARCHAR'}})"
        ),
        _ => format!("read_ndjson('{files}', map_inference_threshold=-1, field_appearance_threshold=0)"),
    };
    let changes = match shape.format {
        _ if is_parquet => format!("SELECT *, n AS position FROM read_parquet('{files}')"),
        Format::Json => format!("SELECT *, n AS position FROM {json}"),
        Format::Csv => format!("SELECT *, n AS position FROM read_csv('{files}')"),
        Format::ChangeTable => format!(
            "SELECT COLUMNS('^[a-z]'), 'dc?u'[\"__$operation\"] AS op, \"__$start_lsn\" || \"__$seqval\" AS position \
             FROM read_csv('{files}', types={{'__$start_lsn': 'VARCHAR', '__$seqval': 'VARCHAR'}})"
        ),
        _ => format!(
            "SELECT unnest(coalesce(after, before)), op, source.table AS t, source.ts_ms, source.commit_lsn || source.change_lsn AS position FROM {json}"
        ),
    };
    let (options, written) =
        if shape.tables > 1 { ("(FORMAT parquet, PARTITION_BY t)", "/*/*") } else { ("(FORMAT parquet)", "") };
    bench.remove("peer");
    fs::create_dir(&out)?;
    let statements = [
        format!("CREATE TABLE history AS SELECT DISTINCT * FROM ({changes}) ORDER BY position"),
        format!("COPY history TO '{out}/history' {options}"),
        format!(
            "COPY (FROM history WHERE op != 'd' AND rowid IN (SELECT max(rowid) FROM history GROUP BY id)) TO '{out}/current' {options}"
        ),
        format!("SELECT count(*) FROM read_parquet('{out}/current{written}')"),
    ];
    peers::checked("duckdb_sql", 1, &statements, workload::current(log).len())
}

/// The second of two runs, so that both sides find the input in the page cache.
fn ours(bench: &Bench, log: &[Change]) -> Result<Cost> {
    let cost = bench.load(&[]).and_then(|_| bench.load(&[]))?;
    workload::check(bench, log).map(|()| cost)
}

pub fn peers(scale: Scale) -> Result<Chart> {
    let changes = scale.pick(500_000, 4_000_000);
    let (bench, shape, log) = (Bench::new()?, Shape::default(), Database::new(changes / 4).run(changes));
    workload::set_up(&bench, &shape, &workload::deliver_as_usual(&log), 4)?;
    let other = |task| {
        bench.remove("peer");
        fs::create_dir(bench.path("peer"))?;
        peers::checked(task, 1, &[bench.path("in/*"), bench.path("peer")], workload::current(&log).len())
    };
    let mut chart =
        Chart::new(format!("Peers: {} disordered Debezium changes to history and current state", count(changes)));
    for (name, cost) in [
        ("Tidewell", ours(&bench, &log)?),
        ("DuckDB", duckdb(&bench, &shape, false, true, &log)?),
        ("ClickHouse", other("clickhouse_job")?),
        ("Polars", other("polars_job")?),
        ("delta-rs MERGE", other("delta_job")?),
    ] {
        chart.add("Seconds", "", "", name, cost.seconds);
        chart.add("Peak memory (MB)", "", "", name, cost.megabytes);
    }
    Ok(chart)
}

pub fn shapes(scale: Scale) -> Result<Chart> {
    const FORMATS: &str = "format";
    const SHAPES: &str = "shape of Debezium input, or of JSON events if sparse";
    let (changes, plain) = (scale.pick(100_000, 1_000_000), Shape::default);
    let mut chart =
        Chart::new(format!("Shapes: the whole job on {} changes, or fewer where rows are large", count(changes)));
    for (group, name, shape, changes, files) in [
        (FORMATS, "Debezium", plain(), changes, 4),
        (FORMATS, "schema block", Shape::of(Format::DebeziumWithSchema), changes, 4),
        (FORMATS, "gzip", Shape { gzip: true, ..plain() }, changes, 4),
        (FORMATS, "change table", Shape::of(Format::ChangeTable), changes, 4),
        (FORMATS, "JSON events", Shape::of(Format::Json), changes, 4),
        (FORMATS, "CSV", Shape::of(Format::Csv), changes, 4),
        (FORMATS, "Parquet", Shape::of(Format::Csv), changes, 4),
        (SHAPES, "10 rows", plain(), 10, 1),
        (SHAPES, "200 tables", Shape { tables: 200, ..plain() }, changes, 4),
        (SHAPES, "300 columns", Shape { extra_columns: 294, ..plain() }, changes / 20, 4),
        (SHAPES, "long text keys", Shape { has_text_key: true, ..plain() }, changes, 4),
        (SHAPES, "1 MB values", Shape { note_bytes: 1 << 20, ..plain() }, changes / 1000, 4),
        (SHAPES, "10,000 files", plain(), changes / 5, 10_000),
        (SHAPES, "shuffled", plain(), changes, 4),
        (SHAPES, "sparse", Shape { extra_columns: 200, is_sparse: true, ..Shape::of(Format::Json) }, changes / 4, 4),
    ] {
        let (bench, log) = (Bench::new()?, Database::new(changes / 4).run(changes));
        let mut arrivals = workload::deliver_as_usual(&log);
        if name == "shuffled" {
            fastrand::Rng::with_seed(3).shuffle(&mut arrivals);
        }
        workload::set_up(&bench, &shape, &arrivals, files)?;
        if name == "Parquet" {
            let copy = |file| {
                format!(
                    "COPY (FROM read_csv('{0}', types={{amount: 'DECIMAL(12,2)'}})) TO '{0}' (FORMAT parquet)",
                    bench.path(&format!("in/{file}")).display()
                )
            };
            peers::run("duckdb_sql", 1, &(0..files).map(copy).collect::<Vec<_>>())?;
            bench.configure("", "format = 'parquet'", &shape.table_config())?;
        }
        chart.add("Seconds", group, "Tidewell", name, ours(&bench, &log)?.seconds);
        chart.add("Seconds", group, "DuckDB", name, duckdb(&bench, &shape, name == "Parquet", false, &log)?.seconds);
    }
    Ok(chart)
}
