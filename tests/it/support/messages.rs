//! Lines of input, in a few words each.

use serde_json::{Value, json};

pub const START_MILLIS: u64 = 1_767_225_600_000;

pub fn row(id: impl Into<Value>, v: impl Into<Value>) -> Value {
    json!({"id": id.into(), "v": v.into()})
}

/// A Debezium envelope. For a delete, `row` is the old one.
pub fn envelope(op: &str, row: Value, mut source: Value) -> Value {
    let (before, after) = if op == "d" { (row, Value::Null) } else { (Value::Null, row) };
    source["db"] = "shop".into();
    source["table"] = "t".into();
    json!({"before": before, "after": after, "source": source, "op": op, "ts_ms": 0})
}

/// A change from SQL Server, in a transaction of its own, `lsn` seconds after the start.
pub fn mssql(op: &str, row: Value, lsn: u64) -> Value {
    let spelled = format!("00000027:{lsn:08x}:0001");
    let source = json!({"connector": "sqlserver", "schema": "dbo", "commit_lsn": spelled, "change_lsn": spelled, "event_serial_no": 1, "ts_ms": START_MILLIS + lsn * 1000});
    envelope(op, row, source)
}

/// A change from PostgreSQL. Those at one `lsn` are one transaction.
pub fn postgres(op: &str, row: Value, lsn: u64) -> Value {
    let sequence = json!([(lsn - 1).to_string(), lsn.to_string()]).to_string();
    let source = json!({"connector": "postgresql", "schema": "public", "lsn": lsn, "sequence": sequence, "ts_ms": START_MILLIS + lsn * 1000});
    envelope(op, row, source)
}

pub fn mysql(op: &str, row: Value, file: u32, pos: u64) -> Value {
    envelope(
        op,
        row,
        json!({"connector": "mysql", "file": format!("binlog.{file:06}"), "pos": pos, "row": 0, "ts_ms": START_MILLIS}),
    )
}

/// JSON lines.
pub fn jsonl<'a>(messages: impl IntoIterator<Item = &'a Value>) -> String {
    messages.into_iter().map(|message| format!("{message}\n")).collect()
}
