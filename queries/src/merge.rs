//! Streams history in order of position, merging the files that overlap.

use std::iter::Peekable;

use arrow::array::RecordBatch;
use arrow::compute::interleave_record_batch;
use foldhash::HashSet;
use tidewell_model::record::DataFile;
use tidewell_model::{ChangeBatch, Error, Key, Position, Result, sort_rows};
use tidewell_sinks::stored;

use crate::history::mask;
use crate::{Period, Table};

/// One open file.
struct Cursor {
    rows: RecordBatch,
    identities: ChangeBatch,
    /// `None` once the file is read to its end, which closes it.
    rest: Option<Peekable<Box<dyn Iterator<Item = Result<RecordBatch>>>>>,
}

impl Table<'_> {
    /// Gives `visit` the rows in `period`, of the given `keys` or of all, with every history column.
    pub(crate) fn in_order<E: From<Error>>(
        &self,
        period: &Period,
        keys: Option<&HashSet<Key>>,
        mut visit: impl FnMut(RecordBatch) -> Result<(), E>,
    ) -> Result<(), E> {
        let start = |file: &DataFile| file.span.as_ref().map(|span| span.positions.start.clone()).unwrap_or_default();
        let mut unopened = self.files(period).into_iter().peekable();
        let mut cursors: Vec<Cursor> = Vec::new();
        loop {
            // No file can still bring a row below the end of the shortest batch that has more after it.
            let unfinished = cursors.iter().filter(|cursor| cursor.rest.is_some());
            let bound =
                unfinished.map(|cursor| Position::from(cursor.identities.position(cursor.identities.len() - 1))).min();
            let rows_in_hand = || cursors.iter().map(|cursor| cursor.rows.num_rows()).sum::<usize>();
            let is_needed =
                |file: &&DataFile| bound.as_ref().map_or(rows_in_hand() < 1 << 16, |bound| start(file) < *bound);
            if let Some(file) = unopened.next_if(is_needed) {
                cursors.extend(self.advance(self.rows_of(file, period, keys)?.peekable())?);
                continue;
            }
            let bound = bound.or_else(|| unopened.peek().map(|file| start(file))).unwrap_or_else(Position::end);
            let identities: Vec<_> = cursors
                .iter()
                .map(|cursor| &cursor.identities)
                .map(|rows| rows.slice(0, rows.partition_point(|row| rows.position(row) <= &bound[..])))
                .collect();
            let mut order = ChangeBatch::all_rows(&identities);
            if order.is_empty() {
                match unopened.next() {
                    Some(file) => cursors.extend(self.advance(self.rows_of(file, period, keys)?.peekable())?),
                    None => return Ok(()),
                }
                continue;
            }
            sort_rows(&identities, &mut order);
            let batches: Vec<_> = cursors.iter().map(|cursor| &cursor.rows).collect();
            visit(interleave_record_batch(&batches, &order).map_err(Error::from)?)?;
            for (cursor, taken) in std::mem::take(&mut cursors).into_iter().zip(identities) {
                let (taken, left) = (taken.len(), cursor.identities.len() - taken.len());
                match cursor.rest {
                    rest if left > 0 => cursors.push(Cursor {
                        rows: cursor.rows.slice(taken, left),
                        identities: cursor.identities.slice(taken, left),
                        rest,
                    }),
                    Some(rest) => cursors.extend(self.advance(rest)?),
                    None => {}
                }
            }
        }
    }

    fn rows_of(
        &self,
        file: &DataFile,
        period: &Period,
        keys: Option<&HashSet<Key>>,
    ) -> Result<Box<dyn Iterator<Item = Result<RecordBatch>>>> {
        let (opened, mut selection) = self.select(file, period)?;
        if let Some(keys) = keys {
            let (identity, columns) = self.identity();
            selection = opened.narrow(selection, &columns, |stored| {
                stored::to_changes(stored, &identity).map(|rows| mask(rows.len(), |row| keys.contains(&rows.key(row))))
            })?;
        }
        Ok(Box::new(opened.read(None, Some(selection))?))
    }

    fn advance(&self, mut rest: Peekable<Box<dyn Iterator<Item = Result<RecordBatch>>>>) -> Result<Option<Cursor>> {
        let Some(stored) = rest.next().transpose()? else { return Ok(None) };
        let (rows, identities) =
            (stored::conform(&stored, &self.history_columns())?, stored::to_changes(&stored, &self.identity().0)?);
        Ok(Some(Cursor { rows, identities, rest: rest.peek().is_some().then_some(rest) }))
    }
}
