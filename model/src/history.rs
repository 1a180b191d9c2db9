//! What operators may ask of a table's history, without knowing how it is stored.

use std::ops::Range;

use crate::{ChangeBatch, Key, Position, Result};

/// How a change relates to what history holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen {
    /// The same change, again.
    Duplicate,
    /// The same position and key, with other values.
    Conflict,
}

/// One worker's share of a table's history, committed or not.
pub trait History {
    /// The rows of a sorted batch whose position and key history already has, in order.
    fn seen(&mut self, batch: &ChangeBatch) -> Result<Vec<(usize, Seen)>>;

    /// The stored rows that `keep` accepts. It is shown at least those in `ranges`.
    fn fetch(
        &mut self,
        ranges: &[Range<Position>],
        keep: &mut dyn FnMut(Key, &[u8]) -> bool,
    ) -> Result<Vec<ChangeBatch>>;
}
