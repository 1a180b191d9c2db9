//! A row from the driver, and its values in the lake's terms.
//!
//! The driver's own conversions lose digits and misplace offsets, so only its raw fields are used. Its rows are several
//! times larger than their values and in many pieces, so each is packed into one before it goes to another thread.

use tiberius::ColumnData;
use tiberius::time::{DateTime2, Time};

use crate::rows::Value;

const DAYS_FROM_YEAR_1_TO_1970: i32 = 719_162;
const DAYS_FROM_1900_TO_1970: i32 = 25_567;
const DAY_MICROS: i64 = 86_400_000_000;

/// The first byte of a packed value. Null has no bytes.
mod tag {
    pub const BOOL: u8 = 0;
    pub const INT: u8 = 1;
    pub const FLOAT32: u8 = 2;
    pub const FLOAT64: u8 = 3;
    pub const DECIMAL: u8 = 4;
    pub const TEXT: u8 = 5;
    pub const BYTES: u8 = 6;
    pub const DATE: u8 = 7;
    pub const TIME: u8 = 8;
    pub const INSTANT: u8 = 9;
}

const OFFSET_BYTES: usize = size_of::<usize>();

/// Where each value starts and where the last ends, and then the values.
#[derive(Default)]
pub struct Row(Vec<u8>);

impl From<tiberius::Row> for Row {
    fn from(row: tiberius::Row) -> Self {
        let bytes = |(_, cell): (_, &ColumnData)| match cell {
            ColumnData::String(Some(text)) => 1 + text.len(),
            ColumnData::Binary(Some(bytes)) => 1 + bytes.len(),
            ColumnData::Guid(Some(_)) => 1 + uuid::fmt::Hyphenated::LENGTH,
            _ => 18,
        };
        let mut packed = Self::with_room(row.len(), row.cells().map(bytes).sum());
        for (index, (_, cell)) in row.cells().enumerate() {
            match cell {
                ColumnData::Guid(Some(id)) => packed.put(index, Value::Text(&id.to_string())),
                _ => packed.put(index, value_of(cell)),
            }
        }
        packed
    }
}

#[inline(always)]
fn value_of<'a>(cell: &'a ColumnData) -> Value<'a> {
    match cell {
        ColumnData::Bit(Some(flag)) => Value::Bool(*flag),
        ColumnData::U8(Some(number)) => Value::Int((*number).into()),
        ColumnData::I16(Some(number)) => Value::Int((*number).into()),
        ColumnData::I32(Some(number)) => Value::Int((*number).into()),
        ColumnData::I64(Some(number)) => Value::Int(*number),
        ColumnData::F32(Some(number)) => Value::Float32(*number),
        ColumnData::F64(Some(number)) => Value::Float64(*number),
        ColumnData::Numeric(Some(number)) => Value::decimal(number.value(), number.scale()),
        ColumnData::String(Some(text)) => Value::Text(text),
        ColumnData::Xml(Some(xml)) => Value::Text(xml.as_ref().as_ref()),
        ColumnData::Binary(Some(bytes)) => Value::Bytes(bytes),
        ColumnData::Date(Some(date)) => Value::Date(date.days() as i32 - DAYS_FROM_YEAR_1_TO_1970),
        ColumnData::Time(Some(time)) => Value::Time(nanos(*time)),
        ColumnData::DateTime2(Some(time)) => datetime2(*time),
        // On the wire this part is in UTC already.
        ColumnData::DateTimeOffset(Some(time)) => datetime2(time.datetime2()),
        ColumnData::DateTime(Some(time)) => {
            // Three-hundredths of a second, which SQL Server shows as .000, .003 and .007.
            let millis = (i64::from(time.seconds_fragments()) * 10 + 1) / 3;
            instant(time.days().saturating_sub(DAYS_FROM_1900_TO_1970), millis * 1_000_000)
        }
        ColumnData::SmallDateTime(Some(time)) => {
            let minutes = i64::from(time.seconds_fragments());
            instant(i32::from(time.days()) - DAYS_FROM_1900_TO_1970, minutes * 60_000_000_000)
        }
        _ => Value::Null,
    }
}

impl Row {
    fn with_room(count: usize, value_bytes: usize) -> Self {
        let first = (count + 1) * OFFSET_BYTES;
        let mut bytes = Vec::with_capacity(first + value_bytes);
        bytes.extend_from_slice(&first.to_le_bytes());
        bytes.resize(first, 0);
        Self(bytes)
    }

    /// Sets the value after the last one that was set.
    #[inline(always)]
    fn put(&mut self, index: usize, value: Value) {
        let mut put = |head: &[u8], rest: &[u8]| [head, rest].iter().for_each(|part| self.0.extend_from_slice(part));
        match value {
            Value::Bool(flag) => put(&[tag::BOOL], &[flag.into()]),
            Value::Int(number) => put(&[tag::INT], &number.to_le_bytes()),
            Value::Float32(number) => put(&[tag::FLOAT32], &number.to_le_bytes()),
            Value::Float64(number) => put(&[tag::FLOAT64], &number.to_le_bytes()),
            Value::Decimal(digits, scale) => put(&[tag::DECIMAL, scale], &digits),
            Value::Text(text) => put(&[tag::TEXT], text.as_bytes()),
            Value::Bytes(bytes) => put(&[tag::BYTES], bytes),
            Value::Date(days) => put(&[tag::DATE], &days.to_le_bytes()),
            Value::Time(nanos) => put(&[tag::TIME], &nanos.to_le_bytes()),
            Value::Instant(micros, nanos) => {
                put(&[tag::INSTANT, nanos as u8, (nanos >> 8) as u8], &micros.to_le_bytes())
            }
            _ => {}
        }
        let end = self.0.len();
        self.0[(index + 1) * OFFSET_BYTES..][..OFFSET_BYTES].copy_from_slice(&end.to_le_bytes());
    }

