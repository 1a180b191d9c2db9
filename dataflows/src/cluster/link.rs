//! A live connection to another process. One thread receives all that comes, and another sends heartbeats.
//!
//! Neither ever waits for a worker or for the lake, so silence means that the process or the network is gone.

use std::io::{self, ErrorKind};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tidewell_model::{Error, Fault, Result};

use super::noise::{self, Kind, PAYLOAD_BYTES_MAX};
use super::transport::Inlet;
use crate::Control;
use crate::control::lock;

const HEARTBEAT_EVERY: Duration = Duration::from_secs(1);
/// A process that says nothing for this long is taken for dead.
pub(super) const SILENCE_MAX: Duration = Duration::from_secs(7);

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Note {
    /// From process 0: the commit to start from, and a file that it has just put in the lake.
    Start { commit: u64, token: String },
    /// The answer to that.
    Ready { has_token: bool },
    /// A name in a list of input files, or the end of the list.
    File(Option<String>),
    /// The last frame.
    Farewell(Ending),
}

/// Why a process has left the cluster. Of several, the greatest counts.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Ending {
    /// The cluster should form again.
    Outage(String),
    /// Trying again would fail again.
    Failure { reason: String, is_usage: bool },
    /// The last commit is made.
    Done,
}

impl Ending {
    pub fn into_result(self) -> Result<()> {
        match self {
            Self::Outage(reason) => Err(Error::new(reason).blame(Fault::Outage)),
            Self::Failure { reason, is_usage: true } => Err(Error::usage(reason)),
            Self::Failure { reason, is_usage: false } => Err(Error::new(reason)),
            Self::Done => Ok(()),
        }
    }
}

pub(super) struct Link {
    pub line: Arc<Line>,
    /// How many workers the other process offers.
    pub workers: usize,
    pub notes: mpsc::Receiver<Note>,
    /// What comes as [`Note::File`], until the watch over inputs takes this.
    pub files: Option<mpsc::Receiver<Option<String>>>,
    /// Timely's messages, until timely takes this.
    pub inbox: Option<mpsc::Receiver<Vec<u8>>>,
    receiving: Option<JoinHandle<()>>,
}

/// What a link's threads have in common.
pub(super) struct Line {
    pub name: String,
    socket: TcpStream,
    /// `None` after the farewell.
    sender: Mutex<Option<noise::Sender>>,
    status: Mutex<Status>,
    control: Arc<Control>,
    /// Woken for each note, and at the end.
    owner: Thread,
}

struct Status {
    ending: Option<Ending>,
    /// Whether the end of the link ends the run.
    is_vital: bool,
    last_sent: Instant,
}

impl Link {
    pub fn start(
        name: String,
        workers: usize,
        socket: TcpStream,
        (sender, receiver): (noise::Sender, noise::Receiver),
        control: Arc<Control>,
        owner: Thread,
    ) -> io::Result<Self> {
        socket.set_read_timeout(Some(SILENCE_MAX))?;
        socket.set_write_timeout(Some(SILENCE_MAX))?;
        let status = Mutex::new(Status { ending: None, is_vital: false, last_sent: Instant::now() });
        let line = Arc::new(Line { name, socket, sender: Mutex::new(Some(sender)), status, control, owner });
        let ((to_notes, notes), (to_files, files), (inlet, inbox)) = (mpsc::channel(), mpsc::channel(), Inlet::new());
        let (beating, listening) = (line.clone(), line.clone());
        thread::Builder::new().name("heartbeat".into()).spawn(move || {
            while beating.ending().is_none() {
                beating.send(Kind::Heartbeat, &[]);
                thread::sleep(HEARTBEAT_EVERY);
            }
        })?;
        let receiving = thread::Builder::new().name("receive".into()).spawn(move || {
            match listening.receive_all(receiver, inlet, &to_notes, &to_files) {
                Ok(farewell) => listening.end(farewell),
                Err(error) => listening.lose(&error),
            }
        })?;
        Ok(Self { line, workers, notes, files: Some(files), inbox: Some(inbox), receiving: Some(receiving) })
    }

    /// Waits for the other process's farewell, or for its silence.
    pub fn wait(&mut self) -> Option<Ending> {
        _ = self.receiving.take().map(JoinHandle::join);
        self.line.ending()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.line.set_vital(false);
        _ = self.line.socket.shutdown(Shutdown::Both);
        self.wait();
    }
}

impl Line {
    fn receive_all(
        &self,
        mut from: noise::Receiver,
        mut inlet: Inlet,
        notes: &mpsc::Sender<Note>,
        files: &mpsc::Sender<Option<String>>,
    ) -> io::Result<Ending> {
        let mut buffer = vec![0; PAYLOAD_BYTES_MAX];
        loop {
            match from.receive(&mut buffer)? {
                (Kind::Heartbeat, _) => {}
                (Kind::Data, bytes) => inlet.add(bytes),
                (Kind::Note, json) => match serde_json::from_slice(json)? {
                    Note::Farewell(ending) => return Ok(ending),
                    Note::File(name) => _ = files.send(name),
                    note => _ = notes.send(note).inspect(|()| self.owner.unpark()),
                },
            }
        }
    }

    /// A failure to send is not reported here: the receiving thread meets it too, after any farewell that came first.
    pub fn send(&self, kind: Kind, payload: &[u8]) {
        self.notice_pause();
        let mut sender = lock(&self.sender);
        match sender.as_mut().map(|sender| sender.send(kind, payload)) {
            Some(Ok(bytes)) => _ = self.control.bytes_sent.fetch_add(bytes as u64, Ordering::Relaxed),
            _ => *sender = None,
        }
    }

    pub fn tell(&self, note: &Note) {
        self.send(Kind::Note, &serde_json::to_vec(note).expect("a note is plain data"));
    }

    pub fn say_farewell(&self, ending: &Ending) {
        self.tell(&Note::Farewell(ending.clone()));
        // Bytes that came after it would be left unread, and reset the connection.
        *lock(&self.sender) = None;
    }

    /// A process that wakes from a long pause has been given up, though it has yet to read that.
    pub fn notice_pause(&self) {
        let now = Instant::now();
        let mut status = lock(&self.status);
        let paused = now.saturating_duration_since(status.last_sent);
        status.last_sent = now;
        if paused > SILENCE_MAX {
            let reason = format!("lost {}: nothing could be sent to it for {} s", self.name, paused.as_secs());
            self.record(&mut status, Ending::Outage(reason));
        }
    }

    fn lose(&self, error: &io::Error) {
        self.end(Ending::Outage(format!("lost {}: {}", self.name, describe(error))));
        // This frees a sender that is blocked.
        _ = self.socket.shutdown(Shutdown::Both);
    }

    fn end(&self, ending: Ending) {
        self.record(&mut lock(&self.status), ending);
    }

    fn record(&self, status: &mut Status, ending: Ending) {
        status.ending = status.ending.take().max(Some(ending));
        self.raise(status);
        self.owner.unpark();
    }

    pub fn ending(&self) -> Option<Ending> {
        lock(&self.status).ending.clone()
    }

    pub fn set_vital(&self, is_vital: bool) {
        let mut status = lock(&self.status);
        status.is_vital = is_vital;
        self.raise(&status);
    }

    fn raise(&self, status: &Status) {
        if status.is_vital && status.ending.is_some() {
            self.control.halt();
        }
    }
}

/// What a failure on a connection says of its other end.
pub(super) fn describe(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => "it does not answer".to_string(),
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => "it closed the connection".to_string(),
        ErrorKind::ConnectionRefused => "nothing is listening there".to_string(),
        _ => error.to_string(),
    }
}
