//! Classic Delta checkpoints, so that readers need not replay a long log.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use parquet::arrow::ArrowWriter;
use serde_json::json;
use tidewell_model::Result;

use super::{DeltaTable, add, log_folder, schema};
use crate::Lake;

fn layout() -> Schema {
    use DataType::{Boolean, Int32, Int64, Utf8};
    let field = |name: &str, kind| Field::new(name, kind, true);
    let group = |name: &str, fields: Vec<Field>| Field::new_struct(name, fields, true);
    let list = |name: &str| Field::new_list(name, field("element", Utf8), true);
    let map = |name: &str| {
        Field::new_map(name, "key_value", Field::new("key", Utf8, false), field("value", Utf8), false, true)
    };
    let vector = || {
        let place = [field("storageType", Utf8), field("pathOrInlineDv", Utf8), field("offset", Int32)];
        group(
            "deletionVector",
            place.into_iter().chain([field("sizeInBytes", Int32), field("cardinality", Int64)]).collect(),
        )
    };
    let file = |name: &str, more: Vec<Field>| {
        let common =
            [field("path", Utf8), map("partitionValues"), field("size", Int64), field("dataChange", Boolean), vector()];
        group(name, common.into_iter().chain(more).collect())
    };
    let format = group("format", vec![field("provider", Utf8), map("options")]);
    Schema::new(vec![
        file("add", vec![field("modificationTime", Int64), field("stats", Utf8)]),
        file("remove", vec![field("deletionTimestamp", Int64)]),
        group("txn", vec![field("appId", Utf8), field("version", Int64)]),
        group(
            "metaData",
            vec![
                field("id", Utf8),
                format,
                field("schemaString", Utf8),
                list("partitionColumns"),
                map("configuration"),
            ],
        ),
        group(
            "protocol",
            vec![
                field("minReaderVersion", Int32),
                field("minWriterVersion", Int32),
                list("readerFeatures"),
                list("writerFeatures"),
            ],
        ),
    ])
}

pub(crate) fn write_checkpoint(lake: &Lake, table: &DeltaTable, time: i64) -> Result<()> {
    let Some(log) = table.files.log else { return Ok(()) };
    let mut actions = schema::actions(log, &table.columns, table.has_deletions).to_vec();
    actions.extend(table.files.iter().map(|file| add(file, time, false)));
    let layout = Arc::new(layout());
    let mut decoder = arrow::json::ReaderBuilder::new(layout.clone()).build_decoder()?;
    let mut writer = ArrowWriter::try_new(Vec::new(), layout, None)?;
    for some in actions.chunks(1024) {
        decoder.serialize(some)?;
        decoder.flush()?.map_or(Ok(()), |batch| writer.write(&batch))?;
    }
    let folder = log_folder(&table.folder);
    lake.store.put(&format!("{folder}/{:020}.checkpoint.parquet", log.version), writer.into_inner()?.into())?;
    let pointer = json!({"version": log.version, "size": actions.len()});
    lake.store.put(&format!("{folder}/_last_checkpoint"), pointer.to_string().into())
}
