//! Reordering, deduplication and current state.