    fn of<'a>(count: usize, value: impl Fn(usize) -> Value<'a>) -> Self {
        let mut row = Self::with_room(count, 0);
        (0..count).for_each(|index| row.put(index, value(index)));
        row
    }

    #[inline(always)]
    fn offset(&self, index: usize) -> usize {
        usize::from_le_bytes(first(&self.0[index * OFFSET_BYTES..]))
    }

    #[inline(always)]
    fn len(&self) -> usize {
        if self.0.is_empty() { 0 } else { self.offset(0) / OFFSET_BYTES - 1 }
    }

    /// Null beyond the row's end.
    #[inline]
    pub fn value(&self, index: usize) -> Value<'_> {
        let packed = if index < self.len() { &self.0[self.offset(index)..self.offset(index + 1)] } else { &[] };
        match *packed {
            [tag::BOOL, flag] => Value::Bool(flag != 0),
            [tag::INT, ref rest @ ..] => Value::Int(i64::from_le_bytes(first(rest))),
            [tag::FLOAT32, ref rest @ ..] => Value::Float32(f32::from_le_bytes(first(rest))),
            [tag::FLOAT64, ref rest @ ..] => Value::Float64(f64::from_le_bytes(first(rest))),
            [tag::DECIMAL, scale, ref rest @ ..] => Value::Decimal(first(rest), scale),
            [tag::TEXT, ref rest @ ..] => Value::Text(str::from_utf8(rest).expect("text was packed")),
            [tag::BYTES, ref rest @ ..] => Value::Bytes(rest),
            [tag::DATE, ref rest @ ..] => Value::Date(i32::from_le_bytes(first(rest))),
            [tag::TIME, ref rest @ ..] => Value::Time(i64::from_le_bytes(first(rest))),
            [tag::INSTANT, low, high, ref rest @ ..] => {
                Value::Instant(i64::from_le_bytes(first(rest)), u16::from_le_bytes([low, high]))
            }
            _ => Value::Null,
        }
    }

    /// A copy that is null in all but these places.
    pub fn only(&self, places: &[usize]) -> Self {
        Self::of(self.len(), |place| if places.contains(&place) { self.value(place) } else { Value::Null })
    }

    pub fn is_null(&self, index: usize) -> bool {
        self.value(index) == Value::Null
    }

    /// Zero for null.
    pub fn int(&self, index: usize) -> i64 {
        match self.value(index) {
            Value::Int(number) => number,
            Value::Bool(flag) => flag.into(),
            _ => 0,
        }
    }

    pub fn flag(&self, index: usize) -> bool {
        self.int(index) != 0
    }

    /// Empty for null.
    pub fn bytes(&self, index: usize) -> &[u8] {
        if let Value::Bytes(bytes) = self.value(index) { bytes } else { &[] }
    }

    pub fn micros(&self, index: usize) -> Option<i64> {
        if let Value::Instant(micros, _) = self.value(index) { Some(micros) } else { None }
    }

    /// Any value, in a spelling that SQL Server reads back exactly. Bytes are in base64, and null is empty.
    pub fn text(&self, index: usize) -> String {
        let value = self.value(index);
        let mut text = value.text().unwrap_or_default().into_owned();
        match value {
            Value::Instant(..) => text.truncate("0001-01-01T00:00:00.0000000".len()),
            Value::Bool(flag) => text = u8::from(flag).to_string(),
            _ => {}
        }
        text
    }

    /// The values in `places`.
    pub fn part(&self, places: std::ops::Range<usize>) -> Self {
        Self::of(places.end.min(self.len()).saturating_sub(places.start), |place| self.value(places.start + place))
    }

    /// A row of nulls, but for these values at `places`.
    pub fn spread(&self, places: &[usize]) -> Self {
        let value = |place| places.iter().position(|wanted| *wanted == place).map(|index| self.value(index));
        Self::of(places.iter().max().map_or(0, |last| last + 1), |place| value(place).unwrap_or_default())
    }

    /// A copy that has `other`'s values in the places that `is_taken` picks.
    pub fn with_values_of(&self, other: &Self, is_taken: impl Fn(usize) -> bool) -> Self {
        Self::of(self.len(), |place| if is_taken(place) { other } else { self }.value(place))
    }

    pub fn memory_bytes(&self) -> usize {
        self.0.capacity()
    }
}

#[inline(always)]
fn first<const COUNT: usize>(bytes: &[u8]) -> [u8; COUNT] {
    *bytes.first_chunk().expect("a value is packed whole")
}

fn nanos(time: Time) -> i64 {
    time.increments() as i64 * 10i64.pow(9u32.saturating_sub(time.scale().into()))
}

fn datetime2(time: DateTime2) -> Value<'static> {
    instant(time.date().days() as i32 - DAYS_FROM_YEAR_1_TO_1970, nanos(time.time()))
}

fn instant(days: i32, nanos: i64) -> Value<'static> {
    Value::Instant(i64::from(days).saturating_mul(DAY_MICROS).saturating_add(nanos / 1000), (nanos % 1000) as u16)
}
