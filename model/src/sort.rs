//! Sorts rows by position and key, without moving them.

use std::ops::Range;

use crate::{ChangeBatch, RowRef};

/// Runs up to this long are quicker to compare in full.
const SHORT_RUN: usize = 16;

/// Eight telling bytes of a row's position, and the row.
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

/// Returns the stretches of `rows` that share a position and a key, in order.
pub fn sort_rows(batches: &[ChangeBatch], rows: &mut [RowRef]) -> Vec<Range<usize>> {
    let mut entries: Vec<_> =
        rows.iter().map(|&(batch, row)| Entry { window: 0, batch: batch as u32, row: row as u32 }).collect();
    // Each is a range of entries whose positions agree up to a depth.
    let (mut unsorted, mut repeats) = (vec![(0..entries.len(), 0)], Vec::new());
    while let Some((range, depth)) = unsorted.pop() {
        let run = &mut entries[range.clone()];
        let Some(places) = (run.len() > SHORT_RUN).then(|| varying_bytes(batches, run, depth)).flatten() else {
            let identity =
                |entry: &Entry| (entry.position(batches), batches[entry.batch as usize].key(entry.row as usize));
            match run {
                [first, second] if identity(first) == identity(second) => repeats.push(range),
                _ => {
                    run.sort_unstable_by_key(identity);
                    repeats.extend(ties(run, range.start, |a, b| identity(a) == identity(b)));
                }
            }
            continue;
        };
        for entry in run.iter_mut() {
            let position = entry.position(batches);
            entry.window = u64::from_be_bytes(places.map(|place| position.get(place).copied().unwrap_or(0)));
        }
        run.sort_unstable_by_key(|entry| entry.window);
        let tied = ties(run, range.start, |a, b| a.window == b.window);
        unsorted.extend(tied.map(|tied| (tied, places[places.len() - 1] + 1)));
    }
    for (row, entry) in rows.iter_mut().zip(entries) {
        *row = (entry.batch as usize, entry.row as usize);
    }
    repeats.sort_unstable_by_key(|repeat| repeat.start);
    repeats
}

/// The stretches of two or more entries that are the same, counting from `start`.
fn ties(run: &[Entry], start: usize, is_same: impl Fn(&Entry, &Entry) -> bool) -> impl Iterator<Item = Range<usize>> {
    let stretches =
        run.chunk_by(is_same).scan(start, |end, tied| Some(std::mem::replace(end, *end + tied.len())..*end));
    stretches.filter(|tied| tied.len() > 1)
}

/// The first eight places from `depth` on at which the positions differ, if there are any. Most bytes of an LSN are
/// the same throughout an epoch, so these mostly settle the whole order. The last place repeats if there are fewer.
fn varying_bytes(batches: &[ChangeBatch], run: &[Entry], mut depth: usize) -> Option<[usize; 8]> {
    loop {
        let first = stretch(run[0].position(batches), depth);
        let (mut differences, mut longest) = ([0; 2], 0);
        for entry in run {
            let position = entry.position(batches);
            let [head, tail] = stretch(position, depth);
            differences = [differences[0] | head ^ first[0], differences[1] | tail ^ first[1]];
            longest = longest.max(position.len());
        }
        let differences = differences.map(u128::to_le_bytes);
        let mut places = (depth..)
            .zip(differences.as_flattened())
            .filter(|(_, bits)| **bits != 0)
            .map(|(place, _)| place)
            .peekable();
        if let Some(mut last) = places.peek().copied() {
            return Some(std::array::from_fn(|_| {
                last = places.next().unwrap_or(last);
                last
            }));
        }
        depth += size_of_val(&first);
        if depth >= longest {
            return None;
        }
    }
}

/// The 32 bytes from `depth` on, with zeros after the end.
#[inline]
fn stretch(position: &[u8], depth: usize) -> [u128; 2] {
    [depth, depth + 16].map(|start| match (position.get(start..).unwrap_or_default(), position.last_chunk()) {
        (rest, _) if let Some(whole) = rest.first_chunk() => u128::from_le_bytes(*whole),
        ([], _) => 0,
        (rest, Some(last)) => u128::from_le_bytes(*last) >> (8 * (16 - rest.len())),
        (rest, None) => rest.iter().rev().fold(0, |word, byte| word << 8 | u128::from(*byte)),
    })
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
            let mut position = || [vec![7; shared], (0..rng.usize(..40)).map(|_| rng.u8(..9) / 8).collect()].concat();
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
            let repeats = sort_rows(&batches, &mut rows);
            positions.sort();
            let repeated = positions.chunk_by(|a, b| a == b).filter(|same| same.len() > 1);
            assert!(repeats.into_iter().map(|rows| &positions[rows]).eq(repeated));
            assert!(rows.iter().map(|(_, row)| batches[0].position(*row)).eq(&positions));
        }
    }
}
