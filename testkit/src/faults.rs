//! A store that fails on cue.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use tidewell_model::{Error, Result};
use tidewell_sinks::store::{Ranges, Store};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// The operation is refused.
    Error,
    /// The operation takes effect, and its caller hears that the store is out of reach.
    LostReply,
    /// The operation takes effect, and is then sent again by a client that missed the reply.
    Resent,
    /// Neither it nor any later operation takes effect, which is all that the lake sees of a crash.
    Crash,
    /// It and all later writes are refused.
    DiskFull,
}

/// The `nth` operation of its `kind`, such as `put a/history`. Threads reorder kinds, but each kind's count holds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Operation {
    pub kind: String,
    pub nth: usize,
}

impl Operation {
    pub fn is_write(&self) -> bool {
        ["put ", "create ", "publish "].iter().any(|verb| self.kind.starts_with(verb))
    }
}

#[derive(Clone)]
pub struct FaultyStore {
    inner: Arc<dyn Store>,
    script: Arc<Mutex<Script>>,
}

#[derive(Default)]
struct Script {
    cues: BTreeMap<Operation, Fault>,
    counts: BTreeMap<String, usize>,
    struck: Vec<Fault>,
}

impl FaultyStore {
    pub fn new(inner: impl Store + 'static, cues: impl IntoIterator<Item = (Operation, Fault)>) -> Self {
        let script = Script { cues: cues.into_iter().collect(), ..Script::default() };
        Self { inner: Arc::new(inner), script: Arc::new(Mutex::new(script)) }
    }

    /// All that has been asked of the store.
    pub fn operations(&self) -> Vec<Operation> {
        let counts = self.script.lock().unwrap().counts.clone();
        counts.iter().flat_map(|(kind, count)| (0..*count).map(|nth| Operation { kind: kind.clone(), nth })).collect()
    }

    /// The faults whose cues have come.
    pub fn struck(&self) -> Vec<Fault> {
        self.script.lock().unwrap().struck.clone()
    }

    fn perform<T>(&self, verb: &str, folder: &str, effect: impl Fn(&dyn Store) -> Result<T>) -> Result<T> {
        let mut script = self.script.lock().unwrap();
        // A snapshot's folder has its commit's number.
        let kind = format!("{verb} {}", folder.replace(|c: char| c.is_ascii_digit(), ""));
        let count = script.counts.entry(kind.clone()).or_default();
        let operation = Operation { kind, nth: std::mem::replace(count, *count + 1) };
        let fault = script.cues.get(&operation).copied();
        script.struck.extend(fault);
        if script.struck.contains(&Fault::Crash) || fault == Some(Fault::Error) {
            return Err(Error::new(format!("injected failure of {operation:?}")));
        }
        if script.struck.contains(&Fault::DiskFull) && operation.is_write() {
            return Err(io::Error::from(io::ErrorKind::StorageFull).into());
        }
        // The lock is kept, so that nothing takes effect after a crash.
        let result = effect(&*self.inner);
        match fault {
            Some(Fault::LostReply) => Err(Error::new("injected loss of a reply").blame(tidewell_model::Fault::Outage)),
            Some(Fault::Resent) => effect(&*self.inner),
            _ => result,
        }
    }
}

fn folder_of(path: &str) -> &str {
    path.rsplit_once('/').unwrap_or_default().0
}

impl Store for FaultyStore {
    fn put(&self, path: &str, bytes: Bytes) -> Result<()> {
        self.perform("put", folder_of(path), |store| store.put(path, bytes.clone()))
    }

    fn create(&self, path: &str, bytes: Bytes) -> Result<bool> {
        self.perform("create", folder_of(path), |store| store.create(path, bytes.clone()))
    }

    fn get(&self, path: &str) -> Result<Option<Bytes>> {
        self.perform("get", folder_of(path), |store| store.get(path))
    }

    fn open(&self, path: &str, bytes: u64) -> Result<Arc<dyn Ranges>> {
        // As in an object store, a small file is fetched whole, in one operation.
        let whole = self.perform("read", folder_of(path), |store| Ok(store.open(path, bytes)?.read(0..bytes)?));
        Ok(Arc::new(Fetched(whole)))
    }

    fn list(&self, folder: &str) -> Result<Vec<String>> {
        self.perform("list", folder, |store| store.list(folder))
    }

    fn delete(&self, path: &str) -> Result<()> {
        self.perform("delete", folder_of(path), |store| store.delete(path))
    }

    fn delete_folder(&self, folder: &str) -> Result<()> {
        self.perform("clear", folder, |store| store.delete_folder(folder))
    }

    fn staging(&self, folder: &str) -> String {
        self.inner.staging(folder)
    }

    fn publish(&self, folder: &str) -> Result<()> {
        self.perform("publish", folder, |store| store.publish(folder))
    }
}

/// A file, or the failure that its reader will meet.
struct Fetched(Result<Bytes>);

impl Ranges for Fetched {
    fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        Ranges::read(self.0.as_ref().map_err(|error| io::Error::other(error.summary()))?, range)
    }

    fn failure(&self) -> Option<Error> {
        self.0.clone().err()
    }
}
