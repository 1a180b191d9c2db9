//! Sorts rows, and keeps one for each position and key.
//!
//! Sorting puts repeats within an epoch side by side. History knows all the others, so the result never depends
//! on a watermark or a window.

use std::sync::Arc;

use tidewell_model::{ChangeBatch, Comparer, History, Result, RowRef, Schema, Seen, sort_rows};

pub struct Distinct {
    /// Sorted, and new to history.
    pub rows: ChangeBatch,
    /// Rows that lost to another with their position and key but other values.
    pub conflicts: Vec<ChangeBatch>,
}

pub fn dedup(
    schema: &Arc<Schema>,
    batches: &[ChangeBatch],
    mut sorted: Vec<RowRef>,
    history: &mut dyn History,
) -> Result<Distinct> {
    let groups = sort_rows(batches, &mut sorted);
    let repeated: Vec<_> = groups.iter().flat_map(|group| &sorted[group.clone()]).copied().collect();
    let repeats = ChangeBatch::gather(schema, batches, &repeated)?;
    let comparer = Comparer::new(&repeats, &repeats)?;
    let (mut conflicting, mut unique) = (Vec::new(), Vec::with_capacity(sorted.len()));
    // How far `sorted` and `repeated` have been dealt with.
    let (mut done, mut repeats_done) = (0, 0);
    for group in groups {
        let rows = repeats_done..repeats_done + group.len();
        // The least values win a conflict, so that the order of arrival does not.
        let least = rows.clone().fold(rows.start, |least, row| {
            if row != least && comparer.compare(row, least).is_lt() { row } else { least }
        });
        unique.extend_from_slice(&sorted[done..group.start]);
        unique.push(repeated[least]);
        (done, repeats_done) = (group.end, rows.end);
        conflicting
            .extend(rows.filter(|row| *row != least && comparer.compare(*row, least).is_ne()).map(|row| row as u32));
    }
    unique.extend_from_slice(&sorted[done..]);
    let mut conflicts = vec![repeats.take(&conflicting)?];

    let mut rows = ChangeBatch::gather(schema, batches, &unique)?;
    let seen = history.seen(&rows)?;
    if !seen.is_empty() {
        let conflicting = seen.iter().filter(|(_, seen)| *seen == Seen::Conflict);
        conflicts.push(rows.take(&conflicting.map(|(row, _)| *row as u32).collect::<Vec<_>>())?);
        let mut seen = seen.iter().peekable();
        rows = rows.filter(|row| seen.next_if(|(seen, _)| *seen == row).is_none())?;
    }
    conflicts.retain(|batch| !batch.is_empty());
    Ok(Distinct { rows, conflicts })
}
