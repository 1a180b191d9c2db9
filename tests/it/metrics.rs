//! `--metrics`, and logs for programs.

use serde_json::Value;

use crate::support::messages::{START_MILLIS, jsonl, mssql, row};
use crate::support::network::{Cluster, free_address, http_get};
use crate::support::{Project, eventually};

fn project() -> Project {
    let project = Project::of_files("commit_every = '20ms'", "format = 'debezium'\nmax_lateness = 0", "key = ['id']");
    let changes = [("c", 1, 1), ("c", 2, 2), ("c", 2, 2), ("c", 3, 3), ("d", 1, 4)];
    project.write("in/0", jsonl(&changes.map(|(op, id, lsn)| mssql(op, row(id, "a"), lsn))));
    project
}

fn sample(address: &str, name: &str) -> Option<f64> {
    let (_, page) = http_get(address, "/metrics")?;
    page.lines().find_map(|line| line.strip_prefix(&format!("tidewell_{name} "))?.parse().ok())
}

#[test]
fn metrics_follow_the_lake() {
    let (project, address) = (project(), free_address());
    let _running = project.start(&["--metrics", &address]);
    let value = |name: &str| sample(&address, name);
    eventually("all is committed", || value("applied_rows_total{table=\"t\"}") == Some(4.0));
    let of_table = ["received_rows_total", "duplicate_rows_total", "held_rows", "state_keys", "state_tombstones"];
    assert_eq!(of_table.map(|name| value(&format!("{name}{{table=\"t\"}}"))), [5.0, 1.0, 0.0, 2.0, 1.0].map(Some));
    assert_eq!(value("source_watermark_timestamp_seconds{source=\"s\"}"), Some((START_MILLIS / 1000 + 4) as f64));
    assert_eq!(value("source_backlog_bytes{source=\"s\"}"), Some(0.0));
    assert_eq!(value("read_messages_total"), Some(5.0));
    assert!(value("source_lag_seconds{source=\"s\"}").is_some() && value("commit_seconds_total") > Some(0.0));
    assert_eq!(http_get(&address, "/health"), Some((200, "ok\n".into())));
    assert_eq!(http_get(&address, "/").unwrap().0, 404);
    project.command("run", &["--metrics", &address]).fails(2, &["could not serve metrics"]);
}

#[test]
fn health_says_whom_a_process_waits_for_and_so_do_json_logs() {
    let (project, address) = (project(), free_address());
    let cluster = Cluster::of(&project, 2);
    let first = cluster.start(0, &["--metrics", &address, "--log-format", "json"]);
    let is =
        |status, words| http_get(&address, "/health").is_some_and(|reply| reply.0 == status && reply.1.contains(words));
    eventually("it waits", || is(503, "waiting for process 1"));
    let second = cluster.start(1, &[]);
    eventually("it runs", || is(200, "ok"));
    drop(second);
    eventually("it waits again", || is(503, "waiting for process 1"));
    assert!(
        sample(&address, "restarts_total") >= Some(1.0) && sample(&address, "cluster_sent_bytes_total") > Some(0.0)
    );
    let logs: Vec<Value> = first.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(logs.iter().any(|log| log["level"] == "WARN" && log["message"].to_string().contains("lost process 1")));
}
