//! A lake in an object store.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use tidewell_model::{Error, Result};
use tidewell_objects::{Address, Bucket, Entry, Object, Settings};

use super::{REQUESTS_MAX, Ranges, Store, in_parallel};

pub struct RemoteStore {
    bucket: Bucket,
    prefix: String,
}

impl RemoteStore {
    pub fn new(address: &Address, settings: &Settings) -> Result<Self> {
        Ok(Self { bucket: Bucket::new(address, settings)?, prefix: address.key.clone() })
    }

    fn key(&self, path: &str) -> String {
        format!("{}/{path}", self.prefix).trim_matches('/').to_string()
    }
}

impl Store for RemoteStore {
    fn put(&self, path: &str, bytes: Bytes) -> Result<()> {
        self.bucket.put(&self.key(path), bytes)
    }

    fn create(&self, path: &str, bytes: Bytes) -> Result<bool> {
        self.bucket.create(&self.key(path), bytes)
    }

    fn get(&self, path: &str) -> Result<Option<Bytes>> {
        self.bucket.get(&self.key(path))
    }

    fn open(&self, path: &str, bytes: u64) -> Result<Arc<dyn Ranges>> {
        // A lake's files never change, so they need no tag.
        Ok(Arc::new(Object::new(self.bucket.clone(), Entry { key: self.key(path), bytes, tag: None })))
    }

    fn list(&self, folder: &str) -> Result<Vec<String>> {
        let (objects, folders) = self.bucket.list(&self.key(folder))?;
        let keys = objects.into_iter().map(|entry| entry.key).chain(folders);
        let mut names: Vec<_> = keys.filter_map(|key| key.rsplit('/').next().map(str::to_string)).collect();
        names.sort();
        Ok(names)
    }

    fn delete(&self, path: &str) -> Result<()> {
        self.bucket.delete(&self.key(path))
    }

    fn delete_folder(&self, folder: &str) -> Result<()> {
        let entries = self.bucket.list_all(&self.key(folder))?;
        in_parallel(REQUESTS_MAX, &entries, |entry| self.bucket.delete(&entry.key)).map(drop)
    }

    /// A folder can't be renamed here, so its files are written in place.
    fn staging(&self, folder: &str) -> String {
        folder.to_string()
    }

    fn publish(&self, _folder: &str) -> Result<()> {
        Ok(())
    }
}

impl Ranges for Object {
    fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        self.read_range(range)
    }

    fn failure(&self) -> Option<Error> {
        self.bucket().read_failure()
    }
}
