//! Keeps one row for each position and key.
//!
//! Sorting has put repeats within an epoch side by side. History knows all the others, so the result never depends
//! on a watermark or a window.

use std::sync::Arc;

use tidewell_model::{ChangeBatch, Comparer, History, Result, RowRef, Schema, Seen};

pub struct Distinct {
    /// Sorted, and new to history.
    pub rows: ChangeBatch,
    pub duplicates: usize,
    /// Rows that lost to another with their position and key but other values.
    pub conflicts: Vec<ChangeBatch>,
}

/// `sorted` is in order of position and key.
pub fn dedup(
    schema: &Arc<Schema>,
    batches: &[ChangeBatch],
    sorted: &[RowRef],
    history: &mut dyn History,
) -> Result<Distinct> {
    let same_identity = |&(a, i): &RowRef, &(b, j): &RowRef| {
        batches[a].key(i) == batches[b].key(j) && batches[a].position(i) == batches[b].position(j)
    };
    // Each repeated identity's place in `unique`, and its rows in `repeated`.
    let (mut unique, mut repeated, mut groups) = (Vec::with_capacity(sorted.len()), Vec::new(), Vec::new());
    for group in sorted.chunk_by(same_identity) {
        if group.len() > 1 {
            groups.push((unique.len(), repeated.len()..repeated.len() + group.len()));
            repeated.extend_from_slice(group);
        }
        unique.push(group[0]);
    }

    let repeats = ChangeBatch::gather(schema, batches, &repeated)?;
    let comparer = Comparer::new(&repeats, &repeats)?;
    let mut conflicting = Vec::new();
    for (place, group) in groups {
        // The least values win a conflict, so that the order of arrival does not.
        let least = group.clone().reduce(|least, row| if comparer.compare(row, least).is_lt() { row } else { least });
        let least = least.unwrap_or(group.start);
        unique[place] = repeated[least];
        conflicting
            .extend(group.filter(|row| *row != least && comparer.compare(*row, least).is_ne()).map(|row| row as u32));
    }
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
    let duplicates = sorted.len() - rows.len() - conflicts.iter().map(ChangeBatch::len).sum::<usize>();
    Ok(Distinct { rows, duplicates, conflicts })
}
