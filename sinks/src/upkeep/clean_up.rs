//! Removes what no reader that started within the retention can need.
//!
//! The *horizon* is the commit that was the latest one retention ago. What was in the lake then, or has been since,
//! stays. So does any file meant for a later commit, which a worker or a compaction may be about to report.

use std::collections::BTreeSet;
use std::time::Duration;

use chrono::Utc;
use tidewell_model::Result;
use tidewell_model::record::{DataFile, Part};

use crate::delta::{DeltaTable, log_folder};
use crate::encode::commit_of;
use crate::lake::{base_of, record_path};
use crate::store::{REQUESTS_MAX, in_parallel};
use crate::{Lake, deletions, stored};

/// The horizon is not put after `in_use_from`, whose files a compaction is reading.
pub(super) fn run(lake: &Lake, retention: Duration, in_use_from: u64) -> Result<()> {
    let commits = lake.commits()?;
    let (Some(first), Some(last)) = (commits.first(), commits.last()) else { return Ok(()) };
    let is_old = |commit: &u64| {
        let age = lake.record(*commit).ok().flatten().and_then(|record| (Utc::now() - record.time).to_std().ok());
        *commit <= in_use_from && age.is_some_and(|age| age >= retention)
    };
    let horizon = commits.partition_point(is_old).checked_sub(1).map(|index| commits[index]);
    let Some(horizon) = horizon.filter(|horizon| base_of(*horizon) >= *first) else { return Ok(()) };

    let state = lake.state_at(horizon)?;
    let mut needed = BTreeSet::new();
    let mut need = |file: &DataFile| {
        needed.insert(file.name.clone());
        needed.extend(file.deletions.as_ref().map(|deletions| deletions::file_name(deletions.file)));
    };
    let parts =
        || state.tables.iter().flat_map(|(name, table)| Part::ALL.map(|part| (part.folder(name), table.part(part))));
    parts().flat_map(|(_, files)| files.iter()).chain(state.rejects.iter()).for_each(|file| need(file));
    // A compaction's file is named for a commit before the one that it lands in.
    for some in (horizon + 1..=*last).collect::<Vec<_>>().chunks(256) {
        for record in lake.records(some.iter().copied())? {
            let changes = record.tables.values().flat_map(|table| Part::ALL.map(|part| table.part(part)));
            changes.chain([&record.rejects]).flat_map(|changes| &changes.put).for_each(|file| need(file));
        }
    }

    let mut unused = Vec::new();
    for folder in parts().map(|(folder, _)| folder).chain([stored::REJECTS.to_string()]) {
        let is_unused =
            |name: &String| commit_of(name).is_some_and(|commit| commit <= horizon) && !needed.contains(name);
        unused.extend(lake.store.list(&folder)?.into_iter().filter(is_unused).map(|name| format!("{folder}/{name}")));
    }
    // Log entries go first and oldest first, so that no version is left whose start or files are gone.
    for table in DeltaTable::all(&state) {
        let folder = log_folder(&table.folder);
        let entries = lake.store.list(&folder)?;
        let version = |name: &String| name.split('.').next()?.parse::<u64>().ok();
        let checkpoints = entries.iter().filter(|name| name.ends_with(".checkpoint.parquet")).filter_map(version);
        let start = checkpoints.filter(|checkpoint| Some(*checkpoint) <= table.files.version()).max();
        for name in entries.iter().filter(|name| version(name).is_some_and(|version| Some(version) < start)) {
            lake.store.delete(&format!("{folder}/{name}"))?;
        }
    }
    in_parallel(REQUESTS_MAX, &unused, |path| lake.store.delete(path))?;
    // The fence counts on this order, and on the record before the latest staying.
    let keep_from = base_of(horizon).min(last - 1);
    commits
        .iter()
        .take_while(|commit| **commit < keep_from)
        .try_for_each(|commit| lake.store.delete(&record_path(*commit)))
}
