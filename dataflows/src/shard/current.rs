//! How a table's newest rows become `current`: they are offered to the state, and those that it takes are written.

use roaring::RoaringTreemap;
use tidewell_model::position::Packed;
use tidewell_model::{ChangeBatch, Key, Op, Result};
use tidewell_operators::state::{RowId, Version};
use tidewell_sinks::Writer;

use super::table::Table;
use crate::derived::CurrentChange;

/// One table's rows that may become current, and what the state makes of them.
#[derive(Clone, Default)]
pub(super) struct Candidates {
    /// Their ids are consecutive.
    batches: Vec<ChangeBatch>,
    first_id: u64,
    is_added: Vec<bool>,
    retracted: Vec<u64>,
}

impl Candidates {
    #[inline]
    pub fn replace(&mut self, old: Option<RowId>, new: Option<RowId>) {
        self.retracted.extend(old.map(RowId::get));
        if let Some(id) = new {
            self.is_added[(id.get() - self.first_id) as usize] = true;
        }
    }
}

impl Table {
    /// Offers each key's newest row since the last flush, and writes the tombstones of those that are deletes.
    pub fn flush(
        &mut self,
        next_id: &mut RowId,
        writer: &mut Writer,
        mut offer: impl FnMut(Key, Version<RowId>),
    ) -> Result<Candidates> {
        let (first_id, mut batches, mut deleted) = (next_id.get(), Vec::new(), Vec::new());
        // Each batch is freed as soon as its winners are copied out.
        for (batch, mut rows) in self.winners.drain(&self.floor) {
            rows.retain(|row| {
                let (key, position) = (batch.key(*row as usize), batch.position(*row as usize));
                let is_live = batch.op(*row as usize) != Op::Delete;
                let id = is_live.then(|| std::mem::replace(next_id, next_id.saturating_add(1)));
                deleted.extend((!is_live).then(|| (key, Packed::from(position))));
                offer(key, Version { position: position.into(), value: id });
                is_live
            });
            batches.extend((!rows.is_empty()).then(|| batch.take_ascending(&rows)).transpose()?);
        }
        if !deleted.is_empty() {
            let tombstones = deleted.iter().map(|(key, position)| (*key, &position[..]));
            self.report.tombstones.push(writer.tombstones(&self.name, tombstones)?);
        }
        let is_added = vec![false; (next_id.get() - first_id) as usize];
        Ok(Candidates { batches, first_id, is_added, retracted: Vec::new() })
    }

    /// Writes the added rows, in files of about `file_bytes` in memory. A program that watches the table is told too.
    pub fn write_current(
        &mut self,
        Candidates { batches, first_id, is_added, mut retracted }: Candidates,
        writer: &mut Writer,
        file_bytes: usize,
        mut watched: Option<&mut Vec<CurrentChange>>,
    ) -> Result<()> {
        let mut tell = |added, retracted: &[u64]| {
            let change = || CurrentChange { table: self.name.clone(), added, retracted: retracted.to_vec() };
            watched.as_mut().map(|watched| watched.push(change()))
        };
        let (mut batches, mut start) = (batches.into_iter().peekable(), 0);
        while batches.peek().is_some() {
            let (mut parts, mut ids, mut bytes) = (Vec::new(), Vec::new(), 0);
            while let Some(batch) = batches.next_if(|_| bytes < file_bytes) {
                let rows: Vec<_> = (0..batch.len() as u32).filter(|row| is_added[start + *row as usize]).collect();
                let added: Vec<_> = rows.iter().map(|row| first_id + start as u64 + u64::from(*row)).collect();
                let part = batch.take_ascending(&rows)?;
                (start, bytes) = (start + batch.len(), bytes + part.bytes());
                ids.extend_from_slice(&added);
                tell(Some((part.clone(), added)), &[]);
                parts.push(part);
            }
            if !ids.is_empty() {
                let file = writer.current(&self.name, &parts)?;
                // A large file is stored while the next is encoded. Small ones go together.
                if file.bytes > 1 << 20 {
                    writer.send()?;
                }
                self.report.current.push((file, RoaringTreemap::from_sorted_iter(ids)?));
            }
        }
        retracted.sort_unstable();
        tell(None, &retracted);
        self.report.retracted = RoaringTreemap::from_sorted_iter(retracted)?;
        Ok(())
    }
}
