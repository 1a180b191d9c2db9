//! Kafka Connect's and Debezium's types as the lake's. `docs/types.md` has the table.

use std::collections::BTreeMap;

use serde::Deserialize;
use tidewell_model::{Column, ColumnType, Context, Origin, Result};

use crate::rows::{Description, Unit, Wire};

/// A type as Connect's JSON schema block has it. An Avro schema is put in these terms too.
#[derive(Clone, Default, Deserialize)]
pub(in crate::format) struct ConnectSchema {
    #[serde(rename = "type")]
    pub physical: String,
    pub name: Option<String>,
    pub field: Option<String>,
    #[serde(default)]
    pub fields: Vec<ConnectSchema>,
    pub items: Option<Box<ConnectSchema>>,
    #[serde(default)]
    pub parameters: BTreeMap<String, serde_json::Value>,
}

/// The table's columns, if the schema block is that of a change.
pub(super) fn describe(block: &str) -> Result<Option<Description>> {
    Ok(serde_json::from_str::<ConnectSchema>(block).context(|| "the schema block is malformed")?.columns_of_change())
}

impl ConnectSchema {
    pub fn of(physical: &str) -> Self {
        Self { physical: physical.to_string(), ..Self::default() }
    }

    pub fn columns(&self) -> Description {
        Description { columns: self.fields.iter().map(|field| field.column(false)).collect() }
    }

    /// The table's columns, if this is the envelope of a change.
    pub fn columns_of_change(&self) -> Option<Description> {
        let row = self.fields.iter().find(|field| matches!(field.field.as_deref(), Some("after" | "before")));
        row.map(Self::columns)
    }

    fn column(&self, nested: bool) -> (Column, Wire) {
        let parameter =
            |name: &str| self.parameters.get(name).and_then(|value| value.to_string().trim_matches('"').parse().ok());
        let logical = self.name.as_deref().and_then(|name| logical_type(name, parameter, nested));
        let (kind, wire) = logical.unwrap_or_else(|| self.physical_type());
        (Column::new(self.field.clone().unwrap_or_default(), kind, Origin::Described), wire)
    }

    fn physical_type(&self) -> (ColumnType, Wire) {
        let plain = match (self.physical.as_str(), &self.items) {
            ("boolean", _) => ColumnType::Bool,
            ("int8", _) => ColumnType::Int8,
            ("int16", _) => ColumnType::Int16,
            ("int32", _) => ColumnType::Int32,
            ("int64", _) => ColumnType::Int64,
            ("float" | "float32", _) => ColumnType::Float32,
            ("double" | "float64", _) => ColumnType::Float64,
            ("bytes", _) => return (ColumnType::Binary, Wire::Base64),
            ("array", Some(items)) => {
                let (element, wire) = items.column(true);
                return (ColumnType::Array(Box::new(element.kind)), Wire::Within(vec![wire]));
            }
            ("struct", _) if !self.fields.is_empty() => {
                let (fields, wires) = self.fields.iter().map(|field| field.column(true)).unzip();
                return (ColumnType::Struct(fields), Wire::Within(wires));
            }
            ("map" | "struct" | "array", _) => ColumnType::Json,
            _ => ColumnType::String,
        };
        (plain, Wire::Plain)
    }
}

/// The type that a logical type's name stands for, where that says more than its physical type.
fn logical_type(name: &str, parameter: impl Fn(&str) -> Option<i16>, nested: bool) -> Option<(ColumnType, Wire)> {
    const DIGITS_MAX: i16 = ColumnType::DECIMAL_DIGITS_MAX as i16;
    let prefixes = ["org.apache.kafka.connect.data.", "io.debezium.time.", "io.debezium.data.", "avro."];
    Some(match prefixes.iter().find_map(|prefix| name.strip_prefix(prefix))? {
        "Decimal" => {
            let (precision, scale) =
                (parameter("connect.decimal.precision").unwrap_or(DIGITS_MAX), parameter("scale")?);
            // PostgreSQL allows a scale below zero, and one above the precision.
            let kind = match precision.max(scale).saturating_sub(scale.min(0)) {
                digits @ 1..=DIGITS_MAX => ColumnType::Decimal(digits as u8, scale.max(0) as u8),
                _ => ColumnType::String,
            };
            (kind, Wire::Decimal(scale))
        }
        "VariableScaleDecimal" => (ColumnType::String, Wire::VariableDecimal),
        "Date" | "IsoDate" => (ColumnType::Date, Wire::Days),
        "Time" | "IsoTime" => (ColumnType::Time, Wire::Clock(Unit::Millis)),
        "MicroTime" => (ColumnType::Time, Wire::Clock(Unit::Micros)),
        "NanoTime" => (ColumnType::Time, Wire::Clock(Unit::Nanos)),
        "Timestamp" | "IsoTimestamp" => (ColumnType::Timestamp, Wire::Epoch(Unit::Millis)),
        "MicroTimestamp" => (ColumnType::Timestamp, Wire::Epoch(Unit::Micros)),
        // Only a table's own columns can have a second column for their nanoseconds.
        "NanoTimestamp" => (if nested { ColumnType::String } else { ColumnType::Timestamp }, Wire::Epoch(Unit::Nanos)),
        "ZonedTimestamp" => (ColumnType::TimestampTz, Wire::Plain),
        "timestamp-millis" => (ColumnType::TimestampTz, Wire::Epoch(Unit::Millis)),
        "timestamp-micros" => (ColumnType::TimestampTz, Wire::Epoch(Unit::Micros)),
        "timestamp-nanos" => {
            (if nested { ColumnType::String } else { ColumnType::TimestampTz }, Wire::Epoch(Unit::Nanos))
        }
        "Uuid" => (ColumnType::Uuid, Wire::Plain),
        "Json" => (ColumnType::Json, Wire::Plain),
        _ => return None,
    })
}
