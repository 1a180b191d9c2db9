//! The commit protocol. One committer runs for a lake.
//!
//! 1. Workers write and sync their files, and report them here.
//! 2. The committer writes deletion vectors, and rewrites any files that a widened type has outdated.
//! 3. It creates `_commits/N` if absent. That is the commit point, and the fence against a second writer.
//! 4. It publishes each table's Delta log entry. These follow from the record, so a restart finishes the step.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use chrono::Utc;
use roaring::RoaringTreemap;
use serde::{Deserialize, Serialize};
use tidewell_model::record::*;
use tidewell_model::{Error, Ledger, Result, Schema};

use crate::deletions::VectorFile;
use crate::lake::base_of;
use crate::placement::Placement;
use crate::store::{REQUESTS_MAX, in_parallel};
use crate::upkeep::{Rewritten, Upkeep, UpkeepSettings, rewrite_outdated};
use crate::{Lake, delta, stored};

/// What a worker has written and counted since it last reported.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Staged {
    pub tables: BTreeMap<String, TableFiles>,
    pub rejects: Vec<Arc<DataFile>>,
    /// From one worker only: the tables' schemas and floors and the sources' progress, as they stand at a commit.
    pub schemas: BTreeMap<String, Arc<Schema>>,
    pub floors: BTreeMap<String, Vec<Floor>>,
    pub sources: BTreeMap<String, SourceState>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TableFiles {
    pub ledger: Ledger,
    pub history: Vec<Arc<DataFile>>,
    /// Each with the ids of its rows.
    pub current: Vec<(Arc<DataFile>, RoaringTreemap)>,
    pub retracted: RoaringTreemap,
    pub tombstones: Vec<Arc<DataFile>>,
    pub held: Vec<Arc<DataFile>>,
}

pub struct Committer {
    lake: Lake,
    writer: String,
    state: LakeState,
    placements: BTreeMap<String, Placement>,
    staged: Vec<Staged>,
    upkeep: Upkeep,
}

impl Committer {
    /// Takes over a lake that is at `state`, and finishes its last commit if a crash interrupted that.
    pub fn recover(lake: Lake, state: LakeState, settings: UpkeepSettings) -> Result<Self> {
        let placement = |(name, table): (&String, &Table<Files>)| {
            Ok((
                name.clone(),
                Placement::recover(&lake, &Part::Current.folder(name), &table.current).map_err(crate::needs_rebuild)?,
            ))
        };
        let placements = state.tables.iter().map(placement).collect::<Result<_>>()?;
        Self::take_over(lake, state, placements, settings)
    }

    /// Commits a new `current` and new tombstones for some tables, without reading the old ones.
    pub fn rebuild(lake: Lake, state: LakeState, rebuilt: Staged) -> Result<LakeState> {
        let mut committer = Self::take_over(lake, state, BTreeMap::new(), UpkeepSettings::default())?;
        let mut next = Draft {
            tables: committer.state.tables.clone(),
            rejects: committer.state.rejects.clone(),
            ..Draft::default()
        };
        for (name, table) in next.tables.iter_mut().filter(|(name, _)| rebuilt.schemas.contains_key(*name)) {
            table.current.files.clear();
            table.tombstones.files.clear();
            // Which worker wrote a file says nothing about a new key.
            for file in table.history.files.values_mut().filter(|_| table.schema.key != rebuilt.schemas[name].key) {
                Arc::make_mut(file).span.iter_mut().for_each(|span| span.shard = None);
            }
        }
        next.add(rebuilt, &mut committer.placements);
        committer.conclude(next)?;
        // From a checkpoint, readers get by without any log entries that were damaged.
        let Self { lake, state, .. } = committer;
        delta::DeltaTable::all(&state)
            .try_for_each(|table| delta::write_checkpoint(&lake, &table, state.time.timestamp_millis()))?;
        Ok(state)
    }

    fn take_over(
        lake: Lake,
        state: LakeState,
        placements: BTreeMap<String, Placement>,
        settings: UpkeepSettings,
    ) -> Result<Self> {
        lake.check_fence()?;
        if state.commit > 0 {
            let (before, record) = lake.replay(state.commit)?;
            delta::publish(&lake, &before, &record, true)?;
        } else if let Some(table) =
            lake.store.list("")?.iter().find(|name| delta::exists(&lake, &Part::History.folder(name)))
        {
            return Err(Error::new(format!("the lake has the table {table} but no commit records"))
                .hint("Restore its _commits folder, or choose an empty folder for a new lake."));
        }
        let (writer, upkeep) = (uuid::Uuid::new_v4().to_string(), Upkeep::new(lake.clone(), settings));
        Ok(Self { lake, writer, state, placements, staged: Vec::new(), upkeep })
    }

