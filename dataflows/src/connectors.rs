//! The kinds of source. Adding one means a variant here, and nothing else in this crate.

use tidewell_model::Result;
use tidewell_sources::files::{self, Files};
use tidewell_sources::{Connector, Opening, SourceSpec};

use crate::Plan;
use crate::config::Section;

#[derive(Clone, Debug)]
pub enum ConnectorConfig {
    Files(files::Config),
}

impl ConnectorConfig {
    pub(crate) const KINDS: [&str; 1] = ["files"];

    /// Reads the keys that are `kind`'s own, or gives `None` for an unknown kind.
    pub(crate) fn read(kind: &str, section: Section) -> Option<Result<Self>> {
        match kind {
            "files" => Some(section.read().map(Self::Files)),
            _ => None,
        }
    }

    pub fn open(&self, plan: &Plan, spec: &SourceSpec, opening: Opening) -> Result<Box<dyn Connector>> {
        Ok(match self {
            Self::Files(config) => {
                Box::new(Files::new(config.clone(), &plan.folder, plan.lake_folder(), spec.clone(), opening))
            }
        })
    }
}
