//! Reads an object like a file, in few requests.
//!
//! A request takes tens of milliseconds whatever its size, so each fetches a window beyond what was asked for. A window
//! that is read to its end is followed by one twice as long. There are several, since Parquet reads columns in turns.

use std::collections::VecDeque;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;

use crate::{Bucket, Entry};

const WINDOW_BYTES_MIN: u64 = 256 << 10;
const WINDOW_BYTES_MAX: u64 = 4 << 20;
/// An object up to this size is fetched whole.
const SMALL_BYTES: u64 = 1 << 20;
const KEPT_BYTES_MAX: usize = 64 << 20;

/// Clones share what has been fetched, and each has its own place in the object.
#[derive(Clone)]
pub struct Object {
    bucket: Bucket,
    entry: Arc<Entry>,
    /// Each with its start, oldest first.
    windows: Arc<Mutex<VecDeque<(u64, Bytes)>>>,
    at: u64,
}

impl Object {
    /// If `entry` has a tag, reading fails once the object is replaced.
    pub fn new(bucket: Bucket, entry: Entry) -> Self {
        Self { bucket, entry: Arc::new(entry), windows: Arc::default(), at: 0 }
    }

    pub fn bucket(&self) -> &Bucket {
        &self.bucket
    }

    pub fn size(&self) -> u64 {
        self.entry.bytes
    }

    pub fn read_range(&self, range: Range<u64>) -> io::Result<Bytes> {
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        let (window, length) = (self.window(&range)?, (range.end - range.start) as usize);
        if window.len() < length { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(window.slice(..length)) }
    }

    /// The bytes from the start of `range` on, to its end at least if the object is that long.
    fn window(&self, range: &Range<u64>) -> io::Result<Bytes> {
        if range.start >= self.size() {
            return Ok(Bytes::new());
        }
        let mut windows = self.windows.lock().unwrap_or_else(PoisonError::into_inner);
        let reaches = |(start, bytes): &(u64, Bytes), end| *start <= range.start && end <= start + bytes.len() as u64;
        let rest_of = |(start, bytes): &(u64, Bytes)| bytes.slice(bytes.len().min((range.start - start) as usize)..);
        if let Some(window) = windows.iter().find(|window| reaches(window, range.end)) {
            return Ok(rest_of(window));
        }
        let used_up = windows.iter().position(|window| reaches(window, range.start)).and_then(|at| windows.remove(at));
        let length = used_up.map_or(0, |(_, bytes)| 2 * bytes.len() as u64).clamp(WINDOW_BYTES_MIN, WINDOW_BYTES_MAX);
        // Parquet is entered at its last bytes, and next wants those just before them.
        let start = if self.size() <= SMALL_BYTES { 0 } else { range.start.min(self.size() - WINDOW_BYTES_MIN) };
        let end = if self.size() <= SMALL_BYTES { SMALL_BYTES } else { range.end.max(start + length) };
        let fetched = self.bucket.get_range(&self.entry, start..end.min(self.size()));
        let window = (start, fetched.map_err(|error| io::Error::other(error.summary()))?);
        while windows.iter().map(|(_, bytes)| bytes.len()).sum::<usize>() > KEPT_BYTES_MAX {
            windows.pop_front();
        }
        Ok(rest_of(windows.push_back_mut(window)))
    }
}

impl Read for Object {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.window(&(self.at..self.at.saturating_add(1)))?.as_ref().read(buffer)?;
        self.at += read as u64;
        Ok(read)
    }
}

impl Seek for Object {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let at = match to {
            SeekFrom::Start(at) => Some(at),
            SeekFrom::End(by) => self.size().checked_add_signed(by),
            SeekFrom::Current(by) => self.at.checked_add_signed(by),
        };
        self.at = at.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.at)
    }
}

#[cfg(test)]
mod tests {
    use object_store::memory::InMemory;
    use tidewell_model::Fault;

    use super::*;

    fn stored(length: usize) -> (Object, Bytes) {
        let bucket = Bucket::of_client(Arc::new(InMemory::new()), "memory://test").unwrap();
        let bytes = Bytes::from((0..251).collect::<Vec<u8>>().repeat(length / 251 + 1)).slice(..length);
        bucket.put("in/a", bytes.clone()).unwrap();
        let entry = bucket.list_all("in").unwrap().remove(0);
        (Object::new(bucket, entry), bytes)
    }

    #[test]
    fn objects_of_any_size_read_back_in_sequence_and_in_ranges() {
        for length in [0, 1, 1 << 20, (1 << 20) + 1, 17 << 20] {
            let (mut object, bytes) = stored(length);
            for range in [length - length.min(8)..length, length / 3..length / 2, 0..length] {
                assert!(object.read_range(range.start as u64..range.end as u64).unwrap() == bytes[range]);
            }
            assert!(object.read_range(0..length as u64 + 1).is_err());
            object.windows.lock().unwrap().clear();
            let mut all = Vec::new();
            object.read_to_end(&mut all).unwrap();
            assert!(all == bytes, "{length}");
            assert!(object.windows.lock().unwrap().len() <= 1, "a reader in sequence keeps one window");
        }
    }

    #[test]
    fn an_object_that_is_replaced_is_not_mixed_with_the_old_one() {
        let (object, bytes) = stored(4 << 20);
        object.read_range(0..10).unwrap();
        object.bucket.put("in/a", bytes.slice(1..)).unwrap();
        assert!(object.read_range(2 << 20..3 << 20).is_err());
        assert_eq!(object.bucket.read_failure().unwrap().fault(), Fault::Outage);
    }
}
