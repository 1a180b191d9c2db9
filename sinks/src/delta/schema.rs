//! A table's `protocol` and `metaData` actions. They ask readers for no feature that the table does not need.

use serde_json::{Value, json};
use tidewell_model::record::DeltaLog;
use tidewell_model::{Column, ColumnType};

/// Ids for column mapping must not change as a schema grows, so each column has this many for its nested fields.
const IDS_PER_COLUMN: usize = 10_000;

#[derive(Default)]
struct Needs {
    column_mapping: bool,
    timestamp_ntz: bool,
}

impl Needs {
    fn column(&mut self, column: &Column) {
        self.column_mapping |= column.name.contains([' ', ',', ';', '{', '}', '(', ')', '\n', '\t', '=']);
        self.kind(&column.kind);
    }

    fn kind(&mut self, kind: &ColumnType) {
        match kind {
            ColumnType::Timestamp => self.timestamp_ntz = true,
            ColumnType::Array(element) => self.kind(element),
            ColumnType::Struct(fields) => fields.iter().for_each(|field| self.column(field)),
            _ => {}
        }
    }
}

pub(super) fn actions(log: DeltaLog, columns: &[Column], has_deletions: bool) -> [Value; 2] {
    let mut needs = Needs::default();
    columns.iter().for_each(|column| needs.column(column));
    let features = [
        ("deletionVectors", has_deletions),
        ("timestampNtz", needs.timestamp_ntz),
        ("columnMapping", needs.column_mapping),
    ];
    let features: Vec<_> = features.iter().filter(|(_, needed)| *needed).map(|(name, _)| name).collect();
    let protocol = match features.is_empty() {
        true => json!({"minReaderVersion": 1, "minWriterVersion": 2}),
        false => {
            json!({"minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": features, "writerFeatures": features})
        }
    };
    let mut configuration = json!({});
    if has_deletions {
        configuration["delta.enableDeletionVectors"] = "true".into();
    }
    if needs.column_mapping {
        configuration["delta.columnMapping.mode"] = "name".into();
        configuration["delta.columnMapping.maxColumnId"] = ((columns.len() + 1) * IDS_PER_COLUMN).to_string().into();
    }
    // The lake's own columns come last, and so keep their distance from the end.
    let first_id =
        |index: usize, column: &Column| match tidewell_model::META_COLUMNS[..5].contains(&column.name.as_str()) {
            true => columns.len() - index,
            false => (index + 1) * IDS_PER_COLUMN,
        };
    let fields = columns
        .iter()
        .enumerate()
        .map(|(index, column)| field(column, &mut needs.column_mapping.then(|| first_id(index, column))));
    let metadata = json!({
        "id": log.id,
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json!({"type": "struct", "fields": fields.collect::<Vec<_>>()}).to_string(),
        "partitionColumns": [],
        "configuration": configuration,
    });
    [json!({"protocol": protocol}), json!({"metaData": metadata})]
}

/// Files keep the real names, so that they read the same with or without the log.
fn field(column: &Column, next_id: &mut Option<usize>) -> Value {
    let metadata = match next_id {
        Some(id) => {
            json!({"delta.columnMapping.id": std::mem::replace(id, *id + 1), "delta.columnMapping.physicalName": column.name})
        }
        None => json!({}),
    };
    json!({"name": column.name, "type": data_type(&column.kind, next_id), "nullable": true, "metadata": metadata})
}

fn data_type(kind: &ColumnType, next_id: &mut Option<usize>) -> Value {
    use ColumnType::*;
    match kind {
        Bool => "boolean".into(),
        Int8 => "byte".into(),
        Int16 => "short".into(),
        Int32 => "integer".into(),
        Int53 | Int64 => "long".into(),
        Float32 => "float".into(),
        Float64 => "double".into(),
        Decimal(..) | Binary | Date => kind.to_string().into(),
        Unknown | String | Time | Uuid | Json => "string".into(),
        Timestamp => "timestamp_ntz".into(),
        TimestampTz => "timestamp".into(),
        Array(element) => json!({"type": "array", "elementType": data_type(element, next_id), "containsNull": true}),
        Struct(fields) => {
            json!({"type": "struct", "fields": fields.iter().map(|inner| field(inner, next_id)).collect::<Vec<_>>()})
        }
    }
}
