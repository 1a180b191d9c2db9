//! Clusters and servers on loopback.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use super::{Project, Running, eventually};

pub const SECRET: &str = "correct horse battery staple";

/// A free address. Its port is below those that the system hands out, so it stays free between two processes' use.
pub fn free_address() -> String {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let port = || 20_000 + (std::process::id() % 1000 * 131 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 12_000;
    std::iter::repeat_with(|| format!("127.0.0.1:{}", port()))
        .find(|address| TcpListener::bind(address).is_ok())
        .unwrap()
}

/// The addresses of a cluster that runs a project's pipeline.
#[derive(Clone)]
pub struct Cluster<'a> {
    pub project: &'a Project,
    pub addresses: Vec<String>,
}

impl<'a> Cluster<'a> {
    pub fn of(project: &'a Project, processes: usize) -> Self {
        Self { project, addresses: (0..processes).map(|_| free_address()).collect() }
    }

    pub fn command(&self, process: usize, arguments: &[&str]) -> Command {
        let mut command = self.project.binary(&["run", "pipeline.toml", "--cluster", &self.addresses.join(",")]);
        command.args(["--process", &process.to_string()]).args(arguments).env("TIDEWELL_CLUSTER_SECRET", SECRET);
        command
    }

    pub fn start(&self, process: usize, arguments: &[&str]) -> Running {
        self.project.spawn(&mut self.command(process, arguments))
    }

    pub fn start_all(&self, arguments: &[&str]) -> Vec<Running> {
        (0..self.addresses.len()).map(|process| self.start(process, arguments)).collect()
    }

    /// Runs all processes with `--once`, and returns what each has printed.
    #[track_caller]
    pub fn once(&self, workers: usize) -> Vec<String> {
        self.start_all(&["--once", "--workers", &workers.to_string()]).into_iter().map(Running::succeeds).collect()
    }
}

impl Running {
    #[track_caller]
    pub fn says(&self, words: &str) {
        eventually(&format!("it says {words:?}"), || self.log().contains(words));
    }

    /// Waits for it to end well, and returns all that it printed.
    #[track_caller]
    pub fn succeeds(self) -> String {
        let ended = self.wait();
        assert_eq!(ended.code, Some(0), "{}", ended.stderr);
        ended.stderr
    }
}

/// The status and the body, or `None` if nothing answers.
pub fn http_get(address: &str, path: &str) -> Option<(u16, String)> {
    let (mut socket, mut reply) = (TcpStream::connect(address).ok()?, String::new());
    socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).ok()?;
    socket.read_to_string(&mut reply).ok()?;
    Some((reply.split(' ').nth(1)?.parse().ok()?, reply.split_once("\r\n\r\n")?.1.to_string()))
}
