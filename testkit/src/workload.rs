//! A simulated database, and the oracle for what a lake must hold once it has been given some of its log.
//!
//! Two tables, `a` and `b`, have rows of an id and an amount. Every transaction leaves the sum of all amounts at zero,
//! so a torn one shows.

use std::collections::BTreeMap;
use std::path::Path;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::delta;

pub const TABLES: [&str; 2] = ["a", "b"];

/// The tables of a config for this workload, from a source called `s`.
pub const TABLES_CONFIG: &str =
    "[tables.a]\nsource = 's'\nfrom = 'dbo.a'\nkey = ['id']\n[tables.b]\nsource = 's'\nfrom = 'dbo.b'\nkey = ['id']\n";

#[derive(Clone, Debug)]
pub struct Change {
    pub table: &'static str,
    pub transaction: u64,
    /// Its place in the whole log. It is also stored in the row, as `n`.
    pub number: u64,
    pub op: &'static str,
    pub id: u64,
    pub amount: i64,
}

/// Runs so many random `transactions` over up to `keys` keys in each table, and returns the log.
pub fn simulate(rng: &mut Rng, transactions: u64, keys: u64) -> Vec<Change> {
    let (mut log, mut live) = (Vec::new(), BTreeMap::new());
    for transaction in 1..=transactions {
        let mut balance = 0;
        for steps_left in (0..rng.u32(1..6)).rev() {
            let (table, id) = (TABLES[rng.usize(..2)], rng.u64(..keys));
            let old = live.remove(&(table, id));
            balance -= old.unwrap_or(0);
            let (op, amount) = match old {
                Some(old) if steps_left > 0 && rng.u8(..3) == 0 => ("delete", old),
                _ => (
                    if old.is_some() { "update" } else { "insert" },
                    if steps_left == 0 { -balance } else { rng.i64(-99..100) },
                ),
            };
            if op != "delete" {
                balance += amount;
                live.insert((table, id), amount);
            }
            log.push(Change { table, transaction, number: log.len() as u64, op, id, amount });
        }
    }
    log
}

impl Change {
    /// Transactions are 10 ms apart.
    pub fn millis(&self) -> u64 {
        1_767_225_600_000 + self.transaction * 10
    }

    /// As Debezium's SQL Server connector writes it.
    pub fn debezium(&self) -> Value {
        let row = json!({"id": self.id, "amount": self.amount, "n": self.number});
        let (before, after) = if self.op == "delete" { (row, Value::Null) } else { (Value::Null, row) };
        let lsn = |number: u64| format!("00000027:{number:08x}:0001");
        let source = json!({
            "connector": "sqlserver", "db": "bank", "schema": "dbo", "table": self.table, "ts_ms": self.millis(),
            "commit_lsn": lsn(self.transaction), "change_lsn": lsn(self.number), "event_serial_no": 1,
        });
        json!({"before": before, "after": after, "source": source, "op": if self.op == "insert" { "c" } else { &self.op[..1] }})
    }
}

/// `changes` as JSON lines.
pub fn debezium_lines<'a>(changes: impl IntoIterator<Item = &'a Change>) -> String {
    changes.into_iter().map(|change| format!("{}\n", change.debezium())).collect()
}

/// `log` as a bad network delivers it: each change up to `distance` places late, and one in five twice.
pub fn disorder(rng: &mut Rng, log: &[Change], distance: u64) -> Vec<Change> {
    let mut arrivals = Vec::new();
    for change in log {
        for _ in 0..1 + usize::from(rng.u8(..5) == 0) {
            arrivals.push((change.number + rng.u64(..=distance), change.clone()));
        }
    }
    arrivals.sort_by_key(|(arrival, _)| *arrival);
    arrivals.into_iter().map(|(_, change)| change).collect()
}

/// The oracle: a table's history, in order, and its current rows, given these changes in any order and number.
pub fn expected<'a>(table: &str, changes: impl IntoIterator<Item = &'a Change>) -> (Vec<&'a Change>, Vec<&'a Change>) {
    let history: BTreeMap<_, _> =
        changes.into_iter().filter(|change| change.table == table).map(|change| (change.number, change)).collect();
    let newest: BTreeMap<_, _> = history.values().map(|change| (change.id, *change)).collect();
    (history.into_values().collect(), newest.into_values().filter(|change| change.op != "delete").collect())
}

fn numbers(row: &Value) -> (u64, u64, i64) {
    (row["id"].as_u64().unwrap(), row["n"].as_u64().unwrap(), row["amount"].as_i64().unwrap())
}

/// Asserts that `rows` are the `wanted` ones, in any order.
#[track_caller]
pub fn assert_rows(rows: &[Value], wanted: &[&Change], what: &str) {
    let mut found: Vec<_> = rows.iter().map(numbers).collect();
    let mut wanted: Vec<_> = wanted.iter().map(|change| (change.id, change.number, change.amount)).collect();
    found.sort_unstable();
    wanted.sort_unstable();
    assert_eq!(found, wanted, "{what}");
}

/// Asserts that the lake in a folder holds exactly what the oracle makes of `changes`.
#[track_caller]
pub fn assert_lake(lake: &Path, changes: &[Change]) {
    for table in TABLES {
        let (history, current) = expected(table, changes);
        let files = delta::read_files(&lake.join(table).join("history"), None);
        assert!(
            files.iter().all(|rows| rows.is_sorted_by_key(|row| row["_position"].as_str())),
            "a file of {table} is not sorted"
        );
        let mut rows = files.concat();
        rows.sort_by_cached_key(|row| row["_position"].to_string());
        let found: Vec<_> = rows.iter().map(|row| (numbers(row), row["_op"].as_str().unwrap())).collect();
        let wanted: Vec<_> =
            history.iter().map(|change| ((change.id, change.number, change.amount), change.op)).collect();
        assert_eq!(found, wanted, "history of {table}");
        assert_rows(&delta::read(&lake.join(table).join("current"), None), &current, &format!("current of {table}"));
    }
}
