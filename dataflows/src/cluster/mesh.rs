//! A formed cluster: how its processes start from one commit, and how they end on one verdict.

use std::sync::Arc;
use std::time::Duration;

use tidewell_model::record::LakeState;
use tidewell_model::{Error, Fault, Result};
use tidewell_sinks::Lake;
use timely::communication::allocator::AllocatorBuilder;
use timely::communication::allocator::zero_copy::initialize::CommsGuard;

use super::link::{Ending, Line, Link, Note};
use super::{Cluster, inputs, transport};
use crate::{Control, Plan};

/// How soon a process that waits for another notices that it is asked to stop.
pub(super) const STOPS_WITHIN: Duration = Duration::from_millis(100);
/// So that a farewell fits in one frame, however its text is escaped.
const REASON_CHARS_MAX: usize = 8000;

/// Links to all other processes. When any ends, this process's workers halt.
pub(crate) struct Mesh {
    cluster: Cluster,
    /// By process, with `None` for this one.
    links: Vec<Option<Link>>,
    /// Timely needs as many in every process, so this is the fewest that any offers.
    pub workers: usize,
    control: Arc<Control>,
    /// After `links`, since these threads end only once those have.
    timely_threads: Option<CommsGuard>,
}

impl Mesh {
    pub(super) fn new(cluster: Cluster, links: Vec<Option<Link>>, offered: usize, control: Arc<Control>) -> Self {
        let workers = links.iter().flatten().map(|link| link.workers).fold(offered, usize::min);
        let mesh = Self { cluster, links, workers, control, timely_threads: None };
        mesh.lines().for_each(|line| line.set_vital(true));
        mesh
    }

    fn lines(&self) -> impl Iterator<Item = &Line> {
        self.links.iter().flatten().map(|link| &*link.line)
    }

    fn first_ending(&self) -> Option<Ending> {
        self.lines().filter_map(Line::ending).max()
    }

    /// Fails if this process may have been given up by the others.
    pub fn check(&self) -> Result<()> {
        self.lines().for_each(Line::notice_pause);
        self.first_ending().map_or(Ok(()), Ending::into_result)
    }

    /// The next note on `link`.
    fn hear(&self, link: &Link) -> Result<Note> {
        loop {
            if let Ok(note) = link.notes.try_recv() {
                return Ok(note);
            }
            self.check()?;
            if self.control.is_stopping() {
                return Err(Error::new("it was asked to stop").blame(Fault::Outage));
            }
            std::thread::park_timeout(STOPS_WITHIN);
        }
    }

    /// Fails, now or later in the run, if an input file is not seen by the process that is to read it.
    pub fn watch_inputs(&mut self, plan: &Plan, once: bool) -> Result<()> {
        inputs::watch(plan, once, &mut self.links, &self.control)
    }

    /// The state that all processes start from. Process 0 names it.
    ///
    /// If one of them wrote to a folder of its own, commits would name files that the lake lacks. So each must first
    /// find a file that this process has only just written.
    pub fn agree_on_state(&self, lake: &Lake) -> Result<LakeState> {
        self.links[0].as_ref().map_or_else(|| self.lead(lake), |leader| self.follow(leader, lake))
    }

    fn lead(&self, lake: &Lake) -> Result<LakeState> {
        let state = lake.state()?;
        lake.with_token(|token| {
            self.lines().for_each(|line| line.tell(&Note::Start { commit: state.commit, token: token.to_string() }));
            self.links.iter().flatten().try_for_each(|link| match self.hear(link)? {
                Note::Ready { has_token: true } => Ok(()),
                _ => Err(Error::usage(format!("{} does not see the lake that process 0 does", link.line.name))
                    .hint("A cluster's lake must be in an object store, or in a folder that all hosts share.")),
            })
        })?;
        Ok(state)
    }

    fn follow(&self, leader: &Link, lake: &Lake) -> Result<LakeState> {
        let Note::Start { commit, token } = self.hear(leader)? else {
            return Err(Error::new("process 0 spoke out of turn"));
        };
        if !lake.has_token(&token)? {
            // Only process 0 knows whether the token was still there, or whether it had given up and taken it back.
            leader.line.tell(&Note::Ready { has_token: false });
            return self.hear(leader).and(Err(Error::new("process 0 spoke out of turn")));
        }
        let state = if commit == 0 { LakeState::default() } else { lake.state_at(commit)? };
        leader.line.tell(&Note::Ready { has_token: true });
        Ok(state)
    }

    pub fn allocators(&mut self) -> Result<Vec<AllocatorBuilder>> {
        let (allocators, threads) = transport::allocators(&mut self.links, self.cluster.process, self.workers)?;
        self.timely_threads = Some(threads);
        let (processes, workers) = (self.links.len(), self.workers);
        tracing::info!(processes, workers_in_each = workers, "the cluster has formed");
        Ok(allocators)
    }

    /// Tells the others how the run has ended here, and returns how it has ended for all.
    ///
    /// `own` says whether this process has made the last commit. If not, and it has not failed, another has the news.
    pub fn leave(mut self, own: Result<bool>) -> Result<()> {
        let farewell = match (&own, self.first_ending()) {
            (Ok(true), _) | (_, Some(Ending::Done)) => Ending::Done,
            (Err(error), Some(heard)) if error.fault() == Fault::Outage => heard,
            (Err(error), _) => self.ending_for(error),
            (Ok(false), _) => loop {
                match self.first_ending() {
                    Some(heard) => break heard,
                    None => std::thread::park(),
                }
            },
        };
        self.lines().for_each(|line| line.say_farewell(&farewell));
        let verdict = self.links.iter_mut().flatten().filter_map(Link::wait).fold(farewell.clone(), Ending::max);
        match (verdict, own) {
            (Ending::Done, _) => Ok(()),
            (Ending::Failure { .. }, Err(error)) if error.fault() != Fault::Outage => Err(error),
            // What the others say of an outage is mostly an echo of it.
            (Ending::Outage(_), _) => farewell.into_result(),
            (verdict, _) => verdict.into_result(),
        }
    }

    fn ending_for(&self, error: &Error) -> Ending {
        let cause = if error.fault() == Fault::Outage { error.summary() } else { error.reason() };
        let reason = format!("{} has stopped: {cause}", self.cluster.name(self.cluster.process));
        let reason = reason.chars().take(REASON_CHARS_MAX).collect();
        match error.fault() {
            Fault::Outage => Ending::Outage(reason),
            fault => Ending::Failure { reason, is_usage: fault == Fault::Usage },
        }
    }
}
