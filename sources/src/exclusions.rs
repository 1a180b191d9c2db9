//! Looks for the fields that `exclude` names. A name that matches nothing may be misspelt, and let a secret through.

use tidewell_model::same_name;

use crate::format::json;
use crate::rows::{Cell, Names, Value};
use crate::{Finding, TableSpec};

/// Looking at every row for a field that never comes would slow the run.
const ROWS_MAX: usize = 10_000;

/// What one decoder has seen of a table's first rows.
pub(crate) struct Lookout {
    unmet: Vec<String>,
    rows: usize,
}

impl Lookout {
    pub fn new(table: &TableSpec) -> Self {
        Self { unmet: table.exclude.clone(), rows: 0 }
    }

    #[inline]
    pub fn look_at(&mut self, row: &[Cell], names: &Names) {
        if !self.unmet.is_empty() && self.rows < ROWS_MAX {
            self.cross_off(row, names);
        }
    }

    #[cold]
    fn cross_off(&mut self, row: &[Cell], names: &Names) {
        self.rows += usize::from(!row.is_empty());
        self.unmet.retain(|path| !row.iter().any(|(name, value)| has(names.name(*name), value, path)));
    }

    /// The names that no row has had, once there has been a row.
    pub fn unmet(&self) -> Option<&[String]> {
        (self.rows > 0).then_some(&self.unmet)
    }
}

/// Whether the dotted `path` is the field called `name`, or leads to one within its `value`.
fn has(name: &str, value: &Value, path: &str) -> bool {
    let rest = path.split_at_checked(name.len()).filter(|(start, _)| same_name(start, name)).map(|(_, rest)| rest);
    rest.is_some_and(|rest| rest.is_empty() || rest.strip_prefix('.').is_some_and(|rest| holds(value, rest)))
}

fn holds(value: &Value, path: &str) -> bool {
    let (text, mut is_found) = (value.text().unwrap_or_default(), false);
    let mut look = |name: &str, inner: Value| {
        is_found |= has(name, &inner, path);
        Ok(())
    };
    // Broken JSON is for the decoder to report.
    _ = match text.as_bytes().first() {
        Some(b'{') => json::members(&text, look),
        Some(b'[') => json::elements(&text, |element| match element {
            Value::Nested(object) if object.starts_with('{') => json::members(object, &mut look),
            _ => Ok(()),
        }),
        _ => Ok(()),
    };
    is_found
}

/// The warning that the entry called `table` excludes `name` in vain.
pub(crate) fn warning(table: &str, name: &str) -> Finding {
    Finding::warning(format!("table {table} excludes {name:?}, and no such field has been seen"))
        .hint(format!("Check its spelling in tables.{table}.exclude: a field of any other name is stored."))
}
