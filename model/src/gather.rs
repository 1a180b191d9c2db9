//! Copies chosen rows out of several arrays into one.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, StringArray, new_null_array};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer, OffsetBuffer};
use arrow::datatypes::DataType;
use arrow::error::ArrowError;

use crate::RowRef;

const CACHE_LINE_BYTES: usize = 64;
/// Wider values gain nothing from being fetched ahead, since few share a cache line.
const NARROW_BYTES: usize = 24;
const FEW_ROWS: usize = 64;
const SAMPLE_ROWS: usize = 64;

pub(crate) fn gather(arrays: &[&dyn Array], rows: &[RowRef]) -> Result<ArrayRef, ArrowError> {
    if arrays.iter().all(|array| array.logical_null_count() == array.len()) {
        return Ok(new_null_array(arrays[0].data_type(), rows.len()));
    }
    if rows.len() * 16 <= arrays.iter().map(|array| array.len()).sum() {
        return arrow::compute::interleave(arrays, rows);
    }
    // Other cores wrote much of this. One pass in order fetches it many times faster than the scattered reads would.
    for array in arrays.iter().filter(|array| arrays.len() > 1 && array.len() > FEW_ROWS).map(|array| array.to_data()) {
        let narrow = array.buffers().iter().filter(|buffer| buffer.len() < NARROW_BYTES * array.len());
        let lines = narrow.map(|buffer| buffer.iter().step_by(CACHE_LINE_BYTES));
        std::hint::black_box(lines.map(|lines| lines.fold(0, |sum, byte| sum ^ byte)).fold(0, |a, b| a ^ b));
    }
    short_values(arrays, rows).map_or_else(|| arrow::compute::interleave(arrays, rows), Ok)
}

/// An array's offsets and bytes.
type Values<'a> = (&'a [i32], &'a [u8]);

/// Gathers text or bytes that are mostly short. For those, Arrow's `memcpy` of each costs more than all the rest.
fn short_values(arrays: &[&dyn Array], rows: &[RowRef]) -> Option<ArrayRef> {
    let values = arrays.iter().map(|array| match array.data_type() {
        DataType::Utf8 => Some((array.as_string::<i32>().value_offsets(), array.as_string::<i32>().value_data())),
        DataType::Binary => Some((array.as_binary::<i32>().value_offsets(), array.as_binary::<i32>().value_data())),
        _ => None,
    });
    let values: Vec<Values> = values.collect::<Option<_>>()?;
    let sample = rows.iter().step_by(rows.len() / SAMPLE_ROWS + 1);
    let (ends, bytes) = match sample.map(|&(array, row)| values[array].0[row + 1] - values[array].0[row]).max()? {
        ..=16 => copy_in_blocks::<16>(&values, rows),
        17..=32 => copy_in_blocks::<32>(&values, rows),
        33..=48 => copy_in_blocks::<48>(&values, rows),
        49..=64 => copy_in_blocks::<64>(&values, rows),
        _ => None,
    }?;
    let nulls: Vec<_> = arrays.iter().map(|array| array.nulls()).collect();
    let is_valid = |(array, row): RowRef| nulls[array].is_none_or(|nulls| nulls.is_valid(row));
    let nulls = (nulls.iter().any(Option::is_some))
        .then(|| NullBuffer::new(BooleanBuffer::collect_bool(rows.len(), |index| is_valid(rows[index]))));
    if arrays.iter().any(|array| array.data_type() != &DataType::Utf8) {
        return Some(Arc::new(BinaryArray::new(ends, bytes, nulls)));
    }
    // SAFETY: between each two of `ends`, `bytes` has one whole value of a `StringArray`, and `nulls` has a bit for
    // each. Checking the text again would take longer than copying it did.
    #[expect(unsafe_code)]
    Some(Arc::new(unsafe { StringArray::new_unchecked(ends, bytes, nulls) }))
}

/// Copies `BLOCK` bytes for each value, which takes no branch, and cuts off what is too much. `None` past 2 GiB.
fn copy_in_blocks<const BLOCK: usize>(values: &[Values], rows: &[RowRef]) -> Option<(OffsetBuffer<i32>, Buffer)> {
    let all_rows: usize = values.iter().map(|(ends, _)| ends.len() - 1).sum();
    let all_bytes: usize = values.iter().map(|(ends, _)| (ends[ends.len() - 1] - ends[0]) as usize).sum();
    let likely_bytes = (all_bytes * rows.len() / all_rows).min(BLOCK * rows.len());
    let mut bytes = Vec::with_capacity(likely_bytes + likely_bytes / 16 + BLOCK);
    let mut ends = vec![0; rows.len() + 1];
    for (&(array, row), end) in rows.iter().zip(&mut ends[1..]) {
        let (offsets, from) = values[array];
        let (value, length) = (&from[offsets[row] as usize..], (offsets[row + 1] - offsets[row]) as usize);
        match value.first_chunk::<BLOCK>().filter(|_| length <= BLOCK) {
            Some(block) => {
                bytes.extend_from_slice(block);
                bytes.truncate(bytes.len() - BLOCK + length);
            }
            None => bytes.extend_from_slice(&value[..length]),
        }
        *end = i32::try_from(bytes.len()).ok()?;
    }
    Some((OffsetBuffer::new(ends.into()), bytes.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_arrow() {
        let mut rng = fastrand::Rng::with_seed(1);
        for longest in 1..80 {
            let mut array = || {
                let mut text = || (0..rng.usize(..longest)).map(|_| ['a', 'é'][rng.usize(..9) / 8]).collect::<String>();
                let texts: StringArray = (0..100).map(|row| (row % 7 > 0).then(&mut text)).collect();
                texts.slice(3, 97)
            };
            let arrays = [array(), array()];
            let arrays = arrays.each_ref().map(|array| array as &dyn Array);
            let rows: Vec<_> = (0..300).map(|_| (rng.usize(..2), rng.usize(..97))).collect();
            let gathered = gather(&arrays, &rows).unwrap();
            gathered.to_data().validate_full().unwrap();
            assert_eq!(&gathered, &arrow::compute::interleave(&arrays, &rows).unwrap());
        }
    }
}
