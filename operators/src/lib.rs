//! Reordering, deduplication and current state. No I/O: the look-up into history is handed in.
//!
//! Each stage's logic is a plain struct or function over one worker's share of one table.
//! [`per_epoch`] and [`state`] are the only parts that know timely.

mod dedup;
mod epochs;
mod fill;
mod reorder;
mod retries;
mod stamp;
pub mod state;
mod winners;

pub use dedup::{Distinct, dedup};
pub use epochs::{Epoch, per_epoch};
pub use fill::{earlier_versions, fill};
pub use reorder::{Bounds, Released, Reorder};
pub use retries::Retries;
pub use winners::Winners;
