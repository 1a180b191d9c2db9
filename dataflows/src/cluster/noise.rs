//! An encrypted connection between two processes that know the same key.
//!
//! The handshake is Noise `NNpsk0`: it proves the key without sending it, and makes session keys that a later leak of
//! it does not give away. After it come frames: a kind, a length, and a sealed payload.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use snow::StatelessTransportState;

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const TAG_BYTES: usize = 16;
/// Both handshake messages are a public key and a tag.
const HANDSHAKE_BYTES: usize = 32 + TAG_BYTES;
const HEADER_BYTES: usize = 3;
pub(super) const PAYLOAD_BYTES_MAX: usize = u16::MAX as usize - TAG_BYTES;

pub(super) type Key = [u8; 32];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// Timely's bytes.
    Data,
    Heartbeat,
    /// JSON, from one process to the other.
    Note,
}

/// One direction of a connection. Frames are numbered, so none can be dropped, repeated or moved unnoticed.
struct Half {
    socket: TcpStream,
    keys: Arc<StatelessTransportState>,
    frames: u64,
    sealed: Vec<u8>,
}

pub(super) struct Sender(Half);
pub(super) struct Receiver(Half);

fn refused(_: snow::Error) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "what it sent was not sealed with this cluster's secret")
}

/// A recorded first message passes this, so the other end is proven only once a frame has come from it.
pub(super) fn handshake(mut socket: &TcpStream, key: &Key, is_caller: bool) -> io::Result<(Sender, Receiver)> {
    let builder = snow::Builder::new(PROTOCOL.parse().map_err(refused)?).psk(0, key).map_err(refused)?;
    let mut state = if is_caller { builder.build_initiator() } else { builder.build_responder() }.map_err(refused)?;
    let mut message = [0; HANDSHAKE_BYTES];
    while !state.is_handshake_finished() {
        if state.is_my_turn() {
            state.write_message(&[], &mut message).map_err(refused)?;
            socket.write_all(&message)?;
        } else {
            socket.read_exact(&mut message)?;
            state.read_message(&message, &mut []).map_err(refused)?;
        }
    }
    let keys = Arc::new(state.into_stateless_transport_mode().map_err(refused)?);
    let half = || {
        let sealed = vec![0; HEADER_BYTES + usize::from(u16::MAX)];
        socket.try_clone().map(|socket| Half { socket, keys: keys.clone(), frames: 0, sealed })
    };
    Ok((Sender(half()?), Receiver(half()?)))
}

impl Sender {
    /// Returns how many bytes went on the wire.
    pub fn send(&mut self, kind: Kind, payload: &[u8]) -> io::Result<usize> {
        let Half { socket, keys, frames, sealed } = &mut self.0;
        let (header, body) = sealed.split_at_mut(HEADER_BYTES);
        header[0] = kind as u8;
        let length = keys.write_message_with_additional_data(*frames, &header[..1], payload, body);
        let length = length.map_err(|error| io::Error::other(error.to_string()))?;
        header[1..].copy_from_slice(&(length as u16).to_be_bytes());
        *frames += 1;
        socket.write_all(&sealed[..HEADER_BYTES + length]).map(|()| HEADER_BYTES + length)
    }
}

impl Receiver {
    /// Reads the next frame. Its payload goes in `buffer`, which has room for [`PAYLOAD_BYTES_MAX`].
    pub fn receive<'a>(&mut self, buffer: &'a mut [u8]) -> io::Result<(Kind, &'a [u8])> {
        let Half { socket, keys, frames, sealed } = &mut self.0;
        let mut header = [0; HEADER_BYTES];
        socket.read_exact(&mut header)?;
        let body = &mut sealed[..usize::from(u16::from_be_bytes([header[1], header[2]]))];
        socket.read_exact(body)?;
        let length = keys.read_message_with_additional_data(*frames, &header[..1], body, buffer).map_err(refused)?;
        *frames += 1;
        let kind = [Kind::Data, Kind::Heartbeat, Kind::Note].get(usize::from(header[0])).copied();
        Ok((kind.ok_or(ErrorKind::InvalidData)?, &buffer[..length]))
    }
}
