//! The TDS protocol, after Microsoft's specification MS-TDS: packets, and the loop that serves a connection.

mod cells;
mod login;
mod reply;
mod rpc;

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use bytes::{Buf, TryGetError};

pub use self::login::Tls;
pub use self::reply::Reply;
use super::error::{Result, unsupported};
use super::execute::Session;
use super::state::{Server, lock};
use super::value::from_utf16;

const SQL_BATCH: u8 = 0x01;
const RPC: u8 = 0x03;
const RESPONSE: u8 = 0x04;
const ATTENTION: u8 = 0x06;
const PRELOGIN: u8 = 0x12;
const HEADER_BYTES: usize = 8;

trait Stream: Read + Write {}
impl<S: Read + Write> Stream for S {}

/// Serves one client until it leaves.
pub fn serve(socket: TcpStream, server: &Arc<Server>, tls: &Tls) -> Result<()> {
    let id = server.new_id();
    socket.set_nodelay(true)?;
    lock(&server.sockets).insert(id, socket.try_clone()?);
    let outcome = converse(socket, id, server, tls);
    lock(&server.sockets).remove(&id);
    outcome
}

fn converse(socket: TcpStream, id: i64, server: &Arc<Server>, tls: &Tls) -> Result<()> {
    let mut stream = login::negotiate(socket, tls)?;
    let (mut session, packet_bytes) = login::log_in(&mut *stream, id, server)?;
    loop {
        let (kind, message) = read_message(&mut *stream)?;
        let mut reply = Reply::new(&mut stream, packet_bytes);
        match kind {
            // Each reply is sent whole before the next request is read, so there is nothing left to cancel.
            ATTENTION => reply.acknowledge_attention(),
            RPC => reply.in_procedure(),
            _ => {}
        }
        if kind != ATTENTION {
            session.request(&mut reply, |session, reply| dispatch(session, kind, &message, reply))?;
        }
        reply.finish()?;
    }
}

fn dispatch(session: &mut Session, kind: u8, mut message: &[u8], reply: &mut Reply) -> Result<()> {
    let headers_bytes = message.try_get_u32_le()? as usize;
    take(&mut message, headers_bytes.saturating_sub(4))?;
    match kind {
        SQL_BATCH => session.batch(&from_utf16(message), reply),
        RPC => {
            let (name, arguments) = rpc::decode(message)?;
            session.call(&name, arguments, reply)
        }
        _ => Err(unsupported(format!("requests of type {kind}"))),
    }
}

fn take<'a>(bytes: &mut &'a [u8], count: usize) -> Result<&'a [u8], TryGetError> {
    let available = bytes.len();
    bytes.split_off(..count).ok_or(TryGetError { requested: count, available })
}

/// Reads one packet onto the end of `body`. Returns its type, and whether it ends its message.
fn read_packet(stream: &mut (impl Read + ?Sized), body: &mut Vec<u8>) -> io::Result<(u8, bool)> {
    let mut header = [0; HEADER_BYTES];
    stream.read_exact(&mut header)?;
    let start = body.len();
    body.resize(start + usize::from(u16::from_be_bytes([header[2], header[3]])).saturating_sub(HEADER_BYTES), 0);
    stream.read_exact(&mut body[start..])?;
    Ok((header[0], header[1] & 1 == 1))
}

fn read_message(stream: &mut dyn Stream) -> io::Result<(u8, Vec<u8>)> {
    let mut body = Vec::new();
    loop {
        if let (kind, true) = read_packet(stream, &mut body)? {
            return Ok((kind, body));
        }
    }
}

fn write_packet(stream: &mut (impl Write + ?Sized), kind: u8, body: &[u8], last: bool) -> io::Result<()> {
    let [high, low] = ((body.len() + HEADER_BYTES) as u16).to_be_bytes();
    stream.write_all(&[&[kind, last.into(), high, low, 0, 0, 1, 0], body].concat())?;
    stream.flush()
}
