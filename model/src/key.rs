//! A row's key in a fixed width, whatever its columns.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, Decimal128Array, NullArray};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::Int64Type;
use serde::{Deserialize, Serialize};

use crate::canonical::{Canonical, hash};
use crate::{Result, Schema, nanos_column};

/// One integer is kept as it is, which keeps neighbours together. Anything else is 111 bits of SipHash.
/// The top [`Key::SPARE_BITS`] are zero. Tombstones store keys, so this is part of the lake's format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key(pub u128);

impl Key {
    pub const SPARE_BITS: u32 = 16;
    const HASHED: u128 = 1 << (127 - Self::SPARE_BITS);
    /// The key of a row that has none, such as a truncate.
    pub const ABSENT: Self = Self(1 << 64);

    #[inline]
    fn of_integer(number: i64) -> Self {
        Self((number ^ i64::MIN) as u64 as u128)
    }

    fn hashed(bytes: &[u8]) -> Self {
        Self(hash(bytes) & (Self::HASHED - 1) | Self::HASHED)
    }

    /// The text `7` is the key 7, so that a key column can widen from integers to text.
    fn of_text(text: &[u8]) -> Self {
        let number = (text.len() <= 20).then(|| str::from_utf8(text).ok()?.parse::<i64>().ok()).flatten();
        match number {
            Some(number) if itoa::Buffer::new().format(number).as_bytes() == text => Self::of_integer(number),
            _ => Self::hashed(text),
        }
    }

    /// Which of `shards` workers owns the key.
    #[inline]
    pub fn shard(self, shards: usize) -> usize {
        let mixed = (self.0 as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        ((mixed as u128 * shards as u128) >> 64) as usize
    }
}

/// The key of each row of a batch.
#[derive(Clone, Debug)]
pub enum Keys {
    /// The key column itself, where that is one `int64`. These take no memory, and are never copied.
    Column(ScalarBuffer<i64>),
    Packed(Decimal128Array),
}

impl FromIterator<Key> for Keys {
    fn from_iter<I: IntoIterator<Item = Key>>(keys: I) -> Self {
        Self::Packed(Decimal128Array::from_iter_values(keys.into_iter().map(|key| key.0 as i128)))
    }
}

impl Keys {
    #[inline]
    pub(crate) fn get(&self, row: usize) -> Key {
        match self {
            Self::Column(numbers) => Key::of_integer(numbers[row]),
            Self::Packed(keys) => Key(keys.values()[row] as u128),
        }
    }

    pub(crate) fn in_column(schema: &Schema, columns: &[ArrayRef]) -> Option<Self> {
        let [name] = schema.key() else { return None };
        let numbers = columns[schema.find(name)?].as_primitive_opt::<Int64Type>()?;
        (numbers.null_count() == 0).then(|| Self::Column(numbers.values().clone()))
    }

    /// The same keys, apart from any column.
    pub(crate) fn packed(&self) -> Self {
        match self {
            Self::Column(numbers) => numbers.iter().copied().map(Key::of_integer).collect(),
            Self::Packed(_) => self.clone(),
        }
    }

    /// What must travel beside the columns.
    pub(crate) fn array(&self) -> ArrayRef {
        match self {
            Self::Column(numbers) => Arc::new(NullArray::new(numbers.len())),
            Self::Packed(keys) => Arc::new(keys.clone()),
        }
    }

    /// The inverse of [`Self::array`].
    pub(crate) fn from_array(array: &ArrayRef, schema: &Schema, columns: &[ArrayRef]) -> Self {
        let packed = array.as_primitive_opt().cloned().map(Self::Packed);
        packed.or_else(|| Self::in_column(schema, columns)).expect("keys that are not packed are in their column")
    }

    /// In a table without a key, the position stands in, to spread rows over workers.
    pub(crate) fn of_rows(schema: &Schema, columns: &[ArrayRef], positions: &BinaryArray) -> Result<Self> {
        if let Some(keys) = Self::in_column(schema, columns) {
            return Ok(keys);
        }
        let column = |name: &str| schema.find(name).map(|index| &columns[index]);
        let rows = 0..positions.len();
        if schema.key().is_empty() {
            return Ok(rows.map(|row| Key::hashed(positions.value(row))).collect());
        }
        let mut parts = Vec::new();
        for name in schema.key() {
            for array in [column(name), column(&nanos_column(name))].into_iter().flatten() {
                parts.push((Canonical::new(array)?, array.logical_nulls()));
            }
        }
        if let [(Canonical::Int(numbers), None)] = parts.as_slice() {
            return Ok(numbers.values().iter().copied().map(Key::of_integer).collect());
        }
        let mut bytes = Vec::new();
        let key = |row| {
            bytes.clear();
            let mut present = 0;
            for (values, _) in parts.iter().filter(|(_, nulls)| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)))
            {
                let start = bytes.len();
                values.write(row, &mut bytes);
                bytes.extend(((bytes.len() - start) as u32).to_le_bytes());
                present += 1;
            }
            match present {
                0 => Key::ABSENT,
                1 => Key::of_text(&bytes[..bytes.len() - size_of::<u32>()]),
                _ => Key::hashed(&bytes),
            }
        };
        Ok(rows.map(key).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_keys_keep_their_encoding() {
        assert_eq!(Key::of_text(b"7"), Key(0x8000_0000_0000_0007));
        assert_ne!(Key::of_text(b"07"), Key::of_integer(7));
        assert_eq!(Key::of_text(b"order-7"), Key(4_784_351_603_779_607_821_872_864_347_307_356));
    }
}
