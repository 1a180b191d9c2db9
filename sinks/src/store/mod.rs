//! The few storage operations that a lake needs. Paths are relative to the lake, with `/` between their parts.

mod local;
mod remote;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use tidewell_model::{Error, Result};

pub use self::local::LocalStore;
pub use self::remote::RemoteStore;

/// The folder for files that are no part of the lake.
pub(crate) const SCRATCH: &str = "_tmp";

/// A write is atomic, and durable once it returns.
pub trait Store: Send + Sync {
    fn put(&self, path: &str, bytes: Bytes) -> Result<()>;

    /// Writes only if nothing is at `path`, and says whether it did. Of two that race, one wins.
    fn create(&self, path: &str, bytes: Bytes) -> Result<bool>;

    fn get(&self, path: &str) -> Result<Option<Bytes>>;

    /// For reading parts of a file that is `bytes` long.
    fn open(&self, path: &str, bytes: u64) -> Result<Arc<dyn Ranges>>;

    /// The names of the files and folders in `folder`, sorted. One that does not exist is empty.
    fn list(&self, folder: &str) -> Result<Vec<String>>;

    /// It is no error if there is no such file.
    fn delete(&self, path: &str) -> Result<()>;

    /// Removes all that is in `folder`, if anything is.
    fn delete_folder(&self, folder: &str) -> Result<()>;

    /// Where to write the files of a new folder, so that [`Self::publish`] can show them all at once.
    fn staging(&self, folder: &str) -> String;

    fn publish(&self, folder: &str) -> Result<()>;
}

pub trait Ranges: Send + Sync {
    fn read(&self, range: Range<u64>) -> std::io::Result<Bytes>;

    /// Why the store itself has failed a read, if it has. That says nothing against the file.
    fn failure(&self) -> Option<Error> {
        None
    }
}

impl dyn Ranges {
    /// What to report for an `error` that came of reading from here.
    pub(crate) fn cause(&self, error: Error) -> Error {
        self.failure().unwrap_or(error)
    }
}

impl Ranges for Bytes {
    fn read(&self, range: Range<u64>) -> std::io::Result<Bytes> {
        let part = self.get(range.start as usize..range.end as usize).ok_or(std::io::ErrorKind::UnexpectedEof)?;
        Ok(self.slice_ref(part))
    }
}

/// Runs `task` on each item, on up to `threads` threads. The results are in the items' order.
pub fn in_parallel<T: Sync, R: Send>(
    threads: usize,
    items: &[T],
    task: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let work = || {
        let claimed = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        claimed
            .map_while(|index| Some(task(items.get(index)?).map(|result| (index, result))))
            .collect::<Result<Vec<_>>>()
    };
    let mut results = std::thread::scope(|scope| {
        let helpers: Vec<_> = (1..items.len().min(threads)).map(|_| scope.spawn(work)).collect();
        let own = work();
        let others = helpers.into_iter().map(|helper| helper.join().expect("a panic ends the process"));
        others.chain([own]).try_fold(Vec::new(), |mut all, some| some.map(|some| all.extend(some)).map(|()| all))
    })?;
    results.sort_by_key(|(index, _)| *index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

/// How many storage operations to have waiting at once. They spend their time on the disk or the network.
pub(crate) const REQUESTS_MAX: usize = 32;
