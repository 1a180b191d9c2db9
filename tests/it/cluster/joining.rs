//! Who may join, and what crosses the wire.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use super::Bank;
use crate::support::messages::{jsonl, mssql, row};
use crate::support::network::{Cluster, SECRET};
use crate::support::{Ended, Project, Running, files_config, read};

const ONCE: [&str; 3] = ["--once", "--workers", "1"];

fn small_bank() -> Bank {
    let bank = Bank::new(8, 50);
    bank.deliver(0, 1);
    bank
}

#[test]
fn a_cluster_that_is_misdescribed_does_not_start() {
    let bank = small_bank();
    let cluster = Cluster::of(&bank.project, 2);
    let refuses = |command: &mut _, words| Ended::of(command).fails(2, &[words]);
    refuses(cluster.command(0, &[]).env_remove("TIDEWELL_CLUSTER_SECRET"), "TIDEWELL_CLUSTER_SECRET");
    refuses(cluster.command(1, &[]).env("TIDEWELL_CLUSTER_SECRET", ""), "TIDEWELL_CLUSTER_SECRET");
    let run = |arguments: &[&str]| bank.project.command("run", arguments);
    run(&["--cluster", "127.0.0.1:1,127.0.0.1:2"]).fails(2, &["--process"]);
    run(&["--cluster", "127.0.0.1:1,127.0.0.1:2", "--process", "2"]).fails(2, &["no process 2"]);
    run(&["--cluster", "127.0.0.1:1,127.0.0.1", "--process", "0"]).fails(2, &["not HOST:PORT"]);
    run(&["--cluster", "127.0.0.1:1,127.0.0.1:1", "--process", "0"]).fails(2, &["twice"]);
    let _taken = TcpListener::bind(&cluster.addresses[0]).unwrap();
    Ended::of(&mut cluster.command(0, &[])).fails(1, &["could not listen on"]);
    assert!(!bank.project.path("lake").exists());
}

#[test]
fn processes_start_in_any_order_and_with_any_number_of_workers() {
    let bank = small_bank();
    let cluster = Cluster::of(&bank.project, 3);
    let last = cluster.start(2, &["--once", "--workers", "3"]);
    last.says(&format!("waiting for process 0 at {}", cluster.addresses[0]));
    let first = cluster.start(0, &["--once", "--workers", "2"]);
    first.says("waiting for process 1");
    for process in [cluster.start(1, &["--once", "--workers", "4"]), first, last] {
        assert!(process.succeeds().contains("workers_in_each=2"));
    }
    bank.assert_right();
}

#[test]
fn stray_connections_and_a_wrong_secret_harm_nothing() {
    let bank = small_bank();
    let cluster = Cluster::of(&bank.project, 2);
    let first = cluster.start(0, &ONCE);
    first.says("waiting for process 1");
    let stray = |bytes: &[u8]| {
        let mut socket = TcpStream::connect(&cluster.addresses[0]).unwrap();
        socket.write_all(bytes).unwrap();
        socket
    };
    let _open = [stray(b""), stray(&1u64.to_be_bytes()), stray(b"GET / HTTP/1.1\r\n\r\n"), stray(&[0xFF; 4096])];
    first.says("dropped a connection from 127.0.0.1");

    let mistaken = bank.project.spawn(cluster.command(1, &ONCE).env("TIDEWELL_CLUSTER_SECRET", "not the same secret"));
    mistaken.says("is its TIDEWELL_CLUSTER_SECRET the same?");
    let said = mistaken.interrupt().stderr;
    assert!(said.contains("Stopped while waiting") && !said.contains("not the same secret"), "{said}");
    assert!(!bank.project.path("lake").exists());

    cluster.start(1, &ONCE).succeeds();
    assert!(!first.succeeds().contains(SECRET));
    bank.assert_right();
}

#[test]
fn processes_that_disagree_say_on_what() {
    let (bank, other) = (small_bank(), small_bank());
    let cluster = Cluster::of(&bank.project, 2);
    let elsewhere = Cluster { project: &other.project, ..cluster.clone() };
    let both_refuse = |second: &Cluster, arguments, words| {
        for process in [cluster.start(0, &ONCE), second.start(1, arguments)] {
            process.wait().fails(2, &[words]);
        }
    };
    both_refuse(&cluster, &ONCE[1..], "--once");
    let config = read(&bank.project.path("pipeline.toml"));
    other.project.write("pipeline.toml", config.replace("300", "301"));
    both_refuse(&elsewhere, &ONCE, "config differs");
    other.project.write("pipeline.toml", format!("# The same, but for its folder.\n{}", config.replace(" = ", "=")));
    both_refuse(&elsewhere, &ONCE, "does not see the lake");
    std::fs::remove_dir_all(other.project.path("in")).unwrap();
    both_refuse(&elsewhere, &ONCE, "and does not see it");
    assert_eq!(bank.project.status()["commit"], 0);
}

