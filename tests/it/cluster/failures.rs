//! Processes that die, pause, stop or fail.

use super::Bank;
use crate::support::network::Cluster;
use crate::support::{Running, eventually};

const ONE_WORKER: [&str; 2] = ["--workers", "1"];

#[test]
fn the_cluster_forms_again_after_each_process_is_killed() {
    let bank = Bank::new(3, 1200);
    let cluster = Cluster::of(&bank.project, 3);
    let mut processes = cluster.start_all(&ONE_WORKER);
    bank.catches_up_with(bank.deliver(0, 4));
    for victim in 0..3 {
        let delivered = bank.deliver(victim + 1, 4);
        drop(processes.remove(victim));
        processes.iter().for_each(|process| process.says(&format!("waiting for process {victim}")));
        processes.insert(victim, cluster.start(victim, &ONE_WORKER));
        bank.catches_up_with(delivered);
    }
    processes.iter().for_each(|process| process.signal("INT"));
    processes.into_iter().for_each(|process| assert!(!process.succeeds().contains("panicked")));
    bank.assert_right();
}

#[test]
fn a_paused_process_is_given_up_and_commits_nothing_when_it_wakes() {
    let bank = Bank::new(4, 600);
    let cluster = Cluster::of(&bank.project, 2);
    let [first, second] = [0, 1].map(|process| cluster.start(process, &ONE_WORKER));
    bank.catches_up_with(bank.deliver(0, 3));
    bank.deliver(1, 3);
    first.signal("STOP");
    second.says("lost process 0");
    second.interrupt().ok();

    bank.deliver(2, 3);
    bank.project.once(1).ok();
    let commit = bank.project.status()["commit"].clone();
    first.signal("CONT");
    first.says("waiting for process 1");
    assert_eq!(bank.project.status()["commit"], commit);
    bank.assert_right();
}

#[test]
fn a_process_that_is_stopped_is_waited_for() {
    let bank = Bank::new(5, 300);
    let cluster = Cluster::of(&bank.project, 2);
    let [first, second] = [0, 1].map(|process| cluster.start(process, &ONE_WORKER));
    bank.catches_up_with(bank.deliver(0, 2));
    second.interrupt().ok();
    first.says("waiting for process 1");
    let _second = cluster.start(1, &ONE_WORKER);
    bank.catches_up_with(bank.deliver(1, 2));
    bank.assert_right();
}

#[test]
fn a_bad_message_in_any_process_stops_all_with_its_place() {
    for file in 0..3 {
        let bank = Bank::new(6, 20);
        bank.deliver(0, 1);
        bank.project.append(&format!("in/part-{file}.jsonl"), "not JSON\n");
        let processes = Cluster::of(&bank.project, 3).start_all(&["--once", "--workers", "1"]);
        processes.into_iter().map(Running::wait).for_each(|ended| ended.fails(1, &[&format!("part-{file}.jsonl")]));
    }
}

#[test]
fn of_two_clusters_on_one_lake_one_is_fenced() {
    let bank = Bank::new(7, 600);
    bank.deliver(0, 2);
    bank.project.once(1).ok();
    let mut clusters = [(); 2].map(|()| Cluster::of(&bank.project, 2).start_all(&ONE_WORKER));
    clusters.iter().for_each(|processes| processes[0].says("the cluster has formed"));
    let delivered = bank.deliver(1, 2);
    eventually("one has stopped", || clusters.iter_mut().any(|processes| processes[0].has_ended()));
    clusters.sort_by_key(|processes| processes[0].log().contains("another writer"));
    let [_winner, loser] = clusters;
    loser.into_iter().for_each(|process| process.wait().fails(1, &["another writer"]));
    bank.catches_up_with(delivered);
    bank.assert_right();
}
