//! A row's key in a fixed width, whatever its columns.

use arrow::array::{Array, ArrayRef, BinaryArray, Decimal128Array};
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

    /// The key of each row. In a table without one, the position stands in, to spread rows over workers.
    pub(crate) fn of_rows(schema: &Schema, columns: &[ArrayRef], positions: &BinaryArray) -> Result<Decimal128Array> {
        let column = |name: &str| schema.find(name).map(|index| &columns[index]);
        let rows = 0..positions.len();
        let packed = |key: Key| key.0 as i128;
        if schema.key().is_empty() {
            return Ok(Decimal128Array::from_iter_values(rows.map(|row| packed(Self::hashed(positions.value(row))))));
        }
        let mut parts = Vec::new();
        for name in schema.key() {
            for array in [column(name), column(&nanos_column(name))].into_iter().flatten() {
                parts.push((Canonical::new(array)?, array.logical_nulls()));
            }
        }
        if let [(Canonical::Int(numbers), None)] = parts.as_slice() {
            return Ok(Decimal128Array::from_iter_values(
                numbers.values().iter().map(|n| packed(Self::of_integer(*n))),
            ));
        }
        let mut bytes = Vec::new();
        Ok(Decimal128Array::from_iter_values(rows.map(|row| {
            bytes.clear();
            let mut present = 0;
            for (values, _) in parts.iter().filter(|(_, nulls)| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)))
            {
                let start = bytes.len();
                values.write(row, &mut bytes);
                bytes.extend(((bytes.len() - start) as u32).to_le_bytes());
                present += 1;
            }
            packed(match present {
                0 => Self::ABSENT,
                1 => Self::of_text(&bytes[..bytes.len() - size_of::<u32>()]),
                _ => Self::hashed(&bytes),
            })
        })))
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
