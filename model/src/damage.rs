//! The Parquet library panics on some damaged files. Such a panic is the file's fault, and is reported as an error.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Error, Result};

thread_local! {
    static READING: Cell<Option<String>> = const { Cell::new(None) };
}

/// Runs a call into the library that reads `file`. After an error, its reader must not be used again.
pub fn guarded<T, E: Into<Error>>(file: &str, read: impl FnOnce() -> Result<T, E>) -> Result<T> {
    READING.set(Some(file.to_string()));
    let outcome = catch_unwind(AssertUnwindSafe(read));
    READING.set(None);
    outcome.map_err(|_| damaged())?.map_err(Into::into)
}

/// For a panic hook, in a build that does not unwind: the error, if this thread is within [`guarded`].
pub fn cause_of_panic() -> Option<Error> {
    READING.take().map(|file| damaged().within(format!("could not read {file}")))
}

fn damaged() -> Error {
    Error::new("the Parquet is damaged").hint("Put a whole copy of the file in its place.")
}
