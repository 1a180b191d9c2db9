//! Finds out whether two hosts share their input folders. A file is read only by the process that owns its name, so
//! one that only another host has would never be read.

use std::path::PathBuf;

use tidewell_sources::files;

use crate::Plan;
use crate::connectors::ConnectorConfig;

/// So many sources' samples fit in one message of the handshake.
const SOURCES_MAX: usize = 32;

pub(super) struct Inputs {
    folder: PathBuf,
    lake: PathBuf,
    sources: Vec<files::Config>,
}

impl Inputs {
    pub fn of(plan: &Plan) -> Self {
        let shared = plan.sources.iter().filter(|source| !source.spec.has_one_reader());
        let sources = shared.filter_map(|source| match &source.connector {
            ConnectorConfig::Files(config) => Some(config.clone()),
            _ => None,
        });
        Self {
            folder: plan.folder.clone(),
            lake: plan.lake_path().into(),
            sources: sources.take(SOURCES_MAX).collect(),
        }
    }

    /// A few file names for each source.
    pub fn samples(&self) -> Vec<Vec<String>> {
        self.sources.iter().map(|config| files::some_local(config, &self.folder, &self.lake)).collect()
    }

    /// A file of another host's sample, of which this host has none. Some may just have been removed.
    pub fn unseen(&self, samples: Vec<Vec<String>>) -> Option<String> {
        let is_unseen = |names: &Vec<String>| !names.iter().any(|name| self.folder.join(name).is_file());
        samples.into_iter().filter(is_unseen).flatten().next()
    }
}
