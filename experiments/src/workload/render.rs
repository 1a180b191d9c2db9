//! Changes as the lines of each input format. A row's values follow from its change's number.

use std::fmt::Write;

use serde_json::json;

use super::Change;

const START_MILLIS: u64 = 1_767_225_600_000;
const STATUSES: [&str; 5] = ["new", "paid", "packed", "shipped", "returned"];
const CITIES: [&str; 6] = ["Oslo", "Lima", "Pune", "Zürich", "São Paulo", "Osaka"];
const COLUMNS: [&str; 6] = ["id", "n", "status", "amount", "city", "note"];

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Debezium,
    /// With Kafka Connect's schema block in each message.
    DebeziumWithSchema,
    ChangeTable,
    Json,
    Csv,
}

#[derive(Clone)]
pub struct Shape {
    pub format: Format,
    pub gzip: bool,
    pub changes_per_second: u64,
    pub extra_columns: u64,
    /// Each row has only about one in twenty of the extra columns.
    pub is_sparse: bool,
    pub has_text_key: bool,
    pub note_bytes: usize,
    pub tables: u64,
}

impl Default for Shape {
    fn default() -> Self {
        Self {
            format: Format::Debezium,
            gzip: false,
            changes_per_second: 20_000,
            extra_columns: 0,
            is_sparse: false,
            has_text_key: false,
            note_bytes: 24,
            tables: 1,
        }
    }
}

impl Shape {
    pub fn of(format: Format) -> Self {
        Self { format, ..Self::default() }
    }

    pub fn is_events(&self) -> bool {
        matches!(self.format, Format::Json | Format::Csv)
    }

    pub fn source_config(&self) -> String {
        format!("format = '{}'", ["debezium", "debezium", "sqlserver-cdc", "json", "csv"][self.format as usize])
    }

    pub fn table_config(&self) -> String {
        let rules = match self.is_events() {
            true => "id = 'n'\ntime = 'at'\ndelete_when = { op = 'd' }",
            false if self.tables > 1 => "from = '*'",
            false => "",
        };
        format!("key = ['id']\n{rules}\ncolumns = {{ amount = 'decimal(12,2)' }}")
    }

    pub fn millis(&self, change: &Change) -> u64 {
        START_MILLIS + change.number * 1000 / self.changes_per_second
    }

    pub fn header(&self) -> String {
        let columns =
            COLUMNS.join(",") + &(0..self.extra_columns).map(|column| format!(",c{column}")).collect::<String>();
        match self.format {
            Format::ChangeTable => format!("__$start_lsn,__$seqval,__$operation,__$update_mask,{columns}\n"),
            Format::Csv => format!("at,op,{columns}\n"),
            _ => String::new(),
        }
    }

    /// A row's members, or its fields.
    fn row(&self, change: &Change, text: &mut String) -> std::fmt::Result {
        let rng = &mut fastrand::Rng::with_seed(change.number);
        let is_csv = matches!(self.format, Format::ChangeTable | Format::Csv);
        let quote = if is_csv { "" } else { "\"" };
        let name = |text: &mut String, name: &dyn std::fmt::Display| {
            if is_csv { write!(text, ",") } else { write!(text, ",\"{name}\":") }
        };
        text.push_str(if is_csv { "" } else { "\"id\":" });
        match self.has_text_key {
            true => write!(
                text,
                "{quote}tenant-{:03}/{:0>100}{quote}",
                change.key % 200,
                change.key.wrapping_mul(0x9E37_79B9_7F4A_7C15)
            )?,
            false => write!(text, "{}", change.key)?,
        }
        name(text, &"n").and_then(|()| write!(text, "{}", change.number))?;
        name(text, &"status").and_then(|()| write!(text, "{quote}{}{quote}", STATUSES[rng.usize(..STATUSES.len())]))?;
        name(text, &"amount")
            .and_then(|()| write!(text, "{quote}{}.{:02}{quote}", rng.u32(..100_000), rng.u32(..100)))?;
        name(text, &"city").and_then(|()| write!(text, "{quote}{}{quote}", CITIES[rng.usize(..CITIES.len())]))?;
        name(text, &"note")?;
        if rng.u8(..3) == 0 {
            text.extend(quote.chars().chain((0..self.note_bytes).map(|_| rng.lowercase())).chain(quote.chars()));
        } else if !is_csv {
            text.push_str("null");
        }
        for column in 0..self.extra_columns {
            if !self.is_sparse || rng.u8(..20) == 0 {
                name(text, &format_args!("c{column}"))?;
                if column % 2 == 0 {
                    write!(text, "{}", rng.u32(..10_000))
                } else {
                    write!(text, "{quote}v{}{quote}", rng.u32(..50))
                }?;
            }
        }
        Ok(())
    }

