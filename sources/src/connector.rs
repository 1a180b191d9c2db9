//! The one interface that every source implements.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tidewell_model::{Error, Result};

use crate::Layout;
use crate::rows::Output;

/// Where each partition stands, in its connector's own terms.
pub type Offsets = BTreeMap<String, serde_json::Value>;

/// What a connector needs to know to start.
#[derive(Clone, Debug, Default)]
pub struct Opening {
    /// From the lake's last commit.
    pub offsets: Offsets,
    /// Read what exists now, and nothing that comes later.
    pub once: bool,
    /// This process's number, and how many there are. Each partition belongs to one of them.
    pub process: (usize, usize),
}

impl Opening {
    /// Whether the partition called `name` is this process's to read.
    pub fn owns(&self, name: &str) -> bool {
        let (index, count) = self.process;
        count <= 1 || crc32fast::hash(name.as_bytes()) as usize % count == index
    }
}

pub trait Connector: Send {
    /// The partitions that have appeared since the last call.
    fn discover(&mut self) -> Result<Vec<Box<dyn Partition>>>;

    /// Told of the offsets that a commit has made durable.
    fn committed(&mut self, _offsets: &Offsets) -> Result<()> {
        Ok(())
    }

    /// Problems that reading a little would not show, each with how to fix it.
    fn check(&mut self) -> Vec<Error> {
        Vec::new()
    }

    /// How soon a partition that has caught up is asked again.
    fn poll_every(&self) -> Duration {
        Duration::from_millis(20)
    }
}

/// A sequence of input with an offset of its own. One worker reads it at a time.
pub trait Partition: Send {
    /// Unique within the source, and the same on every run.
    fn name(&self) -> &str;

    /// The next messages, of about `bytes_max` in all, or `None` when it has caught up.
    fn read(&mut self, bytes_max: usize) -> Result<Option<Chunk>>;

    /// About how many bytes are left to read.
    fn backlog(&self) -> u64;
}

pub struct Chunk {
    pub payload: Payload,
    /// Where to resume once this chunk is in the lake.
    pub offset: serde_json::Value,
}

pub enum Payload {
    /// Whole records, in `bytes[records]`, which starts on line `first_line` of its file.
    Text { bytes: Vec<u8>, records: Range<usize>, layout: Arc<Layout>, first_line: u64 },
    /// Rows whose connector knows their types.
    Rows(Box<dyn Rows>),
}

/// Rows that need no parsing.
pub trait Rows: Send {
    /// The size of the input. It must be no less than the number of rows.
    fn bytes(&self) -> usize;

    /// Hands every row to `output`. It is called again when a row widens a column.
    fn emit(&self, output: &mut Output) -> Result<()>;
}

impl Payload {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Text { records, .. } => records.len(),
            Self::Rows(rows) => rows.bytes(),
        }
    }
}
