//! Current state: each key's newest version, in a differential arrangement.
//!
//! The version is the collection's *difference*, and adding two keeps the newer. So the arrangement merges down to
//! one entry for each key whatever the order of arrival, and `count_total` reports each change of it as a retraction
//! and an addition. A deleted key keeps a version with no value, for ever, so that no older row can revive it.
//!
//! Updates must already be partitioned by key.

use std::num::NonZeroU64;

use differential_dataflow::batcher::{Batcher, Extract};
use differential_dataflow::difference::{IsZero, Semigroup};
use differential_dataflow::operators::CountTotal;
use differential_dataflow::operators::arrange::TraceAgent;
use differential_dataflow::operators::arrange::arrangement::arrange_core;
use differential_dataflow::trace::cursor::cursor_list;
use differential_dataflow::trace::implementations::ord_neu::{OrdKeySpine, VecOrdKeyBuilder};
use differential_dataflow::trace::{Builder, Cursor, TraceReader};
use differential_dataflow::{ExchangeData, VecCollection, consolidation};
use serde::{Deserialize, Serialize};
use tidewell_model::Key;
use tidewell_model::position::Packed;
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::progress::frontier::AntichainRef;

use crate::Epoch;
use crate::epochs::append;

/// Names a row of `current` for as long as a run lasts, whichever file it is moved to.
pub type RowId = NonZeroU64;

/// A key, with its table's number on this worker in the spare bits. All tables share one arrangement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TableKey(u128);

impl TableKey {
    pub const TABLES_MAX: usize = 1 << Key::SPARE_BITS;
    const SHIFT: u32 = u128::BITS - Key::SPARE_BITS;

    pub fn new(table: usize, key: Key) -> Self {
        Self((table as u128) << Self::SHIFT | key.0)
    }

    pub fn table(self) -> usize {
        (self.0 >> Self::SHIFT) as usize
    }

    pub fn key(self) -> Key {
        Key(self.0 & ((1 << Self::SHIFT) - 1))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version<V> {
    pub position: Packed,
    /// `None` for a deleted key.
    pub value: Option<V>,
}

impl<V> IsZero for Version<V> {
    fn is_zero(&self) -> bool {
        false
    }
}

impl<V: Clone + Ord> Semigroup for Version<V> {
    fn plus_equals(&mut self, other: &Self) {
        if *other > *self {
            self.clone_from(other);
        }
    }
}

pub type Update<V> = ((TableKey, ()), Epoch, Version<V>);

/// Reads the arrangement. It must be told of each epoch that passes, or the arrangement can't merge.
pub struct State<V: ExchangeData>(TraceAgent<OrdKeySpine<TableKey, Epoch, Version<V>>>);

pub type Versions<'scope, V> = VecCollection<'scope, Epoch, (TableKey, Version<V>), isize>;

/// Each key's newest version, as a collection, and a handle for looking keys up.
pub fn newest<'scope, V: ExchangeData>(
    updates: StreamVec<'scope, Epoch, Update<V>>,
) -> (Versions<'scope, V>, State<V>) {
    let batcher = |_, _| SortOnce { updates: Vec::new(), least_epoch: None };
    let arranged =
        arrange_core::<_, _, _, OrdKeySpine<TableKey, Epoch, Version<V>>>(updates, Pipeline, "State", batcher);
    let state = State(arranged.trace.clone());
    (arranged.count_total(), state)
}

impl<V: ExchangeData> State<V> {
    pub fn advance_to(&mut self, epoch: Epoch) {
        self.0.set_logical_compaction(AntichainRef::new(&[epoch]));
        self.0.set_physical_compaction(AntichainRef::new(&[epoch]));
    }

    pub fn get(&mut self, key: TableKey) -> Option<Version<V>> {
        let mut found = None;
        self.scan(key, |next, version| {
            found = (next == key).then_some(version);
            false
        });
        found
    }

    /// Visits keys in order from `from`, for as long as `visit` returns true.
    pub fn scan(&mut self, from: TableKey, mut visit: impl FnMut(TableKey, Version<V>) -> bool) {
        let batches = self.0.batches_through(AntichainRef::new(&[])).expect("the whole trace can always be read");
        let (mut cursor, storage) = cursor_list(batches);
        cursor.seek_key(&storage, &from);
        while let Some(key) = cursor.get_key(&storage) {
            let mut newest: Option<Version<V>> = None;
            cursor.map_times(&storage, |_, version| newest.get_or_insert_with(|| version.clone()).plus_equals(version));
            if newest.is_some_and(|version| !visit(*key, version)) {
                return;
            }
            cursor.step_key(&storage);
        }
    }
}

/// The stock batcher sorts small chunks and merges them many times over. One sort of an epoch is much quicker.
struct SortOnce<V> {
    updates: Vec<Update<V>>,
    least_epoch: Option<Epoch>,
}

impl<V: ExchangeData> Batcher<Vec<Update<V>>> for SortOnce<V> {
    fn insert(&mut self, updates: &mut Vec<Update<V>>) {
        append(&mut self.updates, updates);
    }
}

impl<V: ExchangeData> Extract for SortOnce<V> {
    type Time = Epoch;
    type Output = <VecOrdKeyBuilder<TableKey, Epoch, Version<V>> as Builder>::Output;

    fn extract<'a>(&'a mut self, upper: AntichainRef<'_, Epoch>) -> (Option<Self::Output>, AntichainRef<'a, Epoch>) {
        let later = self.updates.extract_if(.., |(_, epoch, _)| upper.less_equal(epoch)).collect();
        let mut ready = std::mem::replace(&mut self.updates, later);
        // Comparing keys alone is quicker than what consolidation does, which then finds them in order.
        ready.sort_unstable_by_key(|((key, ()), _, _)| *key);
        consolidation::consolidate_updates(&mut ready);
        let mut builder = VecOrdKeyBuilder::with_capacity(ready.len(), 0, ready.len());
        builder.push(&mut ready);
        self.least_epoch = self.updates.iter().map(|(_, epoch, _)| *epoch).min();
        (builder.done(), AntichainRef::new(self.least_epoch.as_slice()))
    }
}