#[test]
fn a_file_that_only_another_process_sees_is_an_error() {
    let [here, there] = [(); 2].map(|()| Project::of_files("commit_every = '20ms'", "format = 'debezium'", ""));
    let shared = format!("'{}'", here.path("lake").display());
    let config = read(&here.path("pipeline.toml")).replace("'lake'", &shared);
    [&here, &there].iter().for_each(|project| project.write("pipeline.toml", &config));
    let deliver = |project: &Project, id| project.write(&format!("in/{id}"), jsonl([&mssql("c", row(id, "a"), id)]));
    let cluster = Cluster::of(&here, 2);
    let elsewhere = Cluster { project: &there, ..cluster.clone() };
    let start = |arguments| [cluster.start(0, arguments), elsewhere.start(1, arguments)];
    let running = start(&ONCE[1..]);
    running[0].says("the cluster has formed");
    // Each process owns one of two files whose numbers follow each other.
    (0..4).for_each(|id| deliver(&here, id));
    (0..2).for_each(|id| deliver(&there, id));
    let refuse = |processes: [Running; 2]| {
        processes.into_iter().for_each(|process| process.wait().fails(2, &["process 1 at", "is to read in/"]));
    };
    refuse(running);
    refuse(start(&ONCE));
    (2..4).for_each(|id| deliver(&there, id));
    start(&ONCE).into_iter().for_each(|process| _ = process.succeeds());
    assert_eq!(here.lines("t/history", &["id"]), ["0", "1", "2", "3"]);
}

/// Passes connections on to `target`, and keeps all that crosses. It damages the byte at `damaged`, in that record.
fn relay(target: String, damaged: usize) -> (String, Arc<Mutex<Vec<u8>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, crossed) = (listener.local_addr().unwrap().to_string(), Arc::new(Mutex::new(Vec::new())));
    let record = crossed.clone();
    std::thread::spawn(move || {
        for caller in listener.incoming().flatten() {
            let Ok(called) = TcpStream::connect(&target) else { continue };
            for (from, to) in [(&caller, &called), (&called, &caller)] {
                let (mut from, mut to, record) = (from.try_clone().unwrap(), to.try_clone().unwrap(), record.clone());
                std::thread::spawn(move || {
                    let mut buffer = [0; 4096];
                    while let Ok(length @ 1..) = from.read(&mut buffer) {
                        let (bytes, mut record) = (&mut buffer[..length], record.lock().unwrap());
                        if let Some(byte) = damaged.checked_sub(record.len()).and_then(|at| bytes.get_mut(at)) {
                            *byte ^= 1;
                        }
                        record.extend(&*bytes);
                        drop(record);
                        _ = to.write_all(bytes);
                    }
                    _ = to.shutdown(Shutdown::Write);
                });
            }
        }
    });
    (address, crossed)
}

#[test]
fn rows_travel_encrypted_and_a_damaged_byte_is_noticed() {
    const PRIVATE: &str = "a value that is nobody else's business";
    let project = Project::new(&files_config("", "format = 'debezium'", "key = ['id']"));
    project.write("in/0", jsonl(&(0..2000).map(|id| mssql("c", row(id, PRIVATE), id)).collect::<Vec<_>>()));
    let cluster = Cluster::of(&project, 2);
    let (relayed, crossed) = relay(cluster.addresses[0].clone(), 40_000);
    let through_relay = Cluster { project: &project, addresses: vec![relayed, cluster.addresses[1].clone()] };
    let said = [cluster.start(0, &ONCE), through_relay.start(1, &ONCE)].map(|process| process.succeeds()).concat();
    assert!(said.contains("not sealed with this cluster's secret"), "{said}");
    assert_eq!(project.lines("t/current", &["v"]), [PRIVATE; 2000]);

    let crossed = crossed.lock().unwrap();
    assert!(crossed.len() > 900 * PRIVATE.len());
    for text in [PRIVATE, SECRET, "version"] {
        assert!(!crossed.windows(text.len()).any(|bytes| bytes == text.as_bytes()), "{text} is readable");
    }
}