    pub fn state(&self) -> &LakeState {
        &self.state
    }

    pub fn stage(&mut self, staged: Staged) {
        self.staged.push(staged);
    }

    /// Starts whatever upkeep is due, in the background. Its results join a later commit.
    pub fn tend(&mut self, compact: bool) {
        self.upkeep.tend(&self.state, compact.then_some(&self.placements));
    }

    /// Waits for upkeep that needs no commit.
    pub fn finish(mut self) -> LakeState {
        self.upkeep.finish(&self.state);
        self.state
    }

    /// Commits all that is staged. With `is_last`, it first waits for any compaction, which has no later chance.
    /// After an error the committer must not be used again.
    pub fn commit(&mut self, is_last: bool) -> Result<Record> {
        let commit = self.state.commit + 1;
        let mut next =
            Draft { tables: self.state.tables.clone(), rejects: self.state.rejects.clone(), ..Draft::default() };
        for table in next.tables.values_mut() {
            (table.ledger.held, table.held) = (0, Files::default());
        }
        for staged in std::mem::take(&mut self.staged) {
            next.add(staged, &mut self.placements);
        }
        self.upkeep.note_retractions(&next.retracted);
        if let Some((compacted, retracted_meanwhile)) = self.upkeep.compacted(is_last) {
            compacted.into_iter().for_each(|rewritten| next.replace(rewritten, &mut self.placements));
            retracted_meanwhile.into_iter().for_each(|(table, ids)| *next.retracted.entry(table).or_default() |= ids);
        }
        for name in std::mem::take(&mut next.widened) {
            // What it is writing has the old types.
            self.upkeep.abandon_compaction();
            let placement = self.placements.entry(name.clone()).or_default();
            for rewritten in rewrite_outdated(&self.lake, &name, &next.tables[&name], placement, commit)? {
                next.replace(rewritten, &mut self.placements);
            }
        }

        let mut vector_files = Vec::new();
        for (name, table) in &mut next.tables {
            assert!(table.ledger.balances(), "the ledger of {name} does not balance: {:?}", table.ledger);
            let (retracted, mut vectors) = (next.retracted.remove(name).unwrap_or_default(), VectorFile::new(commit));
            self.placements.entry(name.clone()).or_default().retract(&retracted, &mut table.current, &mut vectors)?;
            vector_files.extend(vectors.finish(&Part::Current.folder(name)));
        }
        in_parallel(REQUESTS_MAX, &vector_files, |(path, bytes)| self.lake.store.put(path, bytes.clone()))?;

        self.conclude(next)
    }

    /// Steps 3 and 4.
    fn conclude(&mut self, next: Draft) -> Result<Record> {
        let mut record = self.record(self.state.commit + 1, next);
        self.lake.append(&record)?;
        record.base = None;
        delta::publish(&self.lake, &self.state, &record, false)?;
        self.state.apply(&record);
        self.upkeep.committed(&record);
        Ok(record)
    }

    /// The record that takes the lake from its state to `next`.
    fn record(&self, commit: u64, next: Draft) -> Record {
        let nothing = Table::default();
        let mut tables = BTreeMap::new();
        for (name, table) in next.tables {
            let old = self.state.tables.get(&name).unwrap_or(&nothing);
            let Table { schema, ledger, newest_time, floors, .. } = table.clone();
            let mut changes: Table<FileChanges> = Table { schema, ledger, newest_time, floors, ..Table::default() };
            for part in Part::ALL {
                let is_delta = part == Part::History || part == Part::Current && !table.schema.key().is_empty();
                let reshaped =
                    is_delta.then(|| stored::columns(&old.schema, part) != stored::columns(&table.schema, part));
                *changes.part_mut(part) = differences(old.part(part), table.part(part), &next.moved, reshaped);
            }
            let same_files = Part::ALL
                .iter()
                .all(|part| changes.part(*part).is_empty() && changes.part(*part).log == old.part(*part).log);
            if !same_files || (&old.schema, old.ledger, &old.floors) != (&table.schema, table.ledger, &table.floors) {
                tables.insert(name, changes);
            }
        }
        Record {
            format: FORMAT_VERSION,
            commit,
            time: Utc::now(),
            writer: self.writer.clone(),
            sources: next.sources,
            tables,
            rejects: differences(&self.state.rejects, &next.rejects, &next.moved, Some(false)),
            base: (base_of(commit) == commit).then(|| self.state.clone()),
        }
    }
}

