//! Where transactions start, for a log whose positions don't say: MySQL's, whose rows share only an id.
//!
//! A watermark may then fall inside a transaction. By that time every partition has been read past it, so the
//! transaction's first row is among those seen, and the watermark is moved back to there.

use tidewell_model::Position;
use tidewell_sources::Stretch;

#[derive(Default)]
pub(super) struct Transactions(Vec<Stretch>);

impl Transactions {
    /// The first transaction that a run sees in a partition may have started anywhere before.
    pub fn add(&mut self, mut stretches: Vec<Stretch>, are_first: bool) {
        if let Some(stretch) = stretches.first_mut().filter(|_| are_first) {
            stretch.first = [].as_slice().into();
        }
        self.0.append(&mut stretches);
    }

    /// The start of the transaction that `position` is in.
    pub fn start(&self, position: Position) -> Position {
        let within = self.0.iter().filter(|stretch| stretch.first[..] <= *position && *position <= stretch.last[..]);
        let Some(found) = within.min_by_key(|stretch| &stretch.last) else { return position };
        let parts = self.0.iter().filter(|stretch| stretch.transaction == found.transaction);
        parts.map(|stretch| &stretch.first).min().map_or(position, |first| first[..].into())
    }

    /// With no `watermark`, nothing is held back.
    pub fn forget_before(&mut self, watermark: Option<&Position>) {
        self.0.retain(|stretch| watermark.is_some_and(|watermark| stretch.last[..] >= **watermark));
    }
}
