//! A file's statistics for the log. Readers skip files by them, so each must bound the true values or be left out.

use arrow::datatypes::{DataType, Schema};
use chrono::{DateTime, Datelike, NaiveDate};
use parquet::file::metadata::ParquetMetaData;
use parquet::file::statistics::Statistics;
use serde_json::{Map, Value, json};
use tidewell_model::Result;

/// Delta's usual limit. The lake's own columns are counted apart.
const COLUMNS_MAX: usize = 32;

pub(crate) fn stats(metadata: &ParquetMetaData, schema: &Schema) -> Result<String> {
    let (mut least, mut greatest, mut nulls) = (Map::new(), Map::new(), Map::new());
    // Only a file of many millions of rows has more than one row group.
    for chunk in
        metadata.row_groups().iter().filter(|_| metadata.num_row_groups() == 1).flat_map(|group| group.columns())
    {
        let ([name], Some(statistics)) = (chunk.column_path().parts(), chunk.statistics()) else { continue };
        let (index, field) = schema.column_with_name(name).expect("the file was written with this schema");
        if index >= COLUMNS_MAX && !tidewell_model::META_COLUMNS.contains(&name.as_str()) {
            continue;
        }
        nulls.extend(statistics.null_count_opt().map(|count| (name.clone(), count.into())));
        if let Some((low, high)) = bounds(statistics, field.data_type()) {
            least.insert(name.clone(), low);
            greatest.insert(name.clone(), high);
        }
    }
    let rows = metadata.file_metadata().num_rows();
    Ok(json!({"numRecords": rows, "minValues": least, "maxValues": greatest, "nullCount": nulls}).to_string())
}

/// Floats are left out for their NaNs, and decimals because some readers take them through a float.
fn bounds(statistics: &Statistics, kind: &DataType) -> Option<(Value, Value)> {
    let (low, high) = match statistics {
        Statistics::Int32(values) => (i64::from(*values.min_opt()?), i64::from(*values.max_opt()?)),
        Statistics::Int64(values) => (*values.min_opt()?, *values.max_opt()?),
        // A long greatest value has been cut and then raised, so it is still a bound.
        Statistics::ByteArray(values) if *kind != DataType::Binary => {
            return Some((values.min_opt()?.as_utf8().ok()?.into(), values.max_opt()?.as_utf8().ok()?.into()));
        }
        _ => return None,
    };
    let is_readable = |year: i32| (1..=9999).contains(&year);
    match kind {
        _ if kind.is_integer() => Some((low.into(), high.into())),
        DataType::Date32 => {
            let date = |days| {
                Some(
                    NaiveDate::from_epoch_days(days as i32).filter(|date| is_readable(date.year()))?.to_string().into(),
                )
            };
            date(low).zip(date(high))
        }
        // The log has milliseconds only, so the greatest is rounded up.
        DataType::Timestamp(_, zone) => {
            let time = |millis| {
                let time = DateTime::from_timestamp_millis(millis).filter(|time| is_readable(time.year()))?;
                Some(
                    format!("{}{}", time.format("%Y-%m-%dT%H:%M:%S%.3f"), if zone.is_some() { "Z" } else { "" }).into(),
                )
            };
            time(low.div_euclid(1000)).zip(time(high.checked_add(999)?.div_euclid(1000)))
        }
        _ => None,
    }
}
