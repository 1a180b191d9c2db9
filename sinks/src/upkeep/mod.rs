//! Keeps a lake cheap to read and bounded in size, on two background threads.
//!
//! One compacts files, and its results join a later commit. The other does the chores that need no commit:
//! checkpoints, snapshots and clean-up. A failure in either is logged, and the work is tried again later.

mod clean_up;
mod plan;
mod rewrite;
mod snapshots;

use std::collections::BTreeMap;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use roaring::RoaringTreemap;
use tidewell_model::Result;
use tidewell_model::record::{LakeState, Part, Record};

pub(crate) use self::rewrite::{Rewritten, rewrite_outdated};
use crate::delta::{DeltaTable, write_checkpoint};
use crate::placement::Placement;
use crate::store::{REQUESTS_MAX, in_parallel};
use crate::{Lake, stored};

const CHECKPOINT_EVERY: u64 = 10;

#[derive(Clone, Copy, Debug)]
pub struct UpkeepSettings {
    /// How long a replaced file stays, for readers that started before it was replaced.
    pub retention: Duration,
    pub snapshot_every: Option<Duration>,
    pub snapshots_kept: usize,
    /// The run will soon end, so only very small files are worth merging.
    pub is_brief: bool,
}

impl Default for UpkeepSettings {
    fn default() -> Self {
        Self { retention: Duration::from_secs(3600), snapshot_every: None, snapshots_kept: 3, is_brief: false }
    }
}

type Retractions = BTreeMap<String, RoaringTreemap>;

pub(crate) struct Upkeep {
    lake: Lake,
    settings: UpkeepSettings,
    compaction: Option<Compaction>,
    chores: Option<JoinHandle<()>>,
    /// The folders of tables whose version has passed a multiple of [`CHECKPOINT_EVERY`].
    checkpoints_due: Vec<String>,
    /// Superseded files of held rows. No reader needs them.
    garbage: Vec<String>,
    /// When clean-up last ran.
    cleaned: Option<Instant>,
    /// When to see next whether a snapshot is due, and the last commit that needs none.
    snapshot_check: (Instant, u64),
}

struct Compaction {
    thread: JoinHandle<Vec<Rewritten>>,
    /// The commit whose files it reads.
    commit: u64,
    retracted_meanwhile: Retractions,
    is_abandoned: bool,
}

fn logged<T>(what: &str, result: Result<T>) -> Option<T> {
    result.inspect_err(|error| tracing::warn!("{what} failed, and will be tried again: {}", error.summary())).ok()
}

impl Upkeep {
    pub fn new(lake: Lake, settings: UpkeepSettings) -> Self {
        let (compaction, chores, checkpoints_due, garbage, cleaned) = Default::default();
        Self {
            lake,
            settings,
            compaction,
            chores,
            checkpoints_due,
            garbage,
            cleaned,
            snapshot_check: (Instant::now(), 0),
        }
    }

    pub fn committed(&mut self, record: &Record) {
        let parts =
            record.tables.iter().flat_map(|(name, table)| Part::ALL.map(|part| (part.folder(name), table.part(part))));
        for (folder, changes) in parts.chain([(stored::REJECTS.to_string(), &record.rejects)]) {
            if !changes.is_empty()
                && changes.log.is_some_and(|log| log.version > 0 && log.version % CHECKPOINT_EVERY == 0)
            {
                self.checkpoints_due.push(folder);
            }
        }
        for (name, table) in &record.tables {
            self.garbage.extend(table.held.remove.iter().map(|file| format!("{}/{file}", Part::Held.folder(name))));
        }
    }

    /// Starts the chores that are due and, given `placements`, a compaction.
    pub fn tend(&mut self, state: &LakeState, placements: Option<&BTreeMap<String, Placement>>) {
        if let (None, Some(placements)) = (&self.compaction, placements) {
            let (lake, jobs) = (self.lake.clone(), plan::compactions(state, placements, self.settings.is_brief));
            let commit = state.commit;
            self.compaction = (!jobs.is_empty()).then(|| Compaction {
                thread: std::thread::spawn(move || {
                    jobs.iter().filter_map(|job| logged("compaction", job.run(&lake, commit + 1))).collect()
                }),
                commit,
                retracted_meanwhile: Retractions::new(),
                is_abandoned: false,
            });
        }
        if self.chores.as_ref().is_none_or(JoinHandle::is_finished) && state.commit > 0 {
            self.start_chores(state);
        }
    }

