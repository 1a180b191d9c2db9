//! How far a sink has come, kept in the lake.
//!
//! Each note is a new file with a higher number, and the highest counts. So a run that was left behind can't set a
//! newer one back.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidewell_model::{Context, Error, Result};
use tidewell_sinks::Lake;
use uuid::Uuid;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// Tells this sink's transactions and messages from any other's.
    pub writer: Uuid,
    /// All commits up to this one have been published.
    pub commit: u64,
    pub step: Option<Step>,
}

/// Commits that may have been published in part.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Step {
    pub through: u64,
    /// By topic: where each partition ended before anything of the step was sent.
    pub ends: BTreeMap<String, Vec<i64>>,
}

fn folder(sink: &str) -> String {
    format!("_sinks/{sink}")
}

fn notes(lake: &Lake, sink: &str) -> Result<Vec<String>> {
    let names = lake.store.list(&folder(sink))?.into_iter();
    let is_note = |name: &String| name.strip_suffix(".json").is_some_and(|number| number.parse::<u64>().is_ok());
    Ok(names.filter(is_note).map(|name| format!("{}/{name}", folder(sink))).collect())
}

impl Progress {
    pub fn load(lake: &Lake, sink: &str) -> Result<Option<Self>> {
        // A running sink may replace a note between the listing and the reading.
        while let Some(path) = notes(lake, sink)?.pop() {
            if let Some(bytes) = lake.store.get(&path)? {
                return serde_json::from_slice(&bytes).context(|| format!("{path} is damaged"));
            }
        }
        Ok(None)
    }

    pub fn save(&self, lake: &Lake, sink: &str) -> Result<()> {
        let path = format!("{}/{:020}.json", folder(sink), 2 * self.commit + u64::from(self.step.is_some()));
        if !lake.store.create(&path, serde_json::to_vec(self)?.into())? {
            return Err(Error::new(format!("another run has written {path}")));
        }
        if self.step.is_none() {
            notes(lake, sink)?.iter().filter(|note| **note < path).try_for_each(|note| lake.store.delete(note))?;
        }
        Ok(())
    }
}
