//! Several processes on loopback.

mod failures;
mod joining;

use fastrand::Rng;
use serde_json::json;
use tidewell_testkit::workload::{self, Change};

use crate::support::messages::{jsonl, mssql, row};
use crate::support::network::Cluster;
use crate::support::{Project, eventually};

const FILES: usize = 6;

/// A pipeline of the simulated database, whose changes come late and twice, over several files.
struct Bank {
    project: Project,
    arrivals: Vec<Change>,
}

impl Bank {
    fn new(seed: u64, transactions: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let log = workload::simulate(rng, transactions, 40);
        let config = "[lake]\npath = 'lake'\ncommit_every = '50ms'\ncommit_rows = 300\n\
                      [sources.s]\nkind = 'files'\npaths = ['in/*']\nformat = 'debezium'\nmax_lateness = '100ms'\n";
        let project = Project::new(&format!("{config}{}", workload::TABLES_CONFIG));
        Self { project, arrivals: workload::disorder(rng, &log, 60) }
    }

    /// Appends the `part`th of so many `parts` to the files. Returns how many changes there are up to its end.
    fn deliver(&self, part: usize, parts: usize) -> u64 {
        let [start, end] = [part, part + 1].map(|part| self.arrivals.len() * part / parts);
        for file in 0..FILES {
            let changes = self.arrivals[start..end].iter().skip(file).step_by(FILES);
            self.project.append(&format!("in/part-{file}.jsonl"), &workload::debezium_lines(changes));
        }
        end as u64
    }

    fn total(&self, figure: &str) -> u64 {
        let status = self.project.status();
        workload::TABLES.iter().filter_map(|table| status["tables"][table][figure].as_u64()).sum()
    }

    #[track_caller]
    fn catches_up_with(&self, changes: u64) {
        eventually("all is committed", || self.total("received") >= changes && self.total("held") == 0);
    }

    /// No change is lost, and none has been counted twice.
    #[track_caller]
    fn assert_right(&self) {
        workload::assert_lake(&self.project.path("lake"), &self.arrivals);
        assert_eq!(self.total("received"), self.arrivals.len() as u64);
    }
}

#[test]
fn three_processes_give_the_same_lake_as_one() {
    let [alone, together] = [(); 2].map(|()| Bank::new(1, 1500));
    for bank in [&alone, &together] {
        bank.deliver(0, 1);
    }
    alone.project.once(1).ok();
    for said in Cluster::of(&together.project, 3).once(2) {
        assert!(said.contains("Read ") && !said.contains("Read 0 "), "each process reads some files: {said}");
    }
    for table in ["a/history", "a/current", "b/history", "b/current"] {
        let columns = ["id", "n", "amount", "_op", "_time", "_position"];
        assert_eq!(together.project.lines(table, &columns), alone.project.lines(table, &columns), "{table}");
    }
    together.assert_right();
    together.project.command("verify", &[]).ok();
}

#[test]
fn a_run_that_is_killed_on_three_processes_is_finished_on_two() {
    let bank = Bank::new(2, 3000);
    bank.deliver(0, 2);
    let processes = Cluster::of(&bank.project, 3).start_all(&["--workers", "1"]);
    eventually("the first commit", || bank.total("received") > 0);
    bank.deliver(1, 2);
    drop(processes);
    Cluster::of(&bank.project, 2).once(2);
    bank.assert_right();
}

#[test]
fn columns_that_only_one_process_sees_reach_the_table() {
    let project = Project::of_files("", "format = 'debezium'", "key = ['id']");
    project.write("in/0", jsonl(&[mssql("c", row(1, 7), 1), mssql("c", row(2, 8), 3)]));
    project.write("in/1", jsonl(&[mssql("u", json!({"id": 1, "v": "seven", "extra": true}), 2)]));
    Cluster::of(&project, 2).once(1);
    assert_eq!(project.lines("t/current", &["id", "v", "extra"]), ["1|seven|true", "2|8|null"]);
}

#[test]
fn the_order_of_arrival_is_that_of_one_process() {
    let project = Project::of_files("", "format = 'json'\norder = 'arrival'", "key = ['id']");
    (0..4).for_each(|file| project.write(&format!("in/{file}"), jsonl(&[row(1, file), row(file + 2, file)])));
    Cluster::of(&project, 3).once(1);
    assert_eq!(project.lines("t/current", &["id", "v"]), ["1|3", "2|0", "3|1", "4|2", "5|3"]);
}

#[test]
fn identical_rows_with_no_key_stay_apart_over_restarts() {
    let project = Project::of_files("", "format = 'debezium'", "key = []");
    let (cluster, same) = (Cluster::of(&project, 2), |file| jsonl(&[mssql("r", row(file, "same"), 1)]));
    for _ in 0..3 {
        (0..2).for_each(|file| project.append(&format!("in/{file}"), &same(file)));
        cluster.once(1);
    }
    assert_eq!(project.lines("t/history", &["id"]), ["0", "0", "0", "1", "1", "1"]);
}
