//! Timely's cluster transport, over links.
//!
//! Timely panics when a socket fails or ends within a message. So it is handed only whole messages, and whatever ends
//! a link, it is shown an orderly goodbye. That advances no frontier: the run learns of the loss from the link.

use std::io::{self, Cursor, Read, Write};
use std::net::Shutdown;
use std::sync::{Arc, Mutex, mpsc};

use timely::communication::allocator::zero_copy::initialize::{CommsGuard, initialize_networking_from_sockets};
use timely::communication::allocator::zero_copy::stream::Stream;
use timely::communication::allocator::{AllocatorBuilder, ProcessBuilder};
use timely::communication::networking::MessageHeader;

use super::link::{Line, Link};
use super::noise::{Kind, PAYLOAD_BYTES_MAX};
use crate::control::lock;

/// Timely's last message is a header with no body.
const GOODBYE: MessageHeader =
    MessageHeader { channel: 0, source: 0, target_lower: 0, target_upper: 0, length: 0, seqno: 0 };

/// An allocator for each of this process's `workers`. `links` has `None` in the place of this process.
pub(super) fn allocators(
    links: &mut [Option<Link>],
    process: usize,
    workers: usize,
) -> io::Result<(Vec<AllocatorBuilder>, CommsGuard)> {
    let socket = |link: &mut Link| {
        let outlet = Outlet { inbox: link.inbox.take(), unread: Cursor::default() };
        Socket { line: link.line.clone(), outlet: Arc::new(Mutex::new(outlet)) }
    };
    let sockets = links.iter_mut().map(|link| link.as_mut().map(socket)).collect();
    let hooks = timely::communication::Hooks::default();
    // Typed channels, so that workers of one process still share batches.
    let local = ProcessBuilder::new_typed_vector(workers, hooks.refill.clone(), None);
    let (builders, threads) = initialize_networking_from_sockets(local, sockets, process, workers, hooks)?;
    Ok((builders.into_iter().map(AllocatorBuilder::Tcp).collect(), threads))
}

/// Gathers a link's bytes into whole messages. Timely's back-pressure bounds how many can come.
pub(super) struct Inlet {
    partial: Vec<u8>,
    inbox: mpsc::Sender<Vec<u8>>,
}

impl Inlet {
    pub fn new() -> (Self, mpsc::Receiver<Vec<u8>>) {
        let (inbox, receiver) = mpsc::channel();
        (Self { partial: Vec::new(), inbox }, receiver)
    }

    pub fn add(&mut self, bytes: &[u8]) {
        self.partial.extend_from_slice(bytes);
        let mut whole = 0;
        while let Some(header) = MessageHeader::try_read(&self.partial[whole..]).filter(|header| *header != GOODBYE) {
            whole += header.required_bytes();
        }
        if whole > 0 {
            let rest = self.partial.split_off(whole);
            _ = self.inbox.send(std::mem::replace(&mut self.partial, rest));
        }
    }
}

struct Outlet {
    /// `None` once the link has ended.
    inbox: Option<mpsc::Receiver<Vec<u8>>>,
    unread: Cursor<Vec<u8>>,
}

impl Read for Outlet {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.position() == self.unread.get_ref().len() as u64
            && let Some(inbox) = &self.inbox
        {
            self.unread = Cursor::new(inbox.recv().unwrap_or_default());
            if self.unread.get_ref().is_empty() {
                self.inbox = None;
                GOODBYE.write_to(self.unread.get_mut())?;
            }
        }
        self.unread.read(buffer)
    }
}

#[derive(Clone)]
struct Socket {
    line: Arc<Line>,
    outlet: Arc<Mutex<Outlet>>,
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        lock(&self.outlet).read(buffer)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        bytes.chunks(PAYLOAD_BYTES_MAX).for_each(|payload| self.line.send(Kind::Data, payload));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream for Socket {
    fn try_clone(&self) -> io::Result<Self> {
        Ok(self.clone())
    }

    fn set_nonblocking(&self, _: bool) -> io::Result<()> {
        Ok(())
    }

    /// The link outlives timely, for the farewell.
    fn shutdown(&self, _: Shutdown) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(body: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        MessageHeader { length: body.len(), ..GOODBYE }.write_to(&mut bytes).unwrap();
        [&bytes, body].concat()
    }

    #[test]
    fn wherever_a_link_breaks_timely_reads_whole_messages_and_one_goodbye() {
        let messages = [message(b"first"), message(b"the second"), message(b"")];
        let sent = messages.concat();
        for broken_at in 0..=sent.len() {
            let (mut inlet, inbox) = Inlet::new();
            sent[..broken_at].chunks(7).for_each(|bytes| inlet.add(bytes));
            drop(inlet);
            let mut read = Vec::new();
            Outlet { inbox: Some(inbox), unread: Cursor::default() }.read_to_end(&mut read).unwrap();
            let whole = (1..=2).filter(|count| messages[..*count].concat().len() <= broken_at).count();
            assert_eq!(read, [messages[..whole].concat(), message(b"")].concat(), "broken at {broken_at}");
        }
    }
}
