use serde_json::json;
use tidewell_testkit::kafka::{Broker, Message};
use tidewell_testkit::workload;

use super::*;
use crate::support::delta;
use crate::support::messages::{mssql, mysql, row};
use crate::support::network::Cluster;

#[test]
fn a_run_resumes_where_the_lake_is_and_shows_that_to_the_group() {
    let ((broker, project), log) = (bank(""), simulate(200));
    for (part, (workers, codec)) in
        parts(&log, 4).into_iter().zip([(1, "gzip"), (3, "zstd"), (2, "lz4"), (1, "snappy")])
    {
        let sent = messages(part, PARTITIONS);
        broker.send_with(&[("compression.type", codec)], sent.clone());
        assert_eq!(project.status()["sources"]["s"]["health"]["lag_messages"], sent.len());
        project.once(workers).ok();
    }
    assert_once(&project, &log);
    assert!(project.once(1).ok().contains("Nothing new"));
    let mirrored = broker.group_offsets(&broker.prefix, "in.a") + broker.group_offsets(&broker.prefix, "in.b");
    assert_eq!(mirrored as usize, messages(&log, PARTITIONS).len());
}

#[test]
fn processes_share_the_partitions() {
    let ((broker, project), log) = (bank(""), simulate(100));
    for (part, processes) in parts(&log, 2).into_iter().zip([2, 3]) {
        broker.send(messages(part, PARTITIONS));
        Cluster::of(&project, processes).once(1);
    }
    assert_once(&project, &log);
    let mirrored = broker.group_offsets(&broker.prefix, "in.a") + broker.group_offsets(&broker.prefix, "in.b");
    assert_eq!(mirrored as usize, messages(&log, PARTITIONS).len());
}

#[test]
fn kills_lose_nothing_and_tear_no_transaction_across_topics() {
    let ((broker, project), log) = (bank("max_lateness = '1s'"), simulate(600));
    let parts = parts(&log, 4);
    for (round, part) in parts.iter().enumerate() {
        broker.send(messages(part, PARTITIONS));
        let commit = project.status()["commit"].clone();
        let running = project.start(&["--workers", &(1 + round % 3).to_string()]);
        eventually("there is a commit", || project.status()["commit"] != commit);
        drop(running);
        let status = project.status();
        let amounts = workload::TABLES.into_iter().flat_map(|table| {
            let version = status["tables"][table]["current_version"].as_u64();
            let folder = project.path("lake").join(table).join("current");
            // A kill can come between a commit and its Delta log entry.
            let is_published = |version: &u64| folder.join(format!("_delta_log/{version:020}.json")).exists();
            version.map(|version| is_published(&version).then(|| delta::read(&folder, Some(version))))
        });
        if let Some(rows) = amounts.collect::<Option<Vec<_>>>() {
            assert_eq!(rows.concat().iter().map(|row| row["amount"].as_i64().unwrap()).sum::<i64>(), 0, "{status}");
        }
    }
    project.once(2).ok();
    assert_once(&project, &log);
    assert_eq!(total(&project, "late"), 0);
}

#[test]
fn a_mysql_transaction_stays_whole_across_partitions() {
    let broker = Broker::default();
    broker.create("in.t", 2);
    let send = |rows: &[(i32, u64, u64)]| {
        broker.send(rows.iter().map(|&(partition, gtid, pos)| {
            let mut change = mysql("c", row(pos, gtid), 1, pos);
            change["source"]["gtid"] = format!("server:{gtid}").into();
            change["source"]["ts_ms"] = (gtid * 7_200_000).into();
            Message { partition, ..message("in.t", json!({"id": pos}), change) }
        }));
    };
    // Partition 1 is past transaction 3, and the watermark of partition 0 is at its second row.
    send(&[(0, 1, 10), (1, 2, 20), (1, 3, 30), (0, 3, 31), (0, 4, 40), (1, 5, 50), (1, 6, 60)]);
    let project = Project::new(&debezium_config(&broker, "max_lateness = '1h'"));
    let _running = project.start(&[]);
    eventually("all is read", || project.count("t", "received") == 7);
    assert_eq!((project.count("t", "applied"), project.count("t", "held")), (2, 5));
}