    fn line(&self, change: &Change, schema: &str, text: &mut String) -> std::fmt::Result {
        let (op, millis, mut row) = (change.op, self.millis(change), String::new());
        self.row(change, &mut row)?;
        let at = || {
            chrono::DateTime::from_timestamp_millis(millis as i64).unwrap_or_default().format("%Y-%m-%dT%H:%M:%S%.3fZ")
        };
        // Four changes make a transaction.
        match self.format {
            Format::Json => writeln!(text, "{{\"at\":\"{}\",\"op\":\"{op}\",{row}}}", at()),
            Format::Csv => writeln!(text, "{},{op},{row}", at()),
            Format::ChangeTable => {
                let code = "dc?u".find(op).unwrap_or(0) + 1;
                writeln!(text, "0x{},0x{},{code},0x3F,{row}", lsn(change.number | 3, ""), lsn(change.number, ""))
            }
            Format::Debezium | Format::DebeziumWithSchema => {
                let (row, table) = (format!("{{{row}}}"), change.key % self.tables);
                let (before, after) = (if op == 'c' { "null" } else { &row }, if op == 'd' { "null" } else { &row });
                let (commit, own) = (lsn(change.number | 3, ":"), lsn(change.number, ":"));
                writeln!(
                    text,
                    "{schema}{{\"before\":{before},\"after\":{after},\"source\":{{\"version\":\"3.2.0.Final\",\"connector\":\"sqlserver\",\
                     \"name\":\"shop\",\"ts_ms\":{millis},\"snapshot\":\"false\",\"db\":\"Shop\",\"sequence\":null,\"schema\":\"dbo\",\
                     \"table\":\"t{table}\",\"change_lsn\":\"{own}\",\"commit_lsn\":\"{commit}\",\"event_serial_no\":1}},\
                     \"op\":\"{op}\",\"ts_ms\":{millis},\"transaction\":null}}{}",
                    if schema.is_empty() { "" } else { "}" }
                )
            }
        }
    }

    pub fn lines(&self, changes: &[Change]) -> Vec<u8> {
        let field = |name: &str| json!({"type": if ["id", "n"].contains(&name) { "int64" } else { "string" }, "optional": true, "field": name});
        let part = |name: &str, fields: &[&str]| json!({"type": "struct", "fields": fields.iter().map(|name| field(name)).collect::<Vec<_>>(), "optional": true, "field": name});
        let source = [
            "version",
            "connector",
            "name",
            "ts_ms",
            "snapshot",
            "db",
            "sequence",
            "schema",
            "table",
            "change_lsn",
            "commit_lsn",
        ];
        let block = json!({"type": "struct", "fields": [part("before", &COLUMNS), part("after", &COLUMNS), part("source", &source), field("op")]});
        let schema = if self.format == Format::DebeziumWithSchema {
            format!("{{\"schema\":{block},\"payload\":")
        } else {
            String::new()
        };
        let mut text = String::new();
        changes.iter().try_for_each(|change| self.line(change, &schema, &mut text)).expect("a String takes any write");
        text.into_bytes()
    }
}

/// The LSN of a change, with `colon` between its parts.
pub fn lsn(number: u64, colon: &str) -> String {
    format!("{:08x}{colon}{:08x}{colon}{:04x}", 40 + (number >> 24), number >> 6 & 0x3_FFFF, number & 63)
}
