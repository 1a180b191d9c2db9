//! The experiments. `docs/performance.md` has their results.

pub mod dedup;
pub mod freshness;
pub mod ingestion;
pub mod queries;
pub mod races;
pub mod reorder;
pub mod scaling;
pub mod upkeep;
