//! Forms a cluster from processes that start in any order.
//!
//! Each process calls those with lower numbers until they answer. Every handshake has a thread and a deadline of its
//! own, so a stray connection holds nothing up. A link that ends before the cluster is whole is made again.

use std::collections::BTreeSet;
use std::io;
use std::net::{Shutdown, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::{Arc, mpsc};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tidewell_model::{Context, Error, Result};

use super::link::{Link, SILENCE_MAX, describe};
use super::noise::{self, Kind, PAYLOAD_BYTES_MAX};
use super::{Cluster, Mesh};
use crate::{Control, Options, Plan};

const LOOK_EVERY: Duration = Duration::from_millis(10);
/// The pause between calls grows with the wait, up to this.
const CALL_EVERY_MAX: Duration = Duration::from_secs(1);
const CONNECT_WITHIN: Duration = Duration::from_secs(3);
const FIRST_WORD_AFTER: Duration = Duration::from_millis(500);
const REMIND_EVERY: Duration = Duration::from_secs(30);
/// With more callers than this in mid-handshake, the oldest is dropped.
const STRANGERS_MAX: usize = 64;

/// What a process says of itself, once the connection is encrypted.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Hello {
    version: String,
    config: [u8; 32],
    process: usize,
    processes: usize,
    once: bool,
    workers: usize,
}

impl Hello {
    /// What keeps this process and the `other` from working together.
    fn difference(&self, other: &Self) -> Option<String> {
        Some(if self.version != other.version {
            format!("it is version {}, and this is {}", other.version, self.version)
        } else if self.processes != other.processes {
            format!("its --cluster has {} addresses, and this one has {}", other.processes, self.processes)
        } else if self.config != other.config {
            "its config differs from this one, or a variable that the config reads does".to_string()
        } else if self.once != other.once {
            "only one of the two was started with --once".to_string()
        } else {
            return None;
        })
    }
}

/// Where a process waits for the others. It keeps its port from one cluster to the next.
pub(crate) struct Door {
    listener: TcpListener,
    greeter: Arc<Greeter>,
}

struct Greeter {
    cluster: Cluster,
    hello: Hello,
    control: Arc<Control>,
    owner: Thread,
}

/// How a handshake went.
enum Meeting {
    Linked(usize, Link),
    /// The other end knows the secret, and can't be worked with.
    Mismatch(Error),
    Failed(String),
}

/// What is known of one other process.
#[derive(Default)]
struct Peer {
    link: Option<Link>,
    is_being_called: bool,
    last_called: Option<Instant>,
    problem: Option<String>,
}

impl Door {
    /// The thread that opens the door must be the one that uses it, and its meshes.
    pub fn open(cluster: &Cluster, plan: &Plan, options: &Options, control: &Arc<Control>) -> Result<Self> {
        let (process, processes) = cluster.place();
        let address = &cluster.addresses[process];
        let listener =
            TcpListener::bind(address).context(|| format!("could not listen on {address}")).map_err(|error| {
                error.hint(format!("Address {process} in --cluster must be this host's, with a port that is free."))
            })?;
        listener.set_nonblocking(true)?;
        let (version, config) = (env!("CARGO_PKG_VERSION").to_string(), plan.fingerprint);
        let hello = Hello { version, config, process, processes, once: options.once, workers: options.workers };
        let greeter = Greeter { cluster: cluster.clone(), hello, control: control.clone(), owner: thread::current() };
        Ok(Self { listener, greeter: Arc::new(greeter) })
    }

    /// Waits until this process has a link to every other. `None` if the run is stopped first.
    pub fn join(&self) -> Result<Option<Mesh>> {
        let Greeter { cluster, hello, control, .. } = &*self.greeter;
        let mut peers: Vec<_> = cluster.addresses.iter().map(|_| Peer::default()).collect();
        let (met, meetings) = mpsc::channel();
        let (started, mut strangers, mut warned) = (Instant::now(), Vec::new(), BTreeSet::new());
        let (mut said, mut said_at) = (String::new(), started);
        while !control.is_stopping() {
            peers.iter_mut().for_each(|peer| drop(peer.link.take_if(|link| link.line.ending().is_some())));
            let Some(waiting) = awaited(cluster, &peers) else {
                let links = peers.into_iter().map(|peer| peer.link).collect();
                return Ok(Some(Mesh::new(cluster.clone(), links, hello.workers, control.clone())));
            };
            if said_at.elapsed() >= if waiting == said { REMIND_EVERY } else { FIRST_WORD_AFTER } {
                tracing::info!("{waiting}");
                (said, said_at) = (waiting.clone(), Instant::now());
            }
            control.report(|progress| progress.waiting = Some(waiting));

            let pause = (started.elapsed() / 8).clamp(LOOK_EVERY, CALL_EVERY_MAX);
            for (process, peer) in peers.iter_mut().enumerate().take(hello.process) {
                if peer.link.is_none()
                    && !peer.is_being_called
                    && peer.last_called.is_none_or(|at| at.elapsed() >= pause)
                {
                    peer.is_being_called = true;
                    let (greeter, met) = (self.greeter.clone(), met.clone());
                    thread::Builder::new().spawn(move || _ = met.send((Some(process), greeter.call(process))))?;
                }
            }
            self.answer(&mut strangers, &met)?;

            let Ok((called, meeting)) = meetings.recv_timeout(LOOK_EVERY) else { continue };
            if let Some(peer) = called.map(|process| &mut peers[process]) {
                (peer.is_being_called, peer.last_called, peer.problem) = (false, Some(Instant::now()), None);
            }
            match (meeting, called) {
                // The first of two that claim a number keeps it for as long as it lives.
                (Meeting::Linked(process, link), _) => _ = peers[process].link.get_or_insert(link),
                (Meeting::Mismatch(error), _) => return Err(error),
                (Meeting::Failed(problem), Some(process)) => peers[process].problem = Some(problem),
                (Meeting::Failed(problem), None) if warned.len() < STRANGERS_MAX && warned.insert(problem.clone()) => {
                    tracing::warn!("{problem}");
                }
                (Meeting::Failed(_), None) => {}
            }
        }
        Ok(None)
    }

