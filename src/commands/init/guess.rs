//! Picks the columns that look like a table's key, event id and time. A name suggests one, and the rows must agree.

use std::collections::{BTreeMap, HashMap, HashSet};

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::util::display::array_value_to_string;
use tidewell_model::{ChangeBatch, ColumnType, Op, Origin, digests};
use tidewell_sources::Format;
use tidewell_sources::rows::parse_instant;

#[derive(Default)]
pub(super) struct Guesses {
    pub key: Option<String>,
    pub id: Option<String>,
    pub time: Option<String>,
    pub are_cloud_events: bool,
    /// The text columns whose values are all times, with the type to declare.
    pub timestamps: BTreeMap<String, ColumnType>,
}

pub(super) fn is_named_as_time(name: &str) -> bool {
    let lower = name.to_lowercase();
    lower.contains("time")
        || ["_at", "_ts", "date"].iter().any(|end| lower.ends_with(end))
        || ["at", "ts"].contains(&lower.as_str())
}

fn is_named_as_id(name: &str) -> bool {
    let lower = name.to_lowercase();
    ["id", "uuid", "key"]
        .iter()
        .any(|id| lower == *id || lower.ends_with(&format!("_{id}")) || lower.ends_with(&format!(" {id}")))
        || name.ends_with("Id")
        || name.ends_with("ID")
}

fn texts(array: &ArrayRef) -> impl Iterator<Item = String> {
    (0..array.len()).map(|row| array_value_to_string(array, row).unwrap_or_default())
}

/// The type of a text column whose values are all times of day on a date.
fn timestamp_type(array: &ArrayRef) -> Option<ColumnType> {
    let values = || array.as_string_opt::<i32>().into_iter().flatten().flatten();
    let mut order = None;
    let are_times = values().next().is_some()
        && values().all(|text| text.contains(':') && parse_instant(text, &mut order).is_some());
    let has_zone = |text: &str| {
        text.ends_with(['Z', 'z', 'C', 'T'])
            || text.rsplit_once(['+', '-']).is_some_and(|(before, _)| before.contains(':'))
    };
    are_times.then(|| if values().any(has_zone) { ColumnType::TimestampTz } else { ColumnType::Timestamp })
}

impl Guesses {
    pub fn of(table: &str, rows: &ChangeBatch, format: Format) -> Self {
        let columns = || rows.schema.columns.iter().zip(&rows.columns);
        let complete = || {
            columns().filter(|(_, array)| {
                (0..rows.len())
                    .all(|row| rows.op(row) == Op::Truncate || array.is_valid(row) && !array.data_type().is_null())
            })
        };
        let inferred = columns().filter(|(column, _)| column.origin == Origin::Inferred);
        let timestamps: BTreeMap<_, _> =
            inferred.filter_map(|(column, array)| Some((column.name.clone(), timestamp_type(array)?))).collect();
        let mut ids: Vec<_> = complete().filter(|(column, _)| is_named_as_id(&column.name)).collect();
        if format.is_changes() {
            let is_own = |name: &str| {
                name.eq_ignore_ascii_case("id")
                    || table.starts_with(name.to_lowercase().trim_end_matches("id").trim_end_matches('_'))
            };
            ids.sort_by_key(|(column, _)| !is_own(&column.name));
            ids.extend(complete().take(1).filter(|(column, _)| column.name.to_lowercase().ends_with("id")));
            let key = ids.iter().find(|(_, array)| could_be_key(rows, array)).map(|(column, _)| column.name.clone());
            return Self { key, timestamps, ..Self::default() };
        }
        if rows.schema.find("specversion").is_some() {
            let key = complete().find(|(column, _)| column.name == "subject").map(|(column, _)| column.name.clone());
            return Self { key, are_cloud_events: true, timestamps, ..Self::default() };
        }

        let is_time = |column: &tidewell_model::Column| {
            timestamps.contains_key(&column.name)
                || matches!(column.kind, ColumnType::Timestamp | ColumnType::TimestampTz)
        };
        let mut times: Vec<_> = complete().map(|(column, _)| column).filter(|column| is_time(column)).collect();
        times.sort_by_key(|column| {
            !["updated", "modified", "event", "happened", "occurred"]
                .iter()
                .any(|word| column.name.to_lowercase().contains(word))
        });
        let time = times.first().map(|column| column.name.clone());
        // An event's id comes again only with the same row.
        let digests = digests(&rows.schema.columns, &rows.columns, rows.len()).unwrap_or_default();
        let is_unique = |array: &ArrayRef| {
            let mut seen = HashMap::new();
            texts(array).zip(&digests).all(|(value, digest)| *seen.entry(value).or_insert(digest) == digest)
        };
        let is_named_as_event =
            |name: &str| ["event", "message", "uuid"].iter().any(|word| name.to_lowercase().contains(word));
        let id = ids
            .iter()
            .filter(|_| time.is_some())
            .filter(|(_, array)| is_unique(array))
            .find(|(column, _)| ids.len() > 1 || is_named_as_event(&column.name));
        let id = id.map(|(column, _)| column.name.clone());
        let key = ids.iter().map(|(column, _)| column.name.clone()).find(|name| Some(name) != id.as_ref());
        Self { key, id, time, are_cloud_events: false, timestamps }
    }
}

/// Whether no two rows are ever live under one value, as far as the sample shows.
fn could_be_key(rows: &ChangeBatch, array: &ArrayRef) -> bool {
    let values: Vec<_> = texts(array).collect();
    let created = (0..rows.len()).filter(|row| matches!(rows.op(*row), Op::Insert | Op::Read));
    let deleted: HashSet<_> =
        (0..rows.len()).filter(|row| rows.op(*row) == Op::Delete).map(|row| &values[row]).collect();
    let mut seen = HashSet::new();
    let (all, repeats) = created.fold((0, 0), |(all, repeats), row| {
        (all + 1, repeats + usize::from(!seen.insert(&values[row]) && !deleted.contains(&values[row])))
    });
    // Messages are redelivered, and snapshots repeated.
    repeats * 2 < all.max(1)
}
