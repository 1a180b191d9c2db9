//! Compaction, clean-up and snapshots inside a pipeline.

use std::fs;

use fastrand::Rng;
use tidewell_testkit::workload::{assert_lake, assert_rows, debezium_lines, expected, simulate};

use crate::promises::bank;
use crate::support::messages::{jsonl, mssql, row};
use crate::support::{Project, delta, eventually};

fn names(project: &Project, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(project.path("lake").join(folder)).into_iter().flatten();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn files_level_off_and_a_crashs_leftovers_go() {
    let log = simulate(&mut Rng::with_seed(1), 500, 20);
    let project = bank("commit_rows = 6\nretention = '0s'", "max_lateness = 0");
    let leftover = "a/history/0000000001-00000000000000000000000000000000.parquet";
    project.write(&format!("lake/{leftover}"), "half a file");
    project.write("lake/a/history/notes.txt", "someone else's");
    project.write("in/0", debezium_lines(&log));
    project.once(2).ok();
    assert!(project.status()["commit"].as_u64() > Some(130));
    for (folder, most) in [
        ("_commits", 66),
        ("a/history", 50),
        ("a/current", 50),
        ("a/_tombstones", 50),
        ("a/_held", 3),
        ("a/current/_delta_log", 40),
    ] {
        assert!(names(&project, folder).len() <= most, "{folder}: {:?}", names(&project, folder));
    }
    assert!(!project.path("lake").join(leftover).exists() && project.path("lake/a/history/notes.txt").exists());
    assert_lake(&project.path("lake"), &log);
}

#[test]
fn within_the_retention_every_version_stays_readable() {
    let log = simulate(&mut Rng::with_seed(2), 100, 5);
    let project = bank("commit_rows = 10", "max_lateness = 0");
    project.write("in/0", debezium_lines(&log));
    project.once(2).ok();
    let counts = (0..=project.count("a", "history_version"))
        .map(|version| delta::read(&project.path("lake/a/history"), Some(version)).len());
    assert!(counts.is_sorted());
    (0..=project.count("a", "current_version"))
        .for_each(|version| assert!(delta::read(&project.path("lake/a/current"), Some(version)).len() <= 5));
}

#[test]
fn a_tombstone_outlives_compaction_clean_up_and_restarts() {
    let project = Project::of_files("retention = '0s'", "format = 'debezium'", "key = ['id']");
    for id in 1..16 {
        project.append("in/0", &jsonl([&mssql("c", row(id, "a"), 100 + id), &mssql("d", row(id, "a"), 200 + id)]));
        project.once(1).ok();
    }
    assert!(names(&project, "t/_tombstones").len() < 10);
    project.append("in/0", &jsonl([&mssql("c", row(1, "older"), 50)]));
    project.once(3).ok();
    assert_eq!((project.table("t/current").len(), project.table("t/history").len()), (0, 31));
}

#[test]
fn a_pipeline_publishes_snapshots_and_keeps_the_last_few() {
    let log = simulate(&mut Rng::with_seed(3), 40, 10);
    let project = bank("commit_every = '10ms'\nsnapshot_every = '100ms'\nsnapshots_kept = 2", "max_lateness = 0");
    let running = project.start(&[]);
    for last in [10, 20, 30, 40] {
        let so_far: Vec<_> = log.iter().filter(|change| change.transaction <= last).collect();
        project.write(&format!("in/{last}"), debezium_lines(so_far.iter().copied()));
        eventually("the changes are in", || {
            (project.count("a", "applied") + project.count("b", "applied")) as usize == so_far.len()
        });
        let folder = || format!("_snapshots/{}", project.status()["commit"]);
        eventually("the commit has its snapshot", || !names(&project, &folder()).is_empty());
        for table in ["a", "b"] {
            let folder = format!("{}/{table}", folder());
            let rows = names(&project, &folder)
                .into_iter()
                .flat_map(|name| delta::parquet_rows(&project.path(&format!("lake/{folder}/{name}"))));
            assert_rows(&rows.collect::<Vec<_>>(), &expected(table, so_far.iter().copied()).1, table);
        }
    }
    running.interrupt().ok();
    assert_eq!(names(&project, "_snapshots").len(), 2);
}
