//! Seeded measurements of Tidewell. Each runs the real command, and fails if the lake is not what the oracle says.

mod bench;
mod chart;
mod experiments;
mod peers;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use tidewell::Result;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs an experiment, and writes NAME.csv and NAME.svg.
#[derive(Parser)]
struct Arguments {
    name: Name,
    /// Use small inputs, to finish within a minute
    #[arg(long)]
    quick: bool,
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Name {
    /// What max_lateness buys and costs, for several kinds of delay
    Reorder,
    /// The cost of exact dedup, and what the usual shortcuts get wrong
    Dedup,
    /// One workload through full loads, incremental loads, CDC and app events
    Ingestion,
    /// Workers, processes, keys, row width and skew
    Scaling,
    /// Latency at fixed rates, and the cost of a commit against the size of the table
    Freshness,
    /// The whole job beside DuckDB, Polars, ClickHouse and delta-rs
    Peers,
    /// Every format, and awkward shapes of input, beside DuckDB
    Shapes,
    /// A pipeline over thousands of small commits
    Upkeep,
    /// Restart time and memory against the number of keys
    Restart,
    /// Reading the past, beside DuckDB
    Queries,
}

fn run(Arguments { name, quick, out }: Arguments) -> Result<()> {
    use experiments::*;
    let scale = bench::Scale { quick };
    let chart = match name {
        Name::Reorder => reorder::run(scale),
        Name::Dedup => dedup::run(scale),
        Name::Ingestion => ingestion::run(scale),
        Name::Scaling => scaling::run(scale),
        Name::Freshness => freshness::run(scale),
        Name::Peers => races::peers(scale),
        Name::Shapes => races::shapes(scale),
        Name::Upkeep => upkeep::commits(scale),
        Name::Restart => upkeep::restart(scale),
        Name::Queries => queries::run(scale),
    }?;
    std::fs::create_dir_all(&out)?;
    chart.save(&out.join(name.to_possible_value().expect("no name is hidden").get_name()))
}

fn main() -> ExitCode {
    if let Some(code) = bench::act_as_tidewell() {
        return code;
    }
    run(Arguments::parse())
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
