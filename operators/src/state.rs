//! Current state: each key's newest version, in a differential arrangement.
//!
//! The version is the collection's *difference*, and adding two keeps the newer. So the arrangement merges down to
//! one entry for each key whatever the order of arrival, and each batch that it seals says which versions were
//! replaced. A deleted key keeps a version with no value, for ever, so that no older row can revive it.
//!
//! Updates must already be partitioned by key.

use std::num::NonZeroU64;
use std::rc::Rc;

use differential_dataflow::batcher::{Batcher, Extract};
use differential_dataflow::difference::{IsZero, Semigroup};
use differential_dataflow::operators::arrange::TraceAgent;
use differential_dataflow::operators::arrange::arrangement::arrange_core;
use differential_dataflow::trace::cursor::cursor_list;
use differential_dataflow::trace::implementations::ord_neu::key_batch::{OrdKeyBatch, OrdKeyStorage};
use differential_dataflow::trace::implementations::ord_neu::{OrdKeySpine, Upds};
use differential_dataflow::trace::implementations::{BatchContainer, Vector};
use differential_dataflow::trace::{Cursor, SpanOf, TraceReader};
use differential_dataflow::{ExchangeData, consolidation};
use serde::{Deserialize, Serialize};
use tidewell_model::Key;
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::progress::frontier::AntichainRef;

use crate::Epoch;
use crate::epochs::append;
pub use crate::stamp::Stamp;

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
    pub position: Stamp,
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

type Batch<V> = OrdKeyBatch<Vector<Update<V>>>;
type Spine<V> = OrdKeySpine<TableKey, Epoch, Version<V>>;

/// An epoch's updates, as the arrangement has taken them in.
pub type Sealed<V> = SpanOf<Spine<V>>;

/// Reads the arrangement. It must be told of each epoch that passes, or the arrangement can't merge.
pub struct State<V: ExchangeData>(TraceAgent<Spine<V>>);

/// Arranges `updates`. Returns the batches that this seals, and a handle for reading them and looking keys up.
pub fn arrange<'scope, V: ExchangeData>(
    updates: StreamVec<'scope, Epoch, Update<V>>,
) -> (StreamVec<'scope, Epoch, Sealed<V>>, State<V>) {
    let batcher = |_, _| SortOnce { updates: Vec::new(), least_epoch: None };
    let arranged = arrange_core::<_, _, _, Spine<V>>(updates, Pipeline, "State", batcher);
    (arranged.stream, State(arranged.trace))
}

/// Looks up ascending keys in some batches.
struct Walk<V: ExchangeData>(Vec<(Rc<Batch<V>>, usize)>);

impl<V: ExchangeData> Walk<V> {
    fn new(batches: Option<Vec<Rc<Batch<V>>>>) -> Self {
        let batches = batches.expect("the trace is not compacted past what is asked for");
        Self(batches.into_iter().map(|batch| (batch, 0)).collect())
    }

    #[inline]
    fn newest(&mut self, key: &TableKey) -> Option<&Version<V>> {
        let found = self.0.iter_mut().filter_map(|(batch, index)| {
            let keys = &batch.storage.keys;
            *index += keys.advance(*index, keys.len(), |other| other < key);
            (keys[..].get(*index)? == key).then(|| newest_at(batch, *index))
        });
        found.flatten().max()
    }
}

#[inline]
fn newest_at<V: ExchangeData>(batch: &Batch<V>, index: usize) -> Option<&Version<V>> {
    let (start, end) = batch.storage.upds.bounds(index);
    batch.storage.upds.diffs[start..end].iter().max()
}

impl<V: ExchangeData> State<V> {
    pub fn advance_to(&mut self, epoch: Epoch) {
        self.0.set_logical_compaction(AntichainRef::new(&[epoch]));
        self.0.set_physical_compaction(AntichainRef::new(&[epoch]));
    }

    /// Visits each key that `sealed` gives a newer version, with the value that it had and the one that it has now.
    ///
    /// This is what `count_total` would report, without a copy of each version on its way to the next operator.
    pub fn replacements(&mut self, sealed: &Sealed<V>, mut visit: impl FnMut(TableKey, Option<&V>, Option<&V>)) {
        let Some(batch) = &sealed.inner else { return };
        let mut earlier = Walk::new(self.0.batches_through(sealed.lower().borrow()));
        for (index, key) in batch.storage.keys.iter().enumerate() {
            let (old, new) = (earlier.newest(key), newest_at(batch, index));
            if new > old {
                visit(*key, old.and_then(|old| old.value.as_ref()), new.and_then(|new| new.value.as_ref()));
            }
        }
    }

    pub fn get(&mut self, key: TableKey) -> Option<Version<V>> {
        Walk::new(self.0.batches_through(AntichainRef::new(&[]))).newest(&key).cloned()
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
    type Output = Batch<V>;

    fn extract<'a>(&'a mut self, upper: AntichainRef<'_, Epoch>) -> (Option<Self::Output>, AntichainRef<'a, Epoch>) {
        let later = self.updates.extract_if(.., |(_, epoch, _)| upper.less_equal(epoch)).collect();
        let mut ready = std::mem::replace(&mut self.updates, later);
        // Comparing keys alone is quicker than what consolidation does, which then finds them in order.
        ready.sort_unstable_by_key(|((key, ()), _, _)| *key);
        consolidation::consolidate_updates(&mut ready);
        self.least_epoch = self.updates.iter().map(|(_, epoch, _)| *epoch).min();
        ((!ready.is_empty()).then(|| batch_of(ready)), AntichainRef::new(self.least_epoch.as_slice()))
    }
}

/// The stock builder copies each version three times. These are consolidated already, and can be moved.
fn batch_of<V: ExchangeData>(sorted: Vec<Update<V>>) -> Batch<V> {
    let updates = sorted.len();
    let mut storage = OrdKeyStorage::<Vector<Update<V>>> {
        keys: Vec::with_capacity(updates),
        upds: Upds::with_capacity(updates + 1, updates),
    };
    let mut sorted = sorted.into_iter().peekable();
    while let Some(((key, ()), epoch, version)) = sorted.next() {
        storage.upds.times.push(epoch);
        storage.upds.diffs.push(version);
        if sorted.peek().is_none_or(|((next, ()), ..)| *next != key) {
            storage.keys.push(key);
            storage.upds.offs.push(storage.upds.diffs.len());
        }
    }
    OrdKeyBatch { storage, updates, value: vec![()] }
}
