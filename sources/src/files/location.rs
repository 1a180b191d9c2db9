//! Finds input files, and opens them.

use std::fs::{File, Metadata};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use glob::{MatchOptions, Pattern};
use serde::{Deserialize, Serialize};
use tidewell_model::{Context, Result};

pub(super) struct Location {
    /// Relative to the config where it can be, so that a lake survives a move of its folder.
    pub name: String,
    path: PathBuf,
}

/// Changes whenever a file does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Stamp {
    pub bytes: u64,
    modified_nanos: u64,
    pub inode: u64,
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        let modified = metadata.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        #[cfg(unix)]
        let inode = std::os::unix::fs::MetadataExt::ino(metadata);
        #[cfg(not(unix))]
        let inode = 0;
        Self { bytes: metadata.len(), modified_nanos: modified.unwrap_or_default().as_nanos() as u64, inode }
    }

    /// How long the file has been left alone.
    pub fn age(&self) -> Duration {
        SystemTime::now().duration_since(UNIX_EPOCH + Duration::from_nanos(self.modified_nanos)).unwrap_or_default()
    }
}

impl Location {
    /// The files that match `pattern` and whose names are `wanted`.
    pub fn matching(folder: &Path, pattern: &str, wanted: impl Fn(&str) -> bool) -> Result<Vec<Self>> {
        let full = Path::new(&Pattern::escape(&folder.to_string_lossy())).join(pattern);
        // Hidden files are those that editors and copies have not finished with.
        let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
        let mut found = Vec::new();
        for path in glob::glob_with(&full.to_string_lossy(), options)? {
            let path = path.context(|| format!("could not list {pattern}"))?;
            let name = path.strip_prefix(folder).unwrap_or(&path).to_string_lossy();
            if wanted(&name) && path.is_file() {
                found.push(Self { name: name.into_owned(), path });
            }
        }
        Ok(found)
    }

    pub fn is_within(&self, folder: &Path) -> bool {
        self.path.starts_with(folder)
    }

    /// `None` if the file is gone.
    pub fn stamp(&self) -> Result<Option<Stamp>> {
        match self.path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            metadata => Ok(Some(Stamp::of(&metadata?))),
        }
    }

    pub fn open(&self) -> Result<File> {
        Ok(File::open(&self.path)?)
    }
}
