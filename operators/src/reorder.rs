//! Holds rows until the frontier passes them.
//!
//! Rows stay in the batches that they were decoded into. Only a batch that is tiny or mostly released is copied.

use std::sync::Arc;

use tidewell_model::{ChangeBatch, Position, Result, RowRef, Schema};

/// Fewer late rows than this wait for the commit, so that they share one look into history and one file.
const LATE_ROWS_MIN: usize = 8192;

/// Every pass has a cost for each batch, so those smaller than this are joined first.
const TINY_BYTES: usize = 8 << 10;

/// Which rows an epoch releases.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bounds {
    /// The frontier before this epoch.
    pub late_below: Position,
    pub release_below: Position,
    /// Rows so far ahead of their stream that waiting for it would take for ever.
    pub outliers_from: Option<Position>,
}

#[derive(Default)]
pub struct Reorder {
    parcels: Vec<Parcel>,
}

struct Parcel {
    batch: ChangeBatch,
    rows: Vec<u32>,
    /// This worker's share of the batch when it came, in rows and in bytes.
    first_rows: usize,
    bytes: usize,
}

/// Rows of `batches`, in no order.
pub struct Released {
    pub batches: Vec<ChangeBatch>,
    pub late: Vec<RowRef>,
    pub on_time: Vec<RowRef>,
}

impl Reorder {
    pub fn push(&mut self, batch: ChangeBatch, rows: Vec<u32>) {
        let bytes = batch.bytes() * rows.len() / batch.len().max(1);
        self.parcels.push(Parcel { first_rows: rows.len(), bytes, batch, rows });
    }

    pub fn rows(&self) -> usize {
        self.parcels.iter().map(|parcel| parcel.rows.len()).sum()
    }

    pub fn bytes(&self) -> usize {
        self.parcels.iter().map(|parcel| parcel.bytes * parcel.rows.len() / parcel.first_rows.max(1)).sum()
    }

    /// A bound that releases about the older half of the rows.
    pub fn median(&self) -> Position {
        let positions =
            self.parcels.iter().flat_map(|parcel| parcel.rows.iter().map(|row| parcel.batch.position(*row as usize)));
        let mut sample: Vec<_> = positions.step_by(self.rows() / 1024 + 1).collect();
        sample.sort_unstable();
        sample.get(sample.len() / 2).map_or_else(Position::default, |median| Position([median, &[0][..]].concat()))
    }

    /// `with_late` gives out late rows however few they are.
    pub fn release(&mut self, schema: &Arc<Schema>, bounds: &Bounds, with_late: bool) -> Result<Released> {
        self.compact(schema, |parcel| parcel.bytes < TINY_BYTES)?;
        let (mut rows, mut late) = (Vec::with_capacity(self.rows()), Vec::new());
        for (index, Parcel { batch, rows: held, .. }) in self.parcels.iter_mut().enumerate() {
            *batch = batch.conform(schema)?;
            let (late_below, release_below) = (Bound::new(&bounds.late_below), Bound::new(&bounds.release_below));
            held.retain(|row| {
                let position = batch.position(*row as usize);
                let is_outlier = || bounds.outliers_from.as_ref().is_some_and(|from| position >= &from[..]);
                let is_released = release_below.is_above(position) || is_outlier();
                if is_released {
                    if late_below.is_above(position) { &mut late } else { &mut rows }.push((index, *row as usize));
                }
                !is_released
            });
        }
        if !with_late && late.len() < LATE_ROWS_MIN {
            late.drain(..).for_each(|(parcel, row)| self.parcels[parcel].rows.push(row as u32));
        }
        let batches: Vec<_> = self.parcels.iter().map(|parcel| parcel.batch.clone()).collect();
        self.compact(schema, |parcel| parcel.rows.len() * 4 < parcel.first_rows)?;
        Ok(Released { batches, late, on_time: rows })
    }

    /// All the rows that wait, in one batch.
    pub fn held(&mut self, schema: &Arc<Schema>) -> Result<Option<ChangeBatch>> {
        self.compact(schema, |_| true)?;
        Ok(self.parcels.first().map(|parcel| parcel.batch.clone()))
    }

    fn compact(&mut self, schema: &Arc<Schema>, is_sparse: impl Fn(&Parcel) -> bool) -> Result<()> {
        let (mut batches, mut rows) = (Vec::new(), Vec::new());
        for parcel in self.parcels.extract_if(.., |parcel| is_sparse(parcel)).filter(|parcel| !parcel.rows.is_empty()) {
            rows.extend(parcel.rows.iter().map(|row| (batches.len(), *row as usize)));
            batches.push(parcel.batch.conform(schema)?);
        }
        if !rows.is_empty() {
            self.push(ChangeBatch::gather(schema, &batches, &rows)?, (0..rows.len() as u32).collect());
        }
        Ok(())
    }
}

/// A position that is compared with many others. Its first 16 bytes settle nearly all of them, in two instructions.
struct Bound<'a> {
    bytes: &'a [u8],
    head: u128,
}

impl<'a> Bound<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, head: u128::from_be_bytes(std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))) }
    }

    #[inline]
    fn is_above(&self, position: &[u8]) -> bool {
        match position.first_chunk().map(|head| u128::from_be_bytes(*head)) {
            Some(head) if head != self.head => head < self.head,
            _ => position < self.bytes,
        }
    }
}
