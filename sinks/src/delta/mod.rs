//! Delta logs. They are written from commit records and never read back.

mod checkpoint;
mod schema;
mod stats;

use std::sync::Arc;

use serde_json::{Value, json};
use tidewell_model::record::{DataFile, DeltaLog, FileChanges, Files, LakeState, Part, Record, Table};
use tidewell_model::{Column, Result};

pub(crate) use self::checkpoint::write_checkpoint;
pub(crate) use self::stats::stats;
use crate::store::{REQUESTS_MAX, in_parallel};
use crate::{Lake, stored};

pub(crate) fn log_folder(folder: &str) -> String {
    format!("{folder}/_delta_log")
}

pub(crate) fn exists(lake: &Lake, folder: &str) -> bool {
    lake.store.list(&log_folder(folder)).is_ok_and(|entries| !entries.is_empty())
}

/// One of the lake's Delta tables as it stands.
pub(crate) struct DeltaTable<'a> {
    pub folder: String,
    pub columns: Vec<Column>,
    pub has_deletions: bool,
    pub files: &'a Files,
}

impl<'a> DeltaTable<'a> {
    pub fn all(state: &'a LakeState) -> impl Iterator<Item = Self> {
        let parts = state
            .tables
            .iter()
            .flat_map(|(name, table)| [Part::History, Part::Current].map(|part| Self::of(name, table, part)));
        parts.chain([Self::rejects(state)]).filter(|table| table.files.log.is_some())
    }

    fn of(name: &str, table: &'a Table<Files>, part: Part) -> Self {
        Self {
            folder: part.folder(name),
            columns: stored::columns(&table.schema, part),
            has_deletions: part == Part::Current,
            files: table.part(part),
        }
    }

    fn rejects(state: &'a LakeState) -> Self {
        Self {
            folder: stored::REJECTS.to_string(),
            columns: stored::reject_columns(),
            has_deletions: false,
            files: &state.rejects,
        }
    }
}

/// Writes the log entries that take each table from `before` through `record`. `resuming` expects them to be there.
pub(crate) fn publish(lake: &Lake, before: &LakeState, record: &Record, resuming: bool) -> Result<()> {
    let nothing = Table::default();
    let mut entries = Vec::new();
    for (name, changes) in &record.tables {
        for part in [Part::History, Part::Current] {
            let table = DeltaTable::of(name, before.tables.get(name).unwrap_or(&nothing), part);
            entries.extend(entry(&table, &stored::columns(&changes.schema, part), changes.part(part), record));
        }
    }
    entries.extend(entry(&DeltaTable::rejects(before), &stored::reject_columns(), &record.rejects, record));
    in_parallel(REQUESTS_MAX, &entries, |(path, text)| {
        let is_there = resuming && lake.store.get(path)?.is_some();
        if is_there || lake.create(path, text.clone().into())? {
            return Ok(());
        }
        Err(tidewell_model::Error::new(format!("something else has written {path}"))
            .hint("Only tidewell may write to the lake's tables. Remove that entry and any after it."))
    })
    .map(drop)
}

/// The path and text of a table's next log entry, if `changes` make one.
fn entry(table: &DeltaTable, columns: &[Column], changes: &FileChanges, record: &Record) -> Option<(String, String)> {
    let log @ DeltaLog { version, .. } = changes.log.filter(|log| Some(*log) != table.files.log)?;
    let time = record.time.timestamp_millis();
    let info = json!({"timestamp": time, "operation": "STREAMING UPDATE", "operationParameters": {"epochId": record.commit.to_string()}, "engineInfo": "tidewell"});
    let mut actions = vec![json!({"commitInfo": info})];
    if version == 0 || columns != table.columns {
        actions.extend(schema::actions(log, columns, table.has_deletions));
    }
    let changes_data = |name: &String| !changes.moved.contains(name);
    // An entry can change in ways that are nothing to Delta.
    let is_news =
        |file: &&Arc<DataFile>| table.files.files.get(&file.name).is_none_or(|old| old.deletions != file.deletions);
    let replaced = changes.put.iter().filter(is_news).map(|file| &file.name).chain(&changes.remove);
    for old in replaced.filter_map(|name| table.files.files.get(name)).filter(|_| version > 0) {
        let mut remove = json!({"path": old.name, "deletionTimestamp": time, "dataChange": changes_data(&old.name), "partitionValues": {}, "size": old.bytes, "extendedFileMetadata": true});
        describe_deletions(old, &mut remove);
        actions.push(json!({"remove": remove}));
    }
    actions.extend(changes.put.iter().filter(is_news).map(|file| add(file, time, changes_data(&file.name))));
    let text = actions.iter().map(|action| format!("{action}\n")).collect();
    Some((format!("{}/{version:020}.json", log_folder(&table.folder)), text))
}

fn add(file: &DataFile, time: i64, changes_data: bool) -> Value {
    // With rows deleted, the least and greatest values are only bounds.
    let stats = match file.deletions {
        Some(_) => file.stats.replacen('{', "{\"tightBounds\":false,", 1),
        None => file.stats.clone(),
    };
    let mut add = json!({"path": file.name, "partitionValues": {}, "size": file.bytes, "modificationTime": time, "dataChange": changes_data, "stats": stats});
    describe_deletions(file, &mut add);
    json!({"add": add})
}

fn describe_deletions(file: &DataFile, action: &mut Value) {
    if let Some(deletions) = &file.deletions {
        action["deletionVector"] = json!({
            "storageType": "u",
            "pathOrInlineDv": z85::encode(deletions.file.as_bytes()),
            "offset": deletions.offset,
            "sizeInBytes": deletions.bytes,
            "cardinality": deletions.rows,
        });
    }
}
