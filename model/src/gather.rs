//! Copies chosen rows out of several arrays into one.

use arrow::array::{Array, ArrayRef, new_null_array};
use arrow::error::ArrowError;

use crate::RowRef;

const CACHE_LINE_BYTES: usize = 64;

pub(crate) fn gather(arrays: &[&dyn Array], rows: &[RowRef]) -> Result<ArrayRef, ArrowError> {
    if arrays.iter().all(|array| array.logical_null_count() == array.len()) {
        return Ok(new_null_array(arrays[0].data_type(), rows.len()));
    }
    // Other cores wrote much of this. One pass in order fetches it many times faster than the scattered reads would.
    if rows.len() * 16 > arrays.iter().map(|array| array.len()).sum() {
        for array in arrays.iter().map(|array| array.to_data()) {
            let lines = array.buffers().iter().map(|buffer| buffer.iter().step_by(CACHE_LINE_BYTES));
            std::hint::black_box(lines.map(|lines| lines.fold(0, |sum, byte| sum ^ byte)).fold(0, |a, b| a ^ b));
        }
    }
    arrow::compute::interleave(arrays, rows)
}
