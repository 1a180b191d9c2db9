//! Counts what this process has asked of object stores, which charge by the request.

use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Clone, Copy)]
pub enum Request {
    Put,
    Get,
    List,
    Delete,
}

static COUNTS: [AtomicU64; Request::ALL.len()] = [const { AtomicU64::new(0) }; _];

impl Request {
    pub const ALL: [Self; 4] = [Self::Put, Self::Get, Self::List, Self::Delete];

    pub fn name(self) -> &'static str {
        ["put", "get", "list", "delete"][self as usize]
    }

    /// Retries are not counted, and a listing of many pages counts once.
    pub fn count(self) -> u64 {
        COUNTS[self as usize].load(Ordering::Relaxed)
    }

    pub(crate) fn add(self, requests: usize) {
        COUNTS[self as usize].fetch_add(requests as u64, Ordering::Relaxed);
    }
}