    fn start_chores(&mut self, state: &LakeState) {
        let UpkeepSettings { retention, snapshot_every, snapshots_kept, .. } = self.settings;
        let now = Instant::now();
        // After a clean-up that came a whole retention after the last commit, there is nothing more to remove.
        let idle_for = (chrono::Utc::now() - state.time).to_std().unwrap_or_default();
        let clean =
            self.cleaned.is_none_or(|at| now - at >= retention / 4 && idle_for.saturating_sub(now - at) <= retention);
        let snapshot = snapshot_every.filter(|_| now >= self.snapshot_check.0 && state.commit != self.snapshot_check.1);
        let snapshot_wait =
            snapshot.and_then(|every| logged("a snapshot", snapshots::time_to_next(&self.lake, state, every)));
        match (snapshot, snapshot_wait) {
            (Some(_), Some(Some(wait))) if !wait.is_zero() => self.snapshot_check.0 = now + wait,
            (Some(_), _) => self.snapshot_check.1 = state.commit,
            (None, _) => {}
        }
        let snapshot = snapshot_wait == Some(Some(Duration::ZERO));
        if !clean && !snapshot && self.checkpoints_due.is_empty() && self.garbage.is_empty() {
            return;
        }
        if clean {
            self.cleaned = Some(now);
        }
        let (checkpoints, garbage) = (std::mem::take(&mut self.checkpoints_due), std::mem::take(&mut self.garbage));
        let in_use_from = self.compaction.as_ref().map_or(state.commit, |compaction| compaction.commit);
        let (lake, state) = (self.lake.clone(), state.clone());
        self.chores = Some(std::thread::spawn(move || {
            for table in DeltaTable::all(&state).filter(|table| checkpoints.contains(&table.folder)) {
                logged("a checkpoint", write_checkpoint(&lake, &table, state.time.timestamp_millis()));
            }
            logged("clean-up", in_parallel(REQUESTS_MAX, &garbage, |path| lake.store.delete(path)));
            if snapshot {
                logged("a snapshot", snapshots::write(&lake, &state, snapshots_kept));
            }
            if clean {
                logged("clean-up", clean_up::run(&lake, retention, in_use_from));
            }
        }));
    }

    /// Rows that are deleted while a compaction copies them must be deleted from its output too.
    pub fn note_retractions(&mut self, retracted: &Retractions) {
        if let Some(Compaction { retracted_meanwhile, .. }) = &mut self.compaction {
            retracted.iter().for_each(|(table, ids)| *retracted_meanwhile.entry(table.clone()).or_default() |= ids);
        }
    }

    pub fn abandon_compaction(&mut self) {
        self.compaction.iter_mut().for_each(|compaction| compaction.is_abandoned = true);
    }

    /// A finished compaction's files, and the rows retracted since it started.
    pub fn compacted(&mut self, wait: bool) -> Option<(Vec<Rewritten>, Retractions)> {
        let compaction = self.compaction.take_if(|compaction| wait || compaction.thread.is_finished())?;
        let rewritten = compaction.thread.join().expect("a panic ends the process");
        (!compaction.is_abandoned).then_some((rewritten, compaction.retracted_meanwhile))
    }

    /// Does the last chores of a run.
    pub fn finish(&mut self, state: &LakeState) {
        self.wait_for_chores();
        self.tend(state, None);
    }

    fn wait_for_chores(&mut self) {
        _ = self.chores.take().map(JoinHandle::join);
    }
}

impl Drop for Upkeep {
    /// A run that has ended must not go on writing.
    fn drop(&mut self) {
        self.wait_for_chores();
        self.compacted(true);
    }
}