/// `reshaped` is given for a Delta table, and says whether its columns have changed.
fn differences(old: &Files, new: &Files, moved: &BTreeSet<String>, reshaped: Option<bool>) -> FileChanges {
    let is_changed = |file: &&Arc<DataFile>| old.files.get(&file.name).is_none_or(|known| !Arc::ptr_eq(known, file));
    let put: Vec<_> = new.iter().filter(is_changed).cloned().collect();
    let remove: Vec<_> = old.files.keys().filter(|name| !new.files.contains_key(*name)).cloned().collect();
    let moved =
        put.iter().map(|file| &file.name).chain(&remove).filter(|name| moved.contains(*name)).cloned().collect();
    let mut changes = FileChanges { log: new.log, put, remove, moved };
    changes.log = match (new.log, reshaped) {
        (None, Some(_)) => Some(DeltaLog { id: uuid::Uuid::new_v4(), version: 0 }),
        (Some(log), Some(reshaped)) if reshaped || !changes.is_empty() => {
            Some(DeltaLog { version: log.version + 1, ..log })
        }
        (log, _) => log,
    };
    changes
}

/// The lake as the next commit will leave it.
#[derive(Default)]
struct Draft {
    tables: BTreeMap<String, Table<Files>>,
    rejects: Files,
    sources: BTreeMap<String, SourceState>,
    retracted: BTreeMap<String, RoaringTreemap>,
    /// The tables that have a column with a new type.
    widened: BTreeSet<String>,
    /// The files that only move rows.
    moved: BTreeSet<String>,
}

fn put(files: &mut Files, new: impl IntoIterator<Item = Arc<DataFile>>) {
    files.files.extend(new.into_iter().map(|file| (file.name.clone(), file)));
}

impl Draft {
    fn add(&mut self, staged: Staged, placements: &mut BTreeMap<String, Placement>) {
        for (name, schema) in staged.schemas {
            let table = self.tables.entry(name.clone()).or_default();
            let mut pairs = table.schema.columns.iter().zip(&schema.columns);
            if pairs.any(|(old, new)| {
                old.kind != tidewell_model::ColumnType::Unknown && old.kind.arrow() != new.kind.arrow()
            }) {
                self.widened.insert(name);
            }
            table.schema = schema;
        }
        for (name, floors) in staged.floors {
            self.tables.entry(name).or_default().floors = floors;
        }
        for (name, TableFiles { ledger, history, current, retracted, tombstones, held }) in staged.tables {
            let table = self.tables.entry(name.clone()).or_default();
            table.ledger += ledger;
            table.newest_time =
                table.newest_time.max(history.iter().filter_map(|file| Some(file.span.as_ref()?.times?.1)).max());
            put(&mut table.history, history);
            put(&mut table.tombstones, tombstones);
            put(&mut table.held, held);
            for (file, ids) in current {
                placements.entry(name.clone()).or_default().add(&file.name, ids);
                put(&mut table.current, [file]);
            }
            *self.retracted.entry(name).or_default() |= retracted;
        }
        put(&mut self.rejects, staged.rejects);
        self.sources.extend(staged.sources);
    }

    fn replace(
        &mut self,
        Rewritten { table, inputs, output }: Rewritten,
        placements: &mut BTreeMap<String, Placement>,
    ) {
        let files = match &table {
            Some((name, part)) => self.tables.entry(name.clone()).or_default().part_mut(*part),
            None => &mut self.rejects,
        };
        inputs.iter().for_each(|name| _ = files.files.remove(name));
        // Rows of `current` can be deleted while they are moved, so only its readers are told that data changed.
        if let Some((name, Part::Current)) = &table {
            output
                .iter()
                .for_each(|(file, ids)| placements.entry(name.clone()).or_default().add(&file.name, ids.clone()));
        } else if inputs.iter().all(|name| {
            crate::encode::commit_of(name) < output.as_ref().and_then(|(file, _)| crate::encode::commit_of(&file.name))
        }) {
            self.moved.extend(inputs.into_iter().chain(output.iter().map(|(file, _)| file.name.clone())));
        }
        put(files, output.map(|(file, _)| file));
    }
}
