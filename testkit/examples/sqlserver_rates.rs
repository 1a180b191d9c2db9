//! Compares the `sqlserver` source with a bare driver loop that discards the same rows. Linux only.
//!
//! Usage: `sqlserver_rates PATH_TO_TIDEWELL ROWS [KEYS]`. The log's one transaction has `ROWS` changes to `KEYS` keys.
//! The server is the one in `TIDEWELL_TEST_SQLSERVER`, or else the stand-in.

use std::error::Error;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tidewell_testkit::sqlserver::{Client, StandIn};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ROUNDS: usize = 3;
const COLUMNS: &str = "id bigint PRIMARY KEY, customer int, status varchar(12), amount decimal(12,2), \
                       placed_at datetime2(3), note nvarchar(60)";

fn insert(table: &str, rows: u64) -> String {
    format!(
        "INSERT INTO {table} SELECT value, value % 50000, CONCAT('status-', value % 5), value % 100000 * 0.01,
             DATEADD(second, value, CAST('2026-01-01' AS datetime2(3))), CONCAT(N'a note about order number ', value)
         FROM GENERATE_SERIES(1, {rows});"
    )
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [tidewell, rows, keys @ ..] = &arguments[..] else { return Err("give the path to tidewell, and ROWS".into()) };
    let (tidewell, rows, keys): (_, u64, u64) =
        (Path::new(tidewell), rows.parse()?, keys.first().unwrap_or(rows).parse()?);
    let standin = StandIn::listen("127.0.0.1:0")?;
    let server = std::env::var("TIDEWELL_TEST_SQLSERVER").unwrap_or(standin.connection_string());
    let (mut sql, database) = (Client::connect(&server)?, format!("rates_{}", fastrand::u64(..)));
    sql.run(&format!("CREATE DATABASE {database}\nGO\nUSE {database}; EXEC sys.sp_cdc_enable_db"));

    let mut race = |table: &str, before: &str, after: &str, query: &str| -> Result<()> {
        let enable =
            format!("EXEC sys.sp_cdc_enable_table @source_schema = 'dbo', @source_name = '{table}', @role_name = NULL");
        sql.run(&format!("CREATE TABLE {table} ({COLUMNS})\nGO\n{before} {enable}"));
        let folders = (0..ROUNDS).map(|_| tempfile::tempdir()).collect::<std::io::Result<Vec<_>>>()?;
        for folder in &folders {
            let source = format!("kind = 'sqlserver'\nconnection = '{server};Database={database}'");
            let config = format!("[lake]\npath = 'lake'\n[sources.db]\n{source}\n[tables.{table}]\nsource = 'db'\n");
            std::fs::write(folder.path().join("pipeline.toml"), config)?;
            if !after.is_empty() {
                run(tidewell, folder.path(), table)?;
            }
        }
        sql.run(after);
        for folder in &folders {
            let (seconds, peak_kib, applied) = run(tidewell, folder.path(), table)?;
            let (start, discarded) = (Instant::now(), sql.discard(query)?);
            let bare_seconds = start.elapsed().as_secs_f64();
            assert_eq!((applied, discarded), (rows, rows));
            let (rate, bare_rate) = (rows as f64 / seconds, rows as f64 / bare_seconds);
            let (share, peak_mib) = (100.0 * rate / bare_rate, peak_kib / 1024);
            println!("{table}: {rate:.0} rows/s, bare {bare_rate:.0} rows/s, {share:.0}%, peak {peak_mib} MiB");
        }
        Ok(())
    };
    if keys == rows {
        race("first_load", &insert("first_load", rows), "", "SELECT * FROM first_load")?;
    }
    let updates = "UPDATE changes SET customer = customer + 1;".repeat((rows / keys - 1) as usize);
    let log =
        "SELECT __$start_lsn, __$seqval, __$operation, __$command_id, id, customer, status, amount, placed_at, note
               FROM cdc.dbo_changes_CT WHERE __$operation <> 3
               ORDER BY __$start_lsn, __$command_id, __$seqval, __$operation";
    race("changes", "", &format!("BEGIN TRAN; {} {updates} COMMIT", insert("changes", keys)), log)
}

/// Runs the pipeline once. Returns its seconds, its peak memory, and how many rows the table has been given in all.
fn run(tidewell: &Path, folder: &Path, table: &str) -> Result<(f64, u64, u64)> {
    let command = |name: &str, flag: &str| {
        let mut command = Command::new(tidewell);
        command.arg(name).arg(folder.join("pipeline.toml")).arg(flag).env("TIDEWELL_LOG", "warn");
        command
    };
    let (start, mut child, mut peak_kib) = (Instant::now(), command("run", "--once").stdout(Stdio::null()).spawn()?, 0);
    while child.try_wait()?.is_none() {
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok());
        peak_kib = peak.unwrap_or(peak_kib);
        std::thread::sleep(Duration::from_millis(10));
    }
    let seconds = start.elapsed().as_secs_f64();
    let status: serde_json::Value = serde_json::from_slice(&command("status", "--json").output()?.stdout)?;
    Ok((seconds, peak_kib, status["tables"][table]["applied"].as_u64().unwrap_or(0)))
}
