//! Answers read from a lake.
