//! Where each row of a table's `current` is, by its row id.
//!
//! The dataflow knows rows only by id. A file has its rows in order of id, so a row's place in it is the id's rank.

use std::collections::BTreeMap;
use std::sync::Arc;

use roaring::{RoaringBitmap, RoaringTreemap};
use tidewell_model::Result;
use tidewell_model::record::{DataFile, Files};

use crate::Lake;
use crate::deletions::{self, VectorFile};
use crate::store::{REQUESTS_MAX, in_parallel};

#[derive(Default)]
pub(crate) struct Placement {
    pub files: BTreeMap<String, Placed>,
}

#[derive(Clone)]
pub(crate) struct Placed {
    pub ids: RoaringTreemap,
    pub deleted: RoaringBitmap,
}

/// The id of each file's first row at the start of a run. Ids are not stored: any that all agree on will do.
pub fn recovered_ids(files: &Files) -> impl Iterator<Item = (&Arc<DataFile>, u64)> {
    files.iter().scan(1, |next, file| Some((file, std::mem::replace(next, *next + file.rows))))
}

impl Placement {
    pub fn recover(lake: &Lake, folder: &str, files: &Files) -> Result<Self> {
        let placed = in_parallel(REQUESTS_MAX, &recovered_ids(files).collect::<Vec<_>>(), |(file, first)| {
            let mut ids = RoaringTreemap::new();
            ids.insert_range(*first..first + file.rows);
            Ok((file.name.clone(), Placed { ids, deleted: deletions::read(lake, folder, file)? }))
        })?;
        Ok(Self { files: placed.into_iter().collect() })
    }

    pub fn add(&mut self, name: &str, ids: RoaringTreemap) {
        self.files.insert(name.to_string(), Placed { ids, deleted: RoaringBitmap::new() });
    }

    /// Marks the `retracted` rows as deleted. A file gets a new vector, or leaves `files` if none of it is left.
    pub fn retract(&mut self, retracted: &RoaringTreemap, files: &mut Files, vectors: &mut VectorFile) -> Result<()> {
        self.files.retain(|name, _| files.files.contains_key(name));
        if retracted.is_empty() {
            return Ok(());
        }
        for (name, Placed { ids, deleted }) in &mut self.files {
            let hits = &*ids & retracted;
            if hits.is_empty() {
                continue;
            }
            let (first, last) = (ids.min().unwrap_or(0), ids.max().unwrap_or(0));
            if last - first + 1 == ids.len() {
                deleted.extend(hits.iter().map(|id| (id - first) as u32));
            } else if hits.len() * 128 < ids.len() {
                deleted.extend(hits.iter().map(|id| (ids.rank(id) - 1) as u32));
            } else {
                let mut hits = hits.iter().peekable();
                deleted.extend(ids.iter().zip(0..).filter(|(id, _)| hits.next_if_eq(id).is_some()).map(|(_, row)| row));
            }
            if deleted.len() == ids.len() {
                files.files.remove(name);
            } else if let Some(file) = files.files.get_mut(name) {
                Arc::make_mut(file).deletions = Some(vectors.add(deleted)?);
            }
        }
        self.files.retain(|name, _| files.files.contains_key(name));
        Ok(())
    }
}
