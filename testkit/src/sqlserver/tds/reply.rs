//! The token stream that answers a request.

use std::io::Write;
use std::net::SocketAddr;

use bytes::BufMut;

use super::{HEADER_BYTES, RESPONSE, cells, write_packet};
use crate::sqlserver::error::Result;
use crate::sqlserver::state::Column;
use crate::sqlserver::value::utf16;

const RETURN_STATUS: u8 = 0x79;
const COLUMN_METADATA: u8 = 0x81;
const ERROR: u8 = 0xaa;
const LOGIN_ACK: u8 = 0xad;
const FEATURE_ACK: u8 = 0xae;
const ROW: u8 = 0xd1;
const ENVIRONMENT_CHANGE: u8 = 0xe3;
const DONE: u8 = 0xfd;
const DONE_PROCEDURE: u8 = 0xfe;
const DONE_IN_PROCEDURE: u8 = 0xff;

const STATUS_MORE: u16 = 0x01;
const STATUS_ERROR: u16 = 0x02;
const STATUS_COUNT: u16 = 0x10;
const STATUS_ATTENTION: u16 = 0x20;

pub struct Reply<'a> {
    stream: &'a mut dyn Write,
    body_bytes: usize,
    buffer: Vec<u8>,
    in_procedure: bool,
    /// The last statement's status and row count, held back until it is known whether more follows.
    done: Option<(u16, u64)>,
}

impl<'a> Reply<'a> {
    pub fn new(stream: &'a mut dyn Write, packet_bytes: usize) -> Self {
        Self { stream, body_bytes: packet_bytes - HEADER_BYTES, buffer: Vec::new(), in_procedure: false, done: None }
    }

    pub(super) fn in_procedure(&mut self) {
        self.in_procedure = true;
    }

    pub(super) fn acknowledge_attention(&mut self) {
        self.done = Some((STATUS_ATTENTION, 0));
    }

    pub fn columns(&mut self, columns: &[Column]) {
        self.token(COLUMN_METADATA).put_u16_le(columns.len() as u16);
        for column in columns {
            // No user type, and the flag for "nullable".
            self.buffer.extend([0, 0, 0, 0, 1, 0]);
            cells::put_type(&mut self.buffer, column.ty);
            self.buffer.extend(short_text(&column.name));
        }
    }

    pub fn row(&mut self, columns: &[Column], row: &rusqlite::Row) -> Result<()> {
        self.token(ROW);
        for (index, column) in columns.iter().enumerate() {
            cells::put_value(&mut self.buffer, column.ty, row.get_ref(index)?);
        }
        self.send_full_packets()
    }

    pub fn done(&mut self, rows: u64) {
        self.release_done();
        self.done = Some((STATUS_COUNT, rows));
    }

    pub fn error(&mut self, number: u32, message: &str) {
        let message: String = message.chars().take(2000).collect();
        let (state_and_class, line) = ([1, 16], 1u32.to_le_bytes());
        let origin = [short_text("standin"), short_text("")].concat();
        self.sized(ERROR, &[&number.to_le_bytes(), &state_and_class, &long_text(&message), &origin, &line]);
        self.done = Some((STATUS_ERROR, 0));
    }

    pub fn database_changed(&mut self, name: &str) {
        self.sized(ENVIRONMENT_CHANGE, &[&[1], &short_text(name), &short_text("master")]);
    }

    pub fn transaction_began(&mut self, id: i64) {
        self.sized(ENVIRONMENT_CHANGE, &[&[8, 8], &id.to_le_bytes(), &[0]]);
    }

    pub fn transaction_ended(&mut self, id: i64, committed: bool) {
        self.sized(ENVIRONMENT_CHANGE, &[&[if committed { 9 } else { 10 }, 0, 8], &id.to_le_bytes()]);
    }

    pub(super) fn logged_in(&mut self, database: &str, packet_bytes: usize, by_token: bool, route: Option<SocketAddr>) {
        self.database_changed(database);
        self.sized(ENVIRONMENT_CHANGE, &[&[7, 5], &cells::COLLATION, &[0]]);
        self.sized(LOGIN_ACK, &[&[1, 0x74, 0, 0, 4], &short_text("Microsoft SQL Server"), &[16, 0, 0x10, 0]]);
        self.sized(ENVIRONMENT_CHANGE, &[&[4], &short_text(&packet_bytes.to_string()), &short_text("4096")]);
        if by_token {
            self.token(FEATURE_ACK).extend([2, 0, 0, 0, 0, 0xff]);
        }
        if let Some(target) = route {
            let route = [&[0], &target.port().to_le_bytes()[..], &long_text(&target.ip().to_string())].concat();
            self.sized(ENVIRONMENT_CHANGE, &[&[20], &(route.len() as u16).to_le_bytes(), &route, &[0, 0]]);
        }
    }

    /// Sends what there is, without ending the reply.
    pub fn flush(&mut self) -> Result<()> {
        self.send_full_packets()?;
        Ok(write_packet(self.stream, RESPONSE, &std::mem::take(&mut self.buffer), false)?)
    }

    pub(super) fn finish(mut self) -> Result<()> {
        let (status, rows) = self.done.unwrap_or_default();
        if self.in_procedure {
            self.token(RETURN_STATUS).put_u32_le(0);
            self.put_done(DONE_PROCEDURE, status & STATUS_ERROR, 0);
        } else {
            self.put_done(DONE, status, rows);
        }
        self.send_full_packets()?;
        Ok(write_packet(self.stream, RESPONSE, &self.buffer, true)?)
    }

    fn token(&mut self, token: u8) -> &mut Vec<u8> {
        self.release_done();
        self.buffer.push(token);
        &mut self.buffer
    }

    /// Writes a token that starts with its length.
    fn sized(&mut self, token: u8, parts: &[&[u8]]) {
        let body = parts.concat();
        self.token(token).put_u16_le(body.len() as u16);
        self.buffer.extend(body);
    }

    fn release_done(&mut self) {
        if let Some((status, rows)) = self.done.take() {
            self.put_done(if self.in_procedure { DONE_IN_PROCEDURE } else { DONE }, status | STATUS_MORE, rows);
        }
    }

    fn put_done(&mut self, token: u8, status: u16, rows: u64) {
        self.buffer.push(token);
        self.buffer.put_u16_le(status);
        self.buffer.put_u16_le(0);
        self.buffer.put_u64_le(rows);
    }

    /// Leaves at least one byte, for the packet that ends the reply.
    fn send_full_packets(&mut self) -> Result<()> {
        let full = self.buffer.len().saturating_sub(1) / self.body_bytes * self.body_bytes;
        for body in self.buffer[..full].chunks(self.body_bytes) {
            write_packet(self.stream, RESPONSE, body, false)?;
        }
        self.buffer.drain(..full);
        Ok(())
    }
}

/// Text after a one-byte count of its characters.
pub(super) fn short_text(text: &str) -> Vec<u8> {
    let bytes = utf16(text);
    [&[(bytes.len() / 2) as u8], &bytes[..]].concat()
}

/// Text after a two-byte count of its characters.
pub(super) fn long_text(text: &str) -> Vec<u8> {
    let bytes = utf16(text);
    [&((bytes.len() / 2) as u16).to_le_bytes(), &bytes[..]].concat()
}
