//! Keeps a pipeline running. After an outage it starts again from the lake, just as a new process would.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tidewell_model::record::LakeState;
use tidewell_model::{Fault, Result};
use tidewell_sinks::Lake;

use crate::cluster::{Door, Mesh};
use crate::run::attempt;
use crate::{Control, Options, Outcome, Plan};

/// The pause before the next attempt grows with the outage, up to the greater of these.
const PAUSES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(5));
/// When an attempt has lasted this long, what ends it is a new outage.
const RECOVERED_AFTER: Duration = Duration::from_secs(120);
/// With [`Options::once`], something is waiting for the run to end.
const ONCE_GIVES_UP_AFTER: Duration = Duration::from_secs(300);

/// Runs until `control` is stopped or, with [`Options::once`], until all input is committed.
///
/// It outlasts the loss of an object store, or of another process of its cluster.
pub fn run(plan: &Plan, options: &Options, control: &Arc<Control>) -> Result<Outcome> {
    let door = options.cluster.as_ref().map(|cluster| Door::open(cluster, plan, options, control)).transpose()?;
    let mut run = Run { plan, options, control, before: None };
    let mut outage_began = None;
    let after = loop {
        let started = Instant::now();
        let ended = match &door {
            Some(door) => door.join()?.map_or(Ok(None), |mesh| run.together(mesh)),
            None => run.alone(),
        };
        match ended {
            Ok(Some(after)) => break after,
            Ok(None) => {}
            // A store that has never answered is more likely misspelled than down. A cluster's may be starting too.
            Err(error) if error.fault() == Fault::Outage && (run.before.is_some() || door.is_some()) => {
                outage_began.take_if(|_| started.elapsed() > RECOVERED_AFTER);
                let lasted = outage_began.get_or_insert_with(Instant::now).elapsed();
                if options.once && lasted > ONCE_GIVES_UP_AFTER {
                    return Err(error);
                }
                tracing::warn!("{}. What was read since the last commit will be read again", error.summary());
                control.report(|progress| {
                    progress.waiting = Some(error.summary());
                    progress.restarts += 1;
                });
                pause((lasted / 4).clamp(PAUSES.0, PAUSES.1), control);
            }
            Err(error) => return Err(error),
        }
        if control.is_stopping() {
            break (*control.progress().lake).clone();
        }
    };
    Ok(Outcome { before: run.before.unwrap_or_default(), after })
}

fn pause(length: Duration, control: &Control) {
    let started = Instant::now();
    while started.elapsed() < length && !control.is_stopping() {
        std::thread::sleep(PAUSES.0);
    }
}

struct Run<'a> {
    plan: &'a Plan,
    options: &'a Options,
    control: &'a Arc<Control>,
    /// The lake as the first attempt found it.
    before: Option<Arc<LakeState>>,
}

impl Run<'_> {
    fn lake(&self) -> Result<Lake> {
        self.options.lake.clone().map_or_else(|| self.plan.lake(), Ok)
    }

    /// The lake, and the state to start from.
    fn start(&mut self, mesh: Option<&Mesh>) -> Result<(Lake, Arc<LakeState>)> {
        let lake = self.lake()?;
        let state = Arc::new(mesh.map_or_else(|| lake.state(), |mesh| mesh.agree_on_state(&lake))?);
        self.before.get_or_insert_with(|| state.clone());
        self.control.report(|progress| progress.lake = state.clone());
        Ok((lake, state))
    }

    fn alone(&mut self) -> Result<Option<LakeState>> {
        let start = self.start(None)?;
        attempt(self.plan, self.options, self.control, start, None).map(|(_, after)| after)
    }

    /// `None` if another process was stopped, and this one should wait for its return.
    fn together(&mut self, mut mesh: Mesh) -> Result<Option<LakeState>> {
        let Self { plan, options, control, .. } = *self;
        let start = mesh.watch_inputs(plan, options.once).and_then(|()| self.start(Some(&mesh)));
        let ended = start.and_then(|start| attempt(plan, options, control, start, Some(&mut mesh)));
        let verdict = mesh.leave(ended.as_ref().map(|(_, after)| after.is_some()).map_err(Clone::clone));
        // The links have halted the workers as they ended, and the next attempt must not find that.
        control.take_failure().and(verdict)?;
        let (intake, after) = ended.map_err(|error| error.blame(Fault::Run))?;
        let after = match after {
            Some(after) => after,
            None => {
                // The others may be gone by now, so there is no trying again.
                let after = self.lake()?.state().map_err(|error| error.blame(Fault::Run))?;
                let offsets = after.sources.iter().map(|(name, source)| (name.clone(), source.offsets.clone()));
                intake.committed(&offsets.collect())?;
                after
            }
        };
        Ok((intake.all_have_ended() || control.is_stopping()).then_some(after))
    }
}
