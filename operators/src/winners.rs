//! The newest row of each key since the last flush.
//!
//! A key that changes many times between commits reaches the arrangement and `current` once.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use tidewell_model::{ChangeBatch, Key, Op, Position, Result, RowRef, Schema};

#[derive(Default)]
pub struct Winners {
    batches: Vec<ChangeBatch>,
    /// Keys are split in two, since a `u128` would pad each entry by a third.
    newest: HashMap<[u64; 2], (u32, u32)>,
    highest: Position,
    rows: usize,
    bytes: usize,
}

/// Rows that may become current, in their order in memory, which is the quickest to copy them in.
#[derive(Clone, Default)]
pub struct Candidates {
    pub batches: Vec<ChangeBatch>,
    pub rows: Vec<RowRef>,
}

fn halves(key: Key) -> [u64; 2] {
    [(key.0 >> 64) as u64, key.0 as u64]
}

impl Winners {
    /// The memory in use, superseded rows included.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The memory that compaction would leave in use.
    pub fn live_bytes(&self) -> usize {
        self.bytes / self.rows.max(1) * self.newest.len()
    }

    /// Takes a batch that is sorted by position.
    pub fn offer(&mut self, batch: &ChangeBatch) {
        let Some(last) = batch.len().checked_sub(1) else { return };
        let is_all_newer = batch.position(0) > &self.highest[..];
        let index = self.batches.len() as u32;
        self.batches.push(batch.clone());
        for row in (0..batch.len()).filter(|row| batch.op(*row) != Op::Truncate) {
            match self.newest.entry(halves(batch.key(row))) {
                Entry::Vacant(entry) => _ = entry.insert((index, row as u32)),
                Entry::Occupied(mut entry) => {
                    let (old_batch, old_row) = *entry.get();
                    if is_all_newer || batch.position(row) > self.batches[old_batch as usize].position(old_row as usize)
                    {
                        entry.insert((index, row as u32));
                    }
                }
            }
        }
        self.highest = std::mem::take(&mut self.highest).max(batch.position(last).into());
        self.rows += batch.len();
        self.bytes += batch.bytes();
    }

    /// A key's newest position, and whether the key is live there.
    pub fn get(&self, key: Key) -> Option<(&[u8], bool)> {
        let (batch, row) = self.locate(key).map(|(batch, row)| (&self.batches[batch], row))?;
        Some((batch.position(row), batch.op(row) != Op::Delete))
    }

    /// Where a key's newest row is among [`Self::batches`].
    pub fn locate(&self, key: Key) -> Option<RowRef> {
        self.newest.get(&halves(key)).map(|(batch, row)| (*batch as usize, *row as usize))
    }

    pub fn batches(&self) -> &[ChangeBatch] {
        &self.batches
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.newest.keys().map(|[high, low]| Key(u128::from(*high) << 64 | u128::from(*low)))
    }

    /// Brings the rows under `schema`, which for events can change their positions.
    pub fn conform(&mut self, schema: &Arc<Schema>) -> Result<()> {
        for batch in self.batches.iter_mut().filter(|batch| !Arc::ptr_eq(&batch.schema, schema)) {
            *batch = batch.conform(schema)?;
        }
        Ok(())
    }

    /// Frees superseded rows. Only batches that are mostly such rows are copied.
    pub fn compact(&mut self) -> Result<()> {
        // For each row that is some key's newest, its number once the others are gone.
        let mut numbers: Vec<_> = self.batches.iter().map(|batch| vec![None; batch.len()]).collect();
        self.newest.values().for_each(|(batch, row)| numbers[*batch as usize][*row as usize] = Some(*row));
        let (mut batches, mut batch_numbers) = (Vec::new(), Vec::new());
        for (batch, numbers) in std::mem::take(&mut self.batches).into_iter().zip(&mut numbers) {
            batch_numbers.push(batches.len() as u32);
            let live: Vec<_> = numbers.iter().flatten().copied().collect();
            if live.len() * 2 >= batch.len() {
                batches.push(batch);
            } else if !live.is_empty() {
                numbers.iter_mut().flatten().zip(0..).for_each(|(number, new)| *number = new);
                batches.push(batch.take(&live)?);
            }
        }
        for (batch, row) in self.newest.values_mut() {
            (*batch, *row) =
                (batch_numbers[*batch as usize], numbers[*batch as usize][*row as usize].unwrap_or_default());
        }
        self.rows = batches.iter().map(ChangeBatch::len).sum();
        self.bytes = batches.iter().map(ChangeBatch::bytes).sum();
        self.batches = batches;
        Ok(())
    }

    /// Gives up all rows but those below `floor`, which are dead.
    pub fn drain(&mut self, floor: &[u8]) -> Candidates {
        let Self { batches, newest, .. } = std::mem::take(self);
        let mut wins: Vec<_> = batches.iter().map(|batch| vec![false; batch.len()]).collect();
        newest.into_values().for_each(|(batch, row)| wins[batch as usize][row as usize] = true);
        let mut rows = Vec::new();
        for (index, (batch, wins)) in batches.iter().zip(wins).enumerate() {
            let is_above_floor = |row: &usize| floor.is_empty() || batch.position(*row) >= floor;
            rows.extend((0..batch.len()).filter(|row| wins[*row]).filter(is_above_floor).map(|row| (index, row)));
        }
        Candidates { batches, rows }
    }
}
