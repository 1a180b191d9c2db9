//! What workers send each other.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tidewell_model::position::without_rank;
use tidewell_model::{ChangeBatch, Key, Op, Position, Reject, Result};
use tidewell_operators::state::{RowId, Version};

/// Input for the worker that owns its keys.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Parcel {
    pub worker: usize,
    pub contents: Contents,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Contents {
    /// Rows that were held over a restart have been counted as received already.
    Rows {
        table: String,
        rows: Rows,
        are_new: bool,
    },
    Rejects(Vec<Reject>),
    /// Current state, read back from the lake.
    Recovered {
        table: String,
        versions: Vec<(Key, Version<RowId>)>,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Rows {
    /// Arrow IPC, for another process.
    Encoded(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Within a process, workers share a batch, and each is told its rows.
    #[serde(skip)]
    Shared(Box<ChangeBatch>, Vec<u32>),
}

impl Rows {
    pub fn open(self) -> Result<(ChangeBatch, Vec<u32>)> {
        match self {
            Self::Shared(batch, rows) => Ok((*batch, rows)),
            Self::Encoded(bytes) => ChangeBatch::decode(&bytes).map(|batch| {
                let rows = (0..batch.len() as u32).collect();
                (batch, rows)
            }),
        }
    }
}

/// Where a worker stands among the others.
#[derive(Clone, Copy)]
pub(crate) struct Seat {
    pub index: usize,
    pub peers: usize,
    /// How many workers each process has.
    pub threads: usize,
}

impl Seat {
    /// Each worker numbers its rows from here. Ids below the first worker's are those of recovered rows.
    pub fn first_row_id(self) -> RowId {
        RowId::MIN.saturating_add((self.index as u64 + 1) << 48)
    }

    /// One worker of each process speaks for its sources.
    pub fn leads_process(self) -> bool {
        self.index.is_multiple_of(self.threads)
    }
}

/// What a worker has to send in the open epoch.
pub(crate) struct Outbox {
    pub seat: Seat,
    pub parcels: Vec<Parcel>,
    /// For the worker's mark.
    pub moves: Vec<(String, Position)>,
}

impl Outbox {
    /// Parts a batch among the workers that own its keys.
    pub fn rows(&mut self, table: &str, batch: &ChangeBatch, are_new: bool) -> Result<()> {
        let Seat { index, peers, threads } = self.seat;
        let mut shares = vec![Vec::new(); peers];
        shares.iter_mut().for_each(|rows| rows.reserve(batch.len() / peers * 5 / 4));
        (0..batch.len()).for_each(|row| shares[batch.key(row).shard(peers)].push(row as u32));
        for (worker, rows) in shares.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
            let rows = match worker / threads == index / threads {
                true => Rows::Shared(Box::new(batch.clone()), rows),
                false => Rows::Encoded(batch.take(&rows)?.encode()?),
            };
            self.parcels.push(Parcel { worker, contents: Contents::Rows { table: table.to_string(), rows, are_new } });
        }
        if batch.omitted.is_some() {
            let moved =
                (0..batch.len()).filter(|row| batch.op(*row) == Op::Insert && batch.omitted_in(*row).next().is_some());
            self.moves.extend(moved.map(|row| (table.to_string(), without_rank(batch.position(row)).into())));
        }
        Ok(())
    }

    pub fn rejects(&mut self, rejects: Vec<Reject>) {
        if !rejects.is_empty() {
            self.parcels.push(Parcel { worker: self.seat.index, contents: Contents::Rejects(rejects) });
        }
    }

    /// Parts keys that were read back from the lake among their owners.
    pub fn recovered<'a>(&mut self, table: &str, versions: impl Iterator<Item = (Key, &'a [u8], Option<RowId>)>) {
        let mut shares = vec![Vec::new(); self.seat.peers];
        for (key, position, value) in versions {
            shares[key.shard(self.seat.peers)].push((key, Version { position: position.into(), value }));
        }
        let parcel = |(worker, versions)| Parcel {
            worker,
            contents: Contents::Recovered { table: table.to_string(), versions },
        };
        self.parcels.extend(shares.into_iter().enumerate().map(parcel));
    }
}

/// Crosses the wire as JSON. Timely's own encoding can't carry values that describe themselves, such as offsets.
#[derive(Clone)]
pub(crate) struct Json<T>(pub T);

impl<T: Serialize> Serialize for Json<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&serde_json::to_string(&self.0).map_err(serde::ser::Error::custom)?)
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Json<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        serde_json::from_str(&String::deserialize(deserializer)?).map(Self).map_err(serde::de::Error::custom)
    }
}
