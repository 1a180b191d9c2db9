//! Finds each key's newest row in a stretch of history, reading only keys and positions.

use std::collections::hash_map::Entry;
use std::sync::Mutex;

use arrow::array::{BooleanArray, BooleanBufferBuilder, RecordBatch};
use foldhash::HashMap;
use parquet::arrow::arrow_reader::RowSelection;
use tidewell_model::position::Packed;
use tidewell_model::record::DataFile;
use tidewell_model::{ChangeBatch, Key, Op, Result};
use tidewell_sinks::store::in_parallel;
use tidewell_sinks::stored;

use crate::{Period, Table, threads};

/// Threads fill in different parts of the map at once.
const SHARDS: usize = 16;

#[derive(Clone)]
pub(crate) struct Version {
    pub position: Packed,
    pub op: Op,
    /// Which of the files, and which row of it.
    pub file: u32,
    pub row: u32,
}

impl Version {
    pub fn is_live(&self, floor: &[u8]) -> bool {
        self.op != Op::Delete && self.position[..] >= *floor
    }
}

/// What is kept for each key.
pub(crate) trait Summary: Send {
    fn new(version: Version) -> Self;

    /// Takes in another row of the key. `version` is called only if it is needed.
    fn add(&mut self, position: &[u8], version: impl Fn() -> Version);
}

impl Summary for Version {
    fn new(version: Version) -> Self {
        version
    }

    #[inline]
    fn add(&mut self, position: &[u8], version: impl Fn() -> Version) {
        if *position > self.position[..] {
            *self = version();
        }
    }
}

pub(crate) struct ByKey<'a, S> {
    pub files: Vec<&'a DataFile>,
    shards: Vec<HashMap<Key, S>>,
}

impl<S> ByKey<'_, S> {
    pub fn get(&self, key: Key) -> Option<&S> {
        self.shards[key.shard(SHARDS)].get(&key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Key, &S)> {
        self.shards.iter().flatten()
    }
}

/// Some rows of a history file, each with a value.
pub(crate) struct Picked<'a, T> {
    file: &'a DataFile,
    pub rows: Vec<(u32, T)>,
}

impl<'a> Table<'a> {
    pub(crate) fn by_key<S: Summary>(&self, period: &Period) -> Result<ByKey<'a, S>> {
        // With the newest rows first, most others are turned away by one comparison.
        let mut files = self.files(period);
        files.reverse();
        let (identity, columns) = self.identity();
        let shards: Vec<Mutex<HashMap<Key, S>>> = (0..SHARDS).map(|_| Mutex::default()).collect();
        in_parallel(threads(), &(0..files.len()).collect::<Vec<_>>(), |&file| {
            let (opened, selection) = self.select(files[file], period)?;
            let mut numbers = row_numbers(&selection).into_iter();
            for stored in opened.read(Some(&columns), Some(selection))? {
                let rows = stored::to_changes(&stored?, &identity)?;
                let mut shares = vec![Vec::new(); SHARDS];
                for (row, number) in (0..rows.len()).zip(&mut numbers).filter(|(row, _)| rows.op(*row) != Op::Truncate)
                {
                    shares[rows.key(row).shard(SHARDS)].push((row as u32, number));
                }
                for shard in (0..SHARDS).map(|shard| (shard + file * 7) % SHARDS) {
                    add_rows(
                        &mut shards[shard].lock().expect("a panic ends the process"),
                        &rows,
                        file as u32,
                        &shares[shard],
                    );
                }
            }
            Ok(())
        })?;
        Ok(ByKey {
            files,
            shards: shards.into_iter().map(|shard| shard.into_inner().expect("a panic ends the process")).collect(),
        })
    }

    /// The picked rows, with the named `columns` or all.
    pub(crate) fn fetch<T>(&self, picked: &Picked<T>, columns: Option<&[String]>) -> Result<Vec<RecordBatch>> {
        let mut mask = BooleanBufferBuilder::new(picked.file.rows as usize);
        mask.append_n(picked.file.rows as usize, false);
        picked.rows.iter().for_each(|(row, _)| mask.set_bit(*row as usize, true));
        let selection = RowSelection::from_filters(&[BooleanArray::new(mask.finish(), None)]);
        self.open(picked.file)?.read(columns, Some(selection))?.collect()
    }
}

fn add_rows<S: Summary>(map: &mut HashMap<Key, S>, rows: &ChangeBatch, file: u32, share: &[(u32, u32)]) {
    for &(row, number) in share.iter().rev() {
        let (row, position) = (row as usize, rows.position(row as usize));
        let version = || Version { position: position.into(), op: rows.op(row), file, row: number };
        match map.entry(rows.key(row)) {
            Entry::Occupied(known) => known.into_mut().add(position, version),
            Entry::Vacant(new) => _ = new.insert(S::new(version())),
        }
    }
}

fn row_numbers(selection: &RowSelection) -> Vec<u32> {
    let (mut numbers, mut start) = (Vec::with_capacity(selection.row_count()), 0);
    for run in selection.iter() {
        let end = start + run.row_count as u32;
        numbers.extend(if run.skip { 0..0 } else { start..end });
        start = end;
    }
    numbers
}

/// `versions` by the file that has them, oldest file first, and in their order within it.
pub(crate) fn pick<'a, 'v, T>(
    files: &[&'a DataFile],
    versions: impl Iterator<Item = (&'v Version, T)>,
) -> Vec<Picked<'a, T>> {
    let mut picked: Vec<_> = files.iter().map(|file| Picked { file, rows: Vec::new() }).collect();
    versions.for_each(|(version, value)| picked[version.file as usize].rows.push((version.row, value)));
    picked.retain(|picked| !picked.rows.is_empty());
    picked.iter_mut().for_each(|picked| picked.rows.sort_unstable_by_key(|(row, _)| *row));
    picked.reverse();
    picked
}

impl<'a> ByKey<'a, Version> {
    /// The rows that are current, given the table's floor.
    pub fn live(&self, floor: &[u8]) -> Vec<Picked<'a, ()>> {
        pick(&self.files, self.iter().filter(|(_, version)| version.is_live(floor)).map(|(_, version)| (version, ())))
    }
}