#[test]
fn new_topics_and_partitions_are_picked_up() {
    let (broker, log) = (Broker::default(), simulate(60));
    let project = Project::new(&debezium_config(&broker, "max_lateness = 0\nstart = 'latest'"));
    let (a, b): (Vec<_>, Vec<_>) = log.iter().cloned().partition(|change| change.table == "a");
    broker.create("in.a", 1);
    let running = project.start(&[]);
    eventually("the start is stored", || project.status()["commit"] != 0);
    broker.send(messages(&a[..20], 1));
    broker.create("in.b", 2);
    broker.send(messages(&b, 2));
    wait_for_rows(&project, 20 + b.len());
    let partitions = if broker.has("added-partitions") { 3 } else { 1 };
    if partitions > 1 {
        broker.add_partitions("in.a", partitions);
    }
    broker.send(messages(&a[20..], partitions));
    wait_for_rows(&project, log.len());
    running.interrupt().ok();
    assert_once(&project, &log);
}

#[test]
fn partitions_that_are_empty_or_have_only_heartbeats_hold_nothing_back() {
    let ((broker, project), log) = (bank("max_lateness = '2s'"), simulate(40));
    broker.create("in.heartbeat", 1);
    broker.send(messages(&log, 1));
    let running = project.start(&[]);
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| wait_for_rows(&project, log.len()));
        while !waiting.is_finished() {
            broker.send([message("in.heartbeat", json!({"serverName": "bank"}), json!({"ts_ms": 1}))]);
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
    });
    running.interrupt().ok();
    assert_once(&project, &log);
}

#[test]
fn markers_are_not_lag_and_aborted_messages_are_not_read() {
    let ((broker, project), log) = (bank("max_lateness = 0"), simulate(60));
    if !broker.has("transactions") {
        return;
    }
    let (parts, decoy) = (parts(&log, 2), &simulate(90)[200..]);
    let send = |part| {
        broker.transact(messages(part, PARTITIONS), true);
        if broker.has("aborts") {
            broker.transact(messages(decoy, PARTITIONS), false);
        }
    };
    let is_caught_up = || project.status()["sources"]["s"]["health"]["state"] == "caught up";
    send(parts[0]);
    project.once(2).ok();
    assert!(is_caught_up());
    let running = project.start(&[]);
    send(parts[1]);
    wait_for_rows(&project, log.len());
    eventually("no lag is left", is_caught_up);
    running.interrupt().ok();
    assert_once(&project, &log);
}

#[test]
fn a_source_can_start_at_the_latest_or_at_a_time() {
    let broker = Broker::default();
    broker.create("in.t", 1);
    let hour_ago = chrono::Utc::now() - std::time::Duration::from_secs(3600);
    let send = |id: i64| {
        let sent = message("in.t", json!({"id": id}), mssql("c", row(id, "x"), id as u64));
        broker.send([Message { millis: Some(hour_ago.timestamp_millis() + 1000 * (id - 2)), ..sent }]);
    };
    (1..4).for_each(send);
    let [latest, timed] = ["latest", &hour_ago.to_rfc3339()]
        .map(|start| Project::new(&debezium_config(&broker, &format!("start = '{start}'"))));
    latest.once(1).ok();
    send(4);
    latest.once(1).ok();
    assert_eq!(latest.lines("t/current", &["id"]), ["4"]);
    if broker.has("times") {
        timed.once(1).ok();
        assert_eq!(timed.lines("t/current", &["id"]), ["2", "3", "4"]);
    }
}

