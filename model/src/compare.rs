//! Tells a repeat from a conflict.

use std::cmp::Ordering;

use arrow::array::{DynComparator, make_comparator};
use arrow::compute::SortOptions;

use crate::{BEFORE, ChangeBatch, Result, same_name};

/// Compares rows of two batches that have one schema.
pub struct Comparer<'a> {
    left: &'a ChangeBatch,
    right: &'a ChangeBatch,
    columns: Vec<(usize, DynComparator)>,
}

impl<'a> Comparer<'a> {
    pub fn new(left: &'a ChangeBatch, right: &'a ChangeBatch) -> Result<Self> {
        let mut columns = Vec::new();
        for (index, column) in left.schema.columns.iter().enumerate() {
            // A change to `keep_before` or `exclude` must not make conflicts of repeats.
            let is_uneven = left.schema.uneven.iter().any(|name| same_name(name, &column.name));
            if column.name != BEFORE && !is_uneven && !left.columns[index].data_type().is_null() {
                let comparator = make_comparator(&left.columns[index], &right.columns[index], SortOptions::default())?;
                columns.push((index, comparator));
            }
        }
        Ok(Self { left, right, columns })
    }

    /// A fixed order on the values of two rows. A value that either row omits equals anything.
    pub fn compare(&self, left: usize, right: usize) -> Ordering {
        let omitted = |column| self.left.omitted_in(left).chain(self.right.omitted_in(right)).any(|c| c == column);
        self.columns
            .iter()
            .map(|(column, compare)| (*column, compare(left, right)))
            .find(|(column, order)| order.is_ne() && !omitted(*column))
            .map_or(Ordering::Equal, |(_, order)| order)
    }
}
