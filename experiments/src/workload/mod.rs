//! A simulated table's log, its delivery, and the oracle for what the lake must then hold.

mod render;

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufWriter, Write};

use fastrand::Rng;
use tidewell::{Error, Result};
use tidewell_model::record::Part;

pub use self::render::{Format, Shape, lsn};
use crate::bench::Bench;

#[derive(Clone, Copy)]
pub struct Change {
    /// Its place in the log. Rows have it as the column `n`.
    pub number: u64,
    pub key: u64,
    /// Debezium's letter.
    pub op: char,
}

/// A table that takes inserts, updates and deletes.
pub struct Database {
    pub rng: Rng,
    is_live: Vec<bool>,
    next_number: u64,
    /// The share of changes that go to one key.
    pub skew: f64,
    pub deletes: f64,
}

impl Database {
    pub fn new(keys: u64) -> Self {
        Self { rng: Rng::with_seed(1), is_live: vec![false; keys as usize], next_number: 0, skew: 0.0, deletes: 0.05 }
    }

    fn change(&mut self, key: u64) -> Change {
        let was_live = self.is_live[key as usize];
        let op = if !was_live {
            'c'
        } else if self.rng.f64() < self.deletes {
            'd'
        } else {
            'u'
        };
        self.is_live[key as usize] = op != 'd';
        self.next_number += 1;
        Change { number: self.next_number - 1, key, op }
    }

    /// Inserts every key, in order.
    pub fn fill(&mut self) -> Vec<Change> {
        (0..self.is_live.len() as u64).map(|key| self.change(key)).collect()
    }

    /// So many changes to random keys.
    pub fn run(&mut self, changes: u64) -> Vec<Change> {
        let change = |_| {
            let key = if self.rng.f64() < self.skew { 0 } else { self.rng.u64(..self.is_live.len() as u64) };
            self.change(key)
        };
        (0..changes).map(change).collect()
    }
}

/// `log` in order of arrival. `delays` gives, in places, how late each copy of a change is.
pub fn deliver<I: IntoIterator<Item = u64>>(
    log: &[Change],
    mut delays: impl FnMut(&mut Rng, &Change) -> I,
) -> Vec<Change> {
    let rng = &mut Rng::with_seed(2);
    let mut arrivals = Vec::new();
    for change in log {
        arrivals.extend(delays(rng, change).into_iter().map(|delay| (change.number + delay, *change)));
    }
    arrivals.sort_by_key(|(arrival, _)| *arrival);
    arrivals.into_iter().map(|(_, change)| change).collect()
}

/// A usual network: one change in five is up to 20,000 places late, and one in twenty comes twice.
pub fn deliver_as_usual(log: &[Change]) -> Vec<Change> {
    deliver(log, |rng, _| {
        [Some(if rng.u8(..5) == 0 { rng.u64(..20_000) } else { 0 }), (rng.u8(..20) == 0).then(|| rng.u64(..20_000))]
            .into_iter()
            .flatten()
    })
}

/// Writes `changes` as so many `files`, parted by key as a topic is, and configures a pipeline for them.
pub fn set_up(bench: &Bench, shape: &Shape, changes: &[Change], files: u64) -> Result<()> {
    let mut parts = vec![Vec::new(); files as usize];
    changes.iter().for_each(|change| parts[(change.key % files) as usize].push(*change));
    for (number, part) in parts.iter().enumerate() {
        let file =
            BufWriter::new(File::create(bench.path(&format!("in/{number}{}", if shape.gzip { ".gz" } else { "" })))?);
        let mut file: Box<dyn Write> = if shape.gzip {
            Box::new(flate2::write::GzEncoder::new(file, flate2::Compression::fast()))
        } else {
            Box::new(file)
        };
        file.write_all(shape.header().as_bytes())?;
        part.chunks((1 << 22) / (shape.note_bytes + 1024)).try_for_each(|some| file.write_all(&shape.lines(some)))?;
    }
    bench.configure("", &shape.source_config(), &shape.table_config())
}

/// The oracle: the numbers of the changes that are current, given these in any order.
pub fn current(changes: &[Change]) -> Vec<u64> {
    let mut newest = HashMap::new();
    for change in changes {
        newest
            .entry(change.key)
            .and_modify(|known: &mut Change| *known = if change.number > known.number { *change } else { *known })
            .or_insert(*change);
    }
    let mut numbers: Vec<_> =
        newest.into_values().filter(|change| change.op != 'd').map(|change| change.number).collect();
    numbers.sort_unstable();
    numbers
}

/// Fails unless the lake has each change of `log` once in history, and the right ones in current.
pub fn check(bench: &Bench, log: &[Change]) -> Result<()> {
    let history_is_right = bench.numbers(Part::History)?.into_iter().eq(log.iter().map(|change| change.number));
    match history_is_right && bench.numbers(Part::Current)? == current(log) {
        true => Ok(()),
        false => Err(Error::new("the lake is not what the oracle says")),
    }
}