#[test]
fn events_go_to_their_topics_table_under_their_messages_key() {
    let broker = Broker::default();
    ["in.clicks", "in.users", "in.words"].into_iter().for_each(|topic| broker.create(topic, 1));
    let event = |second: u32, v: &str| json!({"at": format!("2026-01-01T00:00:0{second}Z"), "v": v});
    let schema = json!({"type": "struct", "fields": [{"type": "int32", "field": "user"}]});
    broker.send([
        message("in.clicks", "ann", event(2, "new")),
        message("in.clicks", "ann", event(1, "old")),
        message("in.clicks", "bob", "{broken"),
        message("in.clicks", "bob", ""),
        Message { key: Some(vec![0, 0, 0, 0, 1, 255]), ..message("in.clicks", "", event(1, "raw")) },
        message("in.clicks", json!({"schema": {"type": "string"}, "payload": "cy"}), event(1, "wrapped")),
        message("in.words", json!({"a": "schema", "b": "payload"}), event(1, "odd")),
        message("in.users", json!({"user": 7}), event(1, "plain")),
        message("in.users", json!({"schema": schema, "payload": {"user": 8}}), event(1, "wrapped")),
        message("in.users", json!({"schema": schema, "payload": {"user": 9}}), event(1, "again")),
    ]);
    let project = Project::new(&config(&broker, &format!("format = 'json'\n{ALL_TABLES}time = 'at'")));
    project.once(2).ok();
    assert_eq!(project.lines("clicks/current", &["message_key", "v"]), ["0x0000000001ff|raw", "ann|new", "cy|wrapped"]);
    assert_eq!(project.lines("words/current", &["a", "b", "v"]), ["schema|payload|odd"]);
    assert_eq!(project.lines("users/current", &["user", "v"]), ["7|plain", "8|wrapped", "9|again"]);
    assert_eq!(project.lines("_rejects", &["place"]), [format!("{}/0, offset 2", broker.topic("in.clicks"))]);
}

#[test]
fn sql_servers_change_events_are_joined_across_partitions() {
    let broker = Broker::default();
    broker.create("in.hub", 2);
    let data = json!({
        "eventsource": {
            "db": "shop", "schema": "dbo", "tbl": "t", "cols": [{"name": "id", "type": "int"}, {"name": "v", "type": "text"}],
            "pkkey": [{"columnname": "id", "value": "1"}],
            "transaction": {"commitlsn": "00000027:00000758:0005", "sequencenumber": 1},
        },
        "eventrow": {"old": "{}", "current": row("1", "whole").to_string()},
    })
    .to_string();
    broker.send([(0, &data[..40]), (1, &data[40..])].map(|(index, data)| {
        let event = json!({"logicalid": "m", "operation": "INS", "segmentindex": index, "finalsegment": index == 1, "data": data});
        Message { partition: index, ..message("in.hub", "m", event) }
    }));
    let project = Project::new(&config(&broker, &format!("format = 'sqlserver-ces'\n{ALL_TABLES}")));
    project.once(2).ok();
    assert_eq!(project.lines("t/current", &["id", "v"]), ["1|whole"]);
}

#[test]
fn a_truncate_may_come_before_any_key() {
    let broker = Broker::default();
    broker.create("in.t", 2);
    let insert = |id: u64| message("in.t", json!({"id": id}), mssql("c", row(id, "x"), id));
    broker.send([message("in.t", "", mssql("t", Value::Null, 2)), insert(3), Message { partition: 1, ..insert(1) }]);
    let project = Project::new(&debezium_config(&broker, ""));
    project.once(1).ok();
    assert_eq!(project.lines("t/current", &["id"]), ["3"]);
}

#[test]
fn a_flattened_key_asks_for_the_keys_columns() {
    let broker = Broker::default();
    broker.create("in.t", 1);
    broker.send([message("in.t", "Struct{id=1}", mssql("c", row(1, "x"), 1))]);
    let project = Project::new(&debezium_config(&broker, ""));
    project.once(1).fails(2, &["offset 0", "Set `key = "]);
    project.append("pipeline.toml", "key = ['id']");
    project.once(1).ok();
    assert_eq!(project.lines("t/current", &["id", "v"]), ["1|x"]);
}

#[test]
fn init_writes_a_config_that_checks_and_runs() {
    let ((broker, project), log) = (bank(""), simulate(30));
    broker.create("in.heartbeat", 1);
    broker.send(messages(&log, PARTITIONS).into_iter().chain([message("in.heartbeat", "", json!({"ts_ms": 1}))]));
    let url = format!("kafka://{}/{}?client.id=${{HOME}}", broker.relay.address, broker.topic("in.*"));
    let config = project.tidewell(&["init", &format!("{url}&sasl.password=hunter2")]).ok();
    assert!(config.contains("${KAFKA_SASL_PASSWORD}") && !config.contains("hunter2"), "{config}");
    let config = project.tidewell(&["init", &url]).ok();
    assert!(
        config.contains("key = [\"id\"]") && config.contains("${HOME}") && !config.contains("heartbeat"),
        "{config}"
    );
    project.write("pipeline.toml", config);
    assert!(project.command("check", &[]).ok().contains("2 topics, with 6 partitions"));
    project.once(1).ok();
    assert_once(&project, &log);
}
