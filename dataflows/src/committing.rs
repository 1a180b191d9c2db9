//! The thread that commits, so that no worker waits for a sync. It runs in the first process only.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidewell_model::Result;
use tidewell_model::record::{LakeState, Record};
use tidewell_sinks::{Committer, Staged};

use crate::control::lock;
use crate::cut::Landed;
use crate::run::Shared;

/// How often an idle pipeline looks whether a snapshot or a clean-up is due.
const IDLE_TENDING: Duration = Duration::from_secs(1);

/// One worker's account of one epoch.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Report {
    pub staged: Staged,
    pub commits: bool,
    pub is_last: bool,
    pub was_put_off: bool,
}

/// Commits each epoch that asks for it, once all `peers` have reported it.
pub(crate) fn commit_reports(
    mut committer: Committer,
    reports: Receiver<Report>,
    peers: usize,
    shared: &Shared,
) -> Result<LakeState> {
    let mut reported = 0;
    loop {
        let Report { staged, commits, is_last, was_put_off } = match reports.recv_timeout(IDLE_TENDING) {
            Ok(report) => report,
            Err(RecvTimeoutError::Timeout) => {
                committer.tend(false);
                continue;
            }
            Err(RecvTimeoutError::Disconnected) => return Ok(committer.state().clone()),
        };
        let has_rows = !staged.tables.is_empty();
        committer.stage(staged);
        reported += 1;
        if has_rows {
            committer.tend(true);
        }
        if reported % peers != 0 {
            continue;
        }
        if commits {
            let landed = landed(committer.commit(is_last)?);
            tracing::debug!("commit {}", committer.state().commit);
            shared.control.report(|progress| progress.lake = Arc::new(committer.state().clone()));
            shared.intake.committed(&landed.offsets)?;
            lock(&shared.landed).push(landed);
        }
        if is_last {
            if was_put_off {
                tracing::warn!("stopped within a large transaction, which the next run will read again");
            }
            return Ok(committer.finish());
        }
        committer.tend(commits);
    }
}

fn landed(record: Record) -> Landed {
    let history = record.tables.into_iter().map(|(name, table)| (name, table.history));
    Landed {
        history: history.filter(|(_, changes)| !changes.is_empty()).collect(),
        offsets: record.sources.into_iter().map(|(name, source)| (name, source.offsets)).collect(),
    }
}
