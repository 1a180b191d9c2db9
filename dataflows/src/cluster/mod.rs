//! Runs one pipeline on several processes.
//!
//! 1. Every process connects to every other (`join`). Each connection proves the secret (`noise`), and then checks
//!    that both ends have the same version and config.
//! 2. Each input file must be seen by its owner (`inputs`). Process 0 recovers the lake and names the commit to start
//!    from. The others show that they see the same lake.
//! 3. Timely runs over the connections (`transport`), which carry heartbeats too (`link`).
//! 4. When the run ends or fails in any process, that one tells the others why, and all reach one verdict (`mesh`).
//!    After an outage they go back to step 1. Nothing but the lake is carried over.

mod inputs;
mod join;
mod link;
mod mesh;
mod noise;
mod transport;

use std::fmt;

use sha2::{Digest, Sha256};
use tidewell_model::{Error, Result};

pub(crate) use self::join::Door;
pub(crate) use self::mesh::Mesh;

/// Whoever overhears a handshake can try secrets against it at leisure.
const SECRET_BYTES_MIN: usize = 16;

/// This process's place in a cluster.
#[derive(Clone)]
pub struct Cluster {
    addresses: Vec<String>,
    process: usize,
    key: noise::Key,
}

impl Cluster {
    /// The environment variable that the command line takes the secret from.
    pub const SECRET_VARIABLE: &str = "TIDEWELL_CLUSTER_SECRET";

    /// `addresses` has each process's `HOST:PORT`, and this one is number `process` among them.
    pub fn new(addresses: Vec<String>, process: usize, secret: &[u8]) -> Result<Self> {
        for (index, address) in addresses.iter().enumerate() {
            let port =
                address.rsplit_once(':').filter(|(host, _)| !host.is_empty()).map(|(_, port)| port.parse::<u16>());
            if !matches!(port, Some(Ok(1..))) {
                return Err(Error::usage(format!("the cluster address {address:?} is not HOST:PORT")));
            }
            if addresses[..index].contains(address) {
                return Err(Error::usage(format!("the cluster has the address {address} twice")));
            }
        }
        if process >= addresses.len() {
            return Err(Error::usage(format!("there is no process {process} among {} addresses", addresses.len()))
                .hint("Processes are numbered from 0, in the order of --cluster."));
        }
        if secret.is_empty() {
            return Err(Error::usage(format!("a cluster needs a secret in {}", Self::SECRET_VARIABLE))
                .hint("Give every process the same one, such as the output of `openssl rand -hex 32`."));
        }
        if secret.len() < SECRET_BYTES_MIN {
            tracing::warn!("the cluster's secret could be guessed: use {SECRET_BYTES_MIN} random characters or more");
        }
        let key = Sha256::new().chain_update("tidewell cluster secret\0").chain_update(secret).finalize().into();
        Ok(Self { addresses, process, key })
    }

    /// This process's number, and how many there are.
    pub fn place(&self) -> (usize, usize) {
        (self.process, self.addresses.len())
    }

    fn name(&self, process: usize) -> String {
        format!("process {process} at {}", self.addresses[process])
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name(self.process))
    }
}
