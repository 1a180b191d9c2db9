//! How a caller watches and stops a run, and how a failure on any thread ends it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::Thread;

use tidewell_model::record::LakeState;
use tidewell_model::{Error, Result};

#[derive(Default)]
pub struct Control {
    is_stopping: AtomicBool,
    has_failed: AtomicBool,
    failure: Mutex<Option<Error>>,
    workers: Mutex<Vec<Thread>>,
    progress: Mutex<Progress>,
}

/// How far this process has come.
#[derive(Clone, Default)]
pub struct Progress {
    pub messages: u64,
    pub bytes_read: u64,
    pub bytes_left: u64,
    /// The lake after its last commit. Only the process that commits sees this change.
    pub lake: Arc<LakeState>,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

impl Control {
    /// Asks the run to commit what it has read, and end.
    pub fn stop(&self) {
        self.is_stopping.store(true, Ordering::SeqCst);
        self.wake();
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::SeqCst)
    }

    pub fn progress(&self) -> Progress {
        lock(&self.progress).clone()
    }

    pub(crate) fn report(&self, update: impl FnOnce(&mut Progress)) {
        update(&mut lock(&self.progress));
    }

    /// The value, or else `None` after making the run end with no further commit.
    pub(crate) fn ok<T>(&self, result: Result<T>) -> Option<T> {
        let fail = |error| {
            lock(&self.failure).get_or_insert(error);
            self.has_failed.store(true, Ordering::SeqCst);
            self.wake();
        };
        result.map_err(fail).ok()
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::SeqCst)
    }

    /// The first failure, if any. The control is then ready for another run.
    pub(crate) fn take_failure(&self) -> Result<()> {
        lock(&self.workers).clear();
        self.has_failed.store(false, Ordering::SeqCst);
        lock(&self.failure).take().map_or(Ok(()), Err)
    }

    pub(crate) fn add_this_worker(&self) {
        lock(&self.workers).push(std::thread::current());
    }

    pub(crate) fn wake(&self) {
        lock(&self.workers).iter().for_each(Thread::unpark);
    }
}
