//! Sorts rows by position and key, without moving them.

use crate::{ChangeBatch, RowRef};

/// Runs up to this long are quicker to compare in full.
const SHORT_RUN: usize = 8;

/// Eight bytes of a row's position, and the row.
#[derive(Clone, Copy)]
struct Entry {
    window: u64,
    batch: u32,
    row: u32,
}

impl Entry {
    #[inline]
    fn position(self, batches: &[ChangeBatch]) -> &[u8] {
        batches[self.batch as usize].position(self.row as usize)
    }
}

pub fn sort_rows(batches: &[ChangeBatch], rows: &mut [RowRef]) {
    let mut entries: Vec<_> =
        rows.iter().map(|&(batch, row)| Entry { window: 0, batch: batch as u32, row: row as u32 }).collect();
    // Each is a range of entries whose positions agree up to a depth.
    let mut unsorted = vec![(0..entries.len(), 0)];
    while let Some((range, depth)) = unsorted.pop() {
        let run = &mut entries[range.clone()];
        let Some(depth) = (run.len() > SHORT_RUN).then(|| first_difference(batches, run, depth)).flatten() else {
            let key = |entry: &Entry| batches[entry.batch as usize].key(entry.row as usize);
            run.sort_unstable_by(|a, b| a.position(batches).cmp(b.position(batches)).then_with(|| key(a).cmp(&key(b))));
            continue;
        };
        for entry in run.iter_mut() {
            entry.window = window(entry.position(batches), depth);
        }
        run.sort_unstable_by_key(|entry| entry.window);
        let mut start = range.start;
        for tied in run.chunk_by(|a, b| a.window == b.window) {
            if tied.len() > 1 {
                unsorted.push((start..start + tied.len(), depth + 8));
            }
            start += tied.len();
        }
    }
    for (row, entry) in rows.iter_mut().zip(entries) {
        *row = (entry.batch as usize, entry.row as usize);
    }
}

/// Eight bytes from `depth` on, with zeros after the end.
#[inline]
fn window(position: &[u8], depth: usize) -> u64 {
    let rest = position.get(depth..).unwrap_or_default();
    u64::from_be_bytes(
        rest.first_chunk()
            .copied()
            .unwrap_or_else(|| std::array::from_fn(|index| rest.get(index).copied().unwrap_or(0))),
    )
}

/// The first byte from `depth` on at which any two of the positions differ.
fn first_difference(batches: &[ChangeBatch], run: &[Entry], mut depth: usize) -> Option<usize> {
    loop {
        let first = window(run[0].position(batches), depth);
        let (mut differences, mut longest) = (0, 0);
        for entry in run {
            let position = entry.position(batches);
            differences |= window(position, depth) ^ first;
            longest = longest.max(position.len());
        }
        if differences != 0 {
            return Some(depth + differences.leading_zeros() as usize / 8);
        }
        depth += 8;
        if depth >= longest {
            return None;
        }
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::BinaryArray;

    use super::*;

    #[test]
    fn agrees_with_a_plain_sort() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (shared, count) = (rng.usize(..20), rng.usize(..200));
            let mut position = || [vec![7; shared], (0..rng.usize(..20)).map(|_| rng.u8(..9) / 8).collect()].concat();
            let mut positions: Vec<_> = (0..count).map(|_| position()).collect();
            let (ops, times) = (vec![0; count].into(), vec![0; count].into());
            let batch = ChangeBatch::new(
                Default::default(),
                vec![],
                ops,
                times,
                Some(BinaryArray::from_iter_values(&positions)),
            );
            let batches = [batch.unwrap()];
            let mut rows = ChangeBatch::all_rows(&batches);
            sort_rows(&batches, &mut rows);
            positions.sort();
            assert!(rows.iter().map(|(_, row)| batches[0].position(*row)).eq(&positions));
        }
    }
}
