//! Makes sure that each local input file is seen by the process that owns its name, since no other would read it.
//!
//! In a *round*, each process takes the others in the order of their numbers. The two tell each other of the new
//! files that are the other's to read, and answer with those that they can't find. There is a round before the
//! workers start, and then one every few seconds for as long as the links last.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tidewell_model::{Error, Fault, Result};
use tidewell_sources::{files, owner};

use super::link::{Line, Link, Note};
use super::mesh::STOPS_WITHIN;
use crate::connectors::ConnectorConfig;
use crate::{Control, Plan};

const ROUND_EVERY: Duration = Duration::from_secs(2);
/// A folder that is slow to list is listed less often, down to this.
const ROUND_EVERY_MAX: Duration = Duration::from_secs(60);
/// A shared folder may show a new file to one host before another.
const SHOWS_WITHIN: Duration = Duration::from_secs(10);

struct Inputs {
    plan: Plan,
    sources: Vec<files::Config>,
    /// By process, with `None` for this one.
    peers: Vec<Option<Peer>>,
    control: Arc<Control>,
    /// The files of the last listing, and since when their owners have missed them, if they do.
    told: BTreeMap<String, Option<Instant>>,
    listing_took: Duration,
}

struct Peer {
    line: Arc<Line>,
    names: Receiver<Option<String>>,
}

/// Runs the first round. Unless the run reads its input only `once`, a thread runs the others and can fail the run.
pub(super) fn watch(plan: &Plan, once: bool, links: &mut [Option<Link>], control: &Arc<Control>) -> Result<()> {
    let shared = plan.sources.iter().filter(|source| !source.spec.has_one_reader());
    let sources = Vec::from_iter(shared.filter_map(|source| match &source.connector {
        ConnectorConfig::Files(config) => Some(config.clone()),
        _ => None,
    }));
    if sources.is_empty() || links.len() == 1 {
        return Ok(());
    }
    let peer = |link: &mut Link| Some(Peer { line: link.line.clone(), names: link.files.take()? });
    let peers = links.iter_mut().map(|link| link.as_mut().and_then(peer)).collect();
    let (plan, control) = (plan.clone(), control.clone());
    let mut inputs = Inputs { plan, sources, peers, control, told: BTreeMap::new(), listing_took: Duration::ZERO };
    inputs.round(Duration::ZERO)?;
    if !once {
        std::thread::Builder::new().name("inputs".into()).spawn(move || inputs.follow())?;
    }
    Ok(())
}

impl Inputs {
    fn follow(mut self) {
        loop {
            std::thread::sleep((self.listing_took * 100).clamp(ROUND_EVERY, ROUND_EVERY_MAX));
            match self.round(SHOWS_WITHIN) {
                Ok(()) => {}
                Err(error) if error.fault() == Fault::Outage => return,
                Err(error) => return self.control.ok(Err(error)).unwrap_or(()),
            }
        }
    }

    /// Fails if an owner has missed a file for as long as `patience`.
    fn round(&mut self, patience: Duration) -> Result<()> {
        let (folder, started) = (&self.plan.folder, Instant::now());
        let names = self.sources.iter().flat_map(|config| files::local_names(config, folder, self.plan.lake_path()));
        let told = names.map(|name| (self.told.get(&name).copied().unwrap_or(Some(started)), name));
        self.told = told.map(|(missed_since, name)| (name, missed_since)).collect();
        self.listing_took = started.elapsed();
        let is_here = |name: &&String| folder.join(name).is_file();
        for (process, peer) in self.peers.iter().enumerate().filter_map(|(at, peer)| Some((at, peer.as_ref()?))) {
            let is_news =
                |name: &String, since: &Option<_>| since.is_some() && owner(name, self.peers.len()) == process;
            let news = Vec::from_iter(self.told.iter_mut().filter(|(name, since)| is_news(name, since)));
            let own = peer.trade(news.iter().map(|(name, _)| *name), &self.control)?;
            let missed = peer.trade(own.iter().filter(|name| !is_here(name)), &self.control)?;
            for (name, missed_since) in news {
                missed_since.take_if(|_| !missed.contains(name));
                // It may have been removed since it was listed.
                if missed_since.is_some_and(|since| since.elapsed() >= patience) && is_here(&name) {
                    return Err(Error::usage(format!("{} is to read {name}, and does not see it", peer.line.name))
                        .hint("Put the input in a folder that all hosts share, or in an object store."));
                }
            }
        }
        Ok(())
    }
}

impl Peer {
    /// Sends a list of names, and returns the one that the other process sends meanwhile.
    fn trade<'a>(&self, names: impl Iterator<Item = &'a String>, control: &Control) -> Result<BTreeSet<String>> {
        names.cloned().map(Some).chain([None]).for_each(|name| self.line.tell(&Note::File(name)));
        let mut heard = BTreeSet::new();
        loop {
            match self.names.recv_timeout(STOPS_WITHIN) {
                Ok(Some(name)) => _ = heard.insert(name),
                Ok(None) => return Ok(heard),
                Err(RecvTimeoutError::Timeout) if !control.is_stopping() && !control.has_failed() => {}
                // If a link has ended, the mesh knows why and says that instead.
                Err(_) => return Err(Error::new("it was asked to stop").blame(Fault::Outage)),
            }
        }
    }
}
