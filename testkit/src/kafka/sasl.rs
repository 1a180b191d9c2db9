//! The server's side of SASL PLAIN, SCRAM-SHA-256 and OAUTHBEARER, which the mock cluster lacks.

use std::io;
use std::num::NonZero;

use aws_lc_rs::{digest, hmac, pbkdf2};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

pub const USER: &str = "reader";
pub const PASSWORD: &str = "correct-horse";
pub const TOKEN: &str = "a.good.token";

const HANDSHAKE: u8 = 17;
const API_VERSIONS: u8 = 18;
const AUTHENTICATE: u8 = 36;
const AUTHENTICATION_FAILED: u8 = 58;
const SALT: &[u8] = b"salt";
const ITERATIONS: u32 = 4096;

#[derive(Default)]
pub(super) struct Login {
    is_done: bool,
    /// SCRAM's first two messages.
    exchanged: String,
}

impl Login {
    pub fn answer(&mut self, request: &[u8], forward: impl FnOnce() -> io::Result<Vec<u8>>) -> io::Result<Vec<u8>> {
        let (correlation, body) = (&request[4..8], &request[10 + usize::from(request[9])..]);
        match request[1] {
            API_VERSIONS => forward().map(with_sasl),
            HANDSHAKE => Ok([correlation, &[0; 6]].concat()),
            AUTHENTICATE => Ok(match self.step(&String::from_utf8_lossy(&body[4..])) {
                Some(reply) => {
                    [correlation, &[0, 0, 255, 255], &(reply.len() as u32).to_be_bytes(), reply.as_bytes()].concat()
                }
                None => [correlation, &[0, AUTHENTICATION_FAILED, 0, 11], b"wrong login", &[0; 4]].concat(),
            }),
            _ if self.is_done => forward(),
            _ => Err(io::ErrorKind::PermissionDenied.into()),
        }
    }

    /// The reply to a client's message, unless that is refused.
    fn step(&mut self, said: &str) -> Option<String> {
        if let Some(nonce) = said.strip_prefix(&format!("n,,n={USER},r=")) {
            let reply = format!("r={nonce}server,s={},i={ITERATIONS}", BASE64_STANDARD.encode(SALT));
            self.exchanged = format!("{},{reply}", &said[3..]);
            return Some(reply);
        }
        let reply = match said.split_once(",p=") {
            Some((last, proof)) => scram(&format!("{},{last}", self.exchanged), proof)?,
            None if said == format!("\0{USER}\0{PASSWORD}") || said.contains(&format!("auth=Bearer {TOKEN}\x01")) => {
                String::new()
            }
            None => return None,
        };
        self.is_done = true;
        Some(reply)
    }
}

/// The server's signature, if the client's `proof` is right (RFC 5802).
fn scram(exchanged: &str, proof: &str) -> Option<String> {
    let sign = |key: &[u8], text: &str| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes());
    let mut salted = [0; 32];
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, NonZero::new(ITERATIONS)?, SALT, PASSWORD.as_bytes(), &mut salted);
    let client_key = sign(&salted, "Client Key");
    let signature = sign(digest::digest(&digest::SHA256, client_key.as_ref()).as_ref(), exchanged);
    let wanted: Vec<_> = client_key.as_ref().iter().zip(signature.as_ref()).map(|(a, b)| a ^ b).collect();
    let own = sign(sign(&salted, "Server Key").as_ref(), exchanged);
    (BASE64_STANDARD.encode(wanted) == proof).then(|| format!("v={}", BASE64_STANDARD.encode(own)))
}

/// Adds the two requests of SASL to the mock's list of those that it takes.
fn with_sasl(mut versions: Vec<u8>) -> Vec<u8> {
    if versions[4..6] == [0, 0] {
        versions[9] += 2;
        versions.splice(10..10, [0, HANDSHAKE, 0, 0, 0, 1, 0, AUTHENTICATE, 0, 0, 0, 0]);
    }
    versions
}
