//! A row from the driver, and its values in the lake's terms.
//!
//! The driver's own conversions lose digits and misplace offsets, so only its raw fields are used.

use tiberius::ColumnData;
use tiberius::time::{DateTime2, Time};

use crate::rows::Value;

const DAYS_FROM_YEAR_1_TO_1970: i32 = 719_162;
const DAYS_FROM_1900_TO_1970: i32 = 25_567;
const DAY_MICROS: i64 = 86_400_000_000;

#[derive(Default)]
pub struct Row(Vec<ColumnData<'static>>);

impl From<tiberius::Row> for Row {
    fn from(row: tiberius::Row) -> Self {
        let mut cells: Vec<_> = row.into_iter().collect();
        for cell in &mut cells {
            if let ColumnData::Guid(Some(id)) = cell {
                *cell = ColumnData::String(Some(id.to_string().into()));
            }
        }
        Self(cells)
    }
}

impl Row {
    /// Null beyond the row's end.
    #[inline]
    pub fn value(&self, index: usize) -> Value<'_> {
        match self.0.get(index) {
            Some(ColumnData::Bit(Some(flag))) => Value::Bool(*flag),
            Some(ColumnData::U8(Some(number))) => Value::Int((*number).into()),
            Some(ColumnData::I16(Some(number))) => Value::Int((*number).into()),
            Some(ColumnData::I32(Some(number))) => Value::Int((*number).into()),
            Some(ColumnData::I64(Some(number))) => Value::Int(*number),
            Some(ColumnData::F32(Some(number))) => Value::Float32(*number),
            Some(ColumnData::F64(Some(number))) => Value::Float64(*number),
            Some(ColumnData::Numeric(Some(number))) => Value::decimal(number.value(), number.scale()),
            Some(ColumnData::String(Some(text))) => Value::Text(text),
            Some(ColumnData::Xml(Some(xml))) => Value::Text(xml.as_ref().as_ref()),
            Some(ColumnData::Binary(Some(bytes))) => Value::Bytes(bytes),
            Some(ColumnData::Date(Some(date))) => Value::Date(date.days() as i32 - DAYS_FROM_YEAR_1_TO_1970),
            Some(ColumnData::Time(Some(time))) => Value::Time(nanos(*time)),
            Some(ColumnData::DateTime2(Some(time))) => datetime2(*time),
            // On the wire this part is in UTC already.
            Some(ColumnData::DateTimeOffset(Some(time))) => datetime2(time.datetime2()),
            Some(ColumnData::DateTime(Some(time))) => {
                // Three-hundredths of a second, which SQL Server shows as .000, .003 and .007.
                let millis = (i64::from(time.seconds_fragments()) * 10 + 1) / 3;
                instant(time.days().saturating_sub(DAYS_FROM_1900_TO_1970), millis * 1_000_000)
            }
            Some(ColumnData::SmallDateTime(Some(time))) => {
                let minutes = i64::from(time.seconds_fragments());
                instant(i32::from(time.days()) - DAYS_FROM_1900_TO_1970, minutes * 60_000_000_000)
            }
            _ => Value::Null,
        }
    }

    /// A copy that is null in all but these places.
    pub fn only(&self, places: &[usize]) -> Self {
        let cell = |(place, cell): (usize, &ColumnData<'static>)| match places.contains(&place) {
            true => cell.clone(),
            false => ColumnData::Bit(None),
        };
        Self(self.0.iter().enumerate().map(cell).collect())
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

    /// Removes the values from `index` on, and returns them.
    pub fn split_off(&mut self, index: usize) -> Self {
        Self(self.0.split_off(index.min(self.0.len())))
    }

    /// A row of nulls, but for these values at `places`.
    pub fn spread(self, places: &[usize]) -> Self {
        let mut cells = vec![ColumnData::Bit(None); places.iter().max().map_or(0, |last| last + 1)];
        places.iter().zip(self.0).for_each(|(place, cell)| cells[*place] = cell);
        Self(cells)
    }

    pub fn copy_from(&mut self, other: &Self, place: usize) {
        self.0[place].clone_from(&other.0[place]);
    }

    /// About the memory that the row takes.
    pub fn memory_bytes(&self) -> usize {
        let heap = |cell: &ColumnData| match cell {
            ColumnData::String(Some(text)) => text.len(),
            ColumnData::Binary(Some(bytes)) => bytes.len(),
            _ => 0,
        };
        size_of_val(&self.0[..]) + self.0.iter().map(heap).sum::<usize>()
    }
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