    /// Starts a handshake with each caller. `strangers` are those that have yet to finish one, oldest first.
    fn answer(
        &self,
        strangers: &mut Vec<std::sync::Weak<TcpStream>>,
        met: &mpsc::Sender<(Option<usize>, Meeting)>,
    ) -> Result<()> {
        for (socket, from) in std::iter::from_fn(|| self.listener.accept().ok()).take(STRANGERS_MAX / 4) {
            strangers.retain(|stranger| stranger.strong_count() > 0);
            if strangers.len() >= STRANGERS_MAX {
                _ = strangers.remove(0).upgrade().map(|oldest| oldest.shutdown(Shutdown::Both));
            }
            let (socket, greeter, met) = (Arc::new(socket), self.greeter.clone(), met.clone());
            strangers.push(Arc::downgrade(&socket));
            thread::Builder::new().spawn(move || {
                let dropped = |error| format!("dropped a connection from {}: {}", from.ip(), describe(&error));
                _ = met.send((None, greeter.greet(&socket, None).map_err(dropped).unwrap_or_else(Meeting::Failed)));
            })?;
        }
        Ok(())
    }
}

/// Says which processes are missing, if any are.
fn awaited(cluster: &Cluster, peers: &[Peer]) -> Option<String> {
    let missing = peers.iter().enumerate().filter(|(process, peer)| *process != cluster.process && peer.link.is_none());
    let problem = |peer: &Peer| peer.problem.as_ref().map(|problem| format!(" ({problem})")).unwrap_or_default();
    let names: Vec<_> = missing.map(|(process, peer)| cluster.name(process) + &problem(peer)).collect();
    (!names.is_empty()).then(|| format!("waiting for {}", names.join(" and ")))
}

impl Greeter {
    fn call(&self, process: usize) -> Meeting {
        let socket = match connect(&self.cluster.addresses[process]) {
            Ok(socket) => socket,
            Err(error) => return Meeting::Failed(describe(&error)),
        };
        self.greet(&socket, Some(process)).unwrap_or_else(|error| {
            Meeting::Failed(match error.kind() {
                io::ErrorKind::UnexpectedEof => format!("it hung up: is its {} the same?", Cluster::SECRET_VARIABLE),
                _ => describe(&error),
            })
        })
    }

    /// `called` is the process that this one has called, if it is the caller.
    fn greet(&self, socket: &TcpStream, called: Option<usize>) -> io::Result<Meeting> {
        socket.set_nonblocking(false)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(SILENCE_MAX))?;
        let (mut sender, mut receiver) = noise::handshake(socket, &self.cluster.key, called.is_some())?;
        sender.send(Kind::Note, &serde_json::to_vec(&self.hello)?)?;
        let other: Hello = serde_json::from_slice(receiver.receive(&mut vec![0; PAYLOAD_BYTES_MAX])?.1)?;

        let callers = self.hello.process + 1..self.hello.processes;
        let is_in_place = called.map_or(callers.contains(&other.process), |called| called == other.process);
        let misplaced =
            || (!is_in_place).then(|| "its --process or its --cluster disagrees with this one's".to_string());
        if let Some(difference) = self.hello.difference(&other).or_else(misplaced) {
            let error =
                Error::usage(format!("process {} on {} can't join this one", other.process, socket.peer_addr()?.ip()));
            let hint = "Give all processes the same version, config and options, and each its own --process.";
            return Ok(Meeting::Mismatch(error.detail(difference).hint(hint)));
        }
        let (name, control, owner) = (self.cluster.name(other.process), self.control.clone(), self.owner.clone());
        let link = Link::start(name, other.workers, socket.try_clone()?, (sender, receiver), control, owner)?;
        Ok(Meeting::Linked(other.process, link))
    }
}

/// The name is looked up each time, since a host that returns may have a new address.
fn connect(address: &str) -> io::Result<TcpStream> {
    let mut connected = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in address.to_socket_addrs()? {
        connected = connected.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_WITHIN));
    }
    connected
}
