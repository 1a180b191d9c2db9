//! Reading a lake's past, against the oracle.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};
use tidewell_testkit::workload::{Change, assert_lake, assert_rows, debezium_lines, disorder, expected, simulate};

use crate::promises::{Seed, bank};
use crate::support::messages::{jsonl, mssql, mysql, postgres, row};
use crate::support::{Project, delta, files_config, joined, lines, read};

fn changes(project: &Project, table: &str, mode: &str, period: &[&str]) -> Vec<Value> {
    project.command("changes", &[&[table, "--mode", mode, "--out", "out.parquet"], period].concat()).ok();
    delta::parquet_rows(&project.path("out.parquet"))
}

fn snapshot(project: &Project, table: &str, as_of: &[&str]) -> Vec<Value> {
    project.command("snapshot", &[&["--out", "out"], as_of].concat()).ok();
    delta::parquet_rows(&project.path(&format!("out/{table}.parquet")))
}

#[test]
fn every_mode_agrees_with_the_oracle_over_any_period() {
    for seed in (0..4).map(Seed) {
        let rng = &mut Rng::with_seed(seed.0);
        let log = simulate(rng, 90, 10);
        let project = bank("commit_rows = 15\nretention = '0s'", "max_lateness = '20ms'");
        project.write("in/0", debezium_lines(&disorder(rng, &log, 60)));
        project.once(2).ok();
        assert_rows(&snapshot(&project, "a", &[]), &expected("a", &log).1, "the latest snapshot");

        let (from, to) = (rng.u64(1..40), rng.u64(40..90));
        let spell = |transaction: u64| match seed.0 % 2 {
            0 => format!("00000027:{transaction:08x}:0001"),
            _ => format!("2026-01-01T01:00:00.{:03}+01:00", transaction * 10),
        };
        let period = ["--from", &spell(from), "--to", &spell(to)];
        let up_to = |last: u64| expected("a", log.iter().filter(move |change| change.transaction <= last));
        let ((history, at_end), at_start) = (up_to(to), up_to(from - 1).1);
        assert_rows(&snapshot(&project, "a", &["--as-of", &spell(to)]), &at_end, "as of the end");

        let within: Vec<_> = history.iter().filter(|change| change.transaction >= from).collect();
        let line = |op: &str, change: &Change| format!("{op}|{}", change.number);
        let all: Vec<_> = within.iter().map(|change| line(change.op, change)).collect();
        assert_eq!(joined(&changes(&project, "a", "all", &period), &["_op", "n"]), all);

        let previous =
            |change: &Change| history.iter().rfind(|old| old.id == change.id && old.number < change.number).copied();
        let with_old = within.iter().flat_map(|change| {
            let old = previous(change).filter(|_| change.op == "update").map(|old| line("update_old", old));
            old.into_iter().chain([line(change.op, change)])
        });
        assert_eq!(
            joined(&changes(&project, "a", "all-update-old", &period), &["_op", "n"]),
            with_old.collect::<Vec<_>>()
        );

        let last: BTreeMap<_, _> = within.iter().map(|change| (change.id, change)).collect();
        let net =
            last.values().filter_map(|change| match (at_start.iter().any(|old| old.id == change.id), change.op) {
                (true, "delete") => Some(line("delete", change)),
                (false, "delete") => None,
                (existed, _) => Some(line(if existed { "update" } else { "insert" }, change)),
            });
        let mut net: Vec<_> = net.collect();
        net.sort();
        assert_eq!(lines(&changes(&project, "a", "net", &period), &["_op", "n"]), net);

        let time = |change: &Change| format!("2026-01-01T00:00:00.{:03}Z", change.transaction * 10);
        let versions = within.iter().filter(|change| change.op != "delete").map(|change| {
            let next = history.iter().find(|next| next.id == change.id && next.number > change.number);
            format!(
                "{}|{}|{}|{}",
                change.number,
                time(change),
                next.map_or("null".to_string(), |next| time(next)),
                next.is_none()
            )
        });
        let mut versions: Vec<_> = versions.collect();
        versions.sort();
        assert_eq!(
            lines(&changes(&project, "a", "scd2", &period), &["n", "_valid_from", "_valid_to", "_is_current"]),
            versions
        );
    }
}

#[test]
fn commits_and_truncates_are_points_too() {
    let project = Project::of_files("", "format = 'debezium'", "key = ['id']");
    let deliveries = [
        vec![postgres("c", row(1, "a"), 10), postgres("c", row(2, "b"), 30)],
        vec![postgres("u", row(2, "stale"), 20), postgres("u", row(1, "c"), 40)],
        vec![postgres("t", Value::Null, 50), postgres("c", row(2, "d"), 60)],
    ];
    for (number, messages) in deliveries.iter().enumerate() {
        project.write(&format!("in/{number}"), jsonl(messages));
        project.once(2).ok();
    }
    let as_of = |point| lines(&snapshot(&project, "t", &["--as-of", point]), &["id", "v"]);
    assert_eq!(
        [as_of("commit:1"), as_of("commit:2"), as_of("0/14"), as_of("55")],
        [vec!["1|a", "2|b"], vec!["1|c", "2|b"], vec!["1|a", "2|stale"], vec![]]
    );
    let net = |commit| lines(&changes(&project, "t", "net", &["--from", commit, "--to", commit]), &["_op", "id", "v"]);
    assert_eq!([net("commit:2"), net("commit:3")], [vec!["update|1|c"], vec!["delete|1|c", "update|2|d"]]);
    assert_eq!(
        lines(&changes(&project, "t", "scd2", &[]), &["v", "_is_current"]),
        ["a|false", "b|false", "c|false", "d|true", "stale|false"]
    );
    assert_eq!(project.count("t", "derived_deletes"), 1);

    let explained = project.command("explain", &["t", "1"]).ok();
    assert!(explained.contains("superseded") && explained.contains("removed by a truncate"), "{explained}");
    assert_eq!(project.command("explain", &["t", "2"]).ok().matches("current").count(), 1);
    project.command("explain", &["t", "x"]).fails(2, &["int64"]);
    project.command("snapshot", &["--out", "out", "--as-of", "commit:9"]).fails(2, &["last commit is 3"]);
    project.command("snapshot", &["--out", "out", "--as-of", "binlog.1:1"]).fails(2, &["takes a PostgreSQL LSN"]);
    project.command("changes", &["u"]).fails(2, &["no table \"u\""]);
}

#[test]
fn a_position_of_another_database_is_refused() {
    let points = ["00000027:00000001:0001", "0/1", "binlog.000001:1"];
    let line = |message: Value| jsonl([&message]);
    for (source, input, own) in [
        ("format = 'debezium'", line(mssql("c", row(1, "a"), 1)), points[0]),
        ("format = 'sqlserver-cdc'", format!("__$start_lsn,__$operation,id\n0x{:020},2,1\n", 1), points[0]),
        ("format = 'debezium'", line(postgres("c", row(1, "a"), 1)), points[1]),
        ("format = 'debezium'", line(mysql("c", row(1, "a"), 1, 1)), points[2]),
        ("format = 'debezium'\norder = 'arrival'", line(mssql("c", row(1, "a"), 1)), ""),
    ] {
        for key in ["key = ['id']", "key = []"] {
            let project = Project::of_files("", source, key);
            project.write("in/0", &input);
            project.once(1).ok();
            for point in points {
                match project.command("changes", &["t", "--to", point]) {
                    ended if point == own => assert!(ended.ok().contains("insert")),
                    ended => ended.fails(2, &["table t has no such point"]),
                }
            }
        }
    }
}

#[test]
fn a_row_that_leaves_and_returns_unchanged_has_two_intervals() {
    let project = Project::of_files("", "format = 'debezium'", "key = ['id']");
    project
        .write("in/0", jsonl([&mssql("c", row(1, "a"), 1), &mssql("d", row(1, "a"), 2), &mssql("c", row(1, "a"), 3)]));
    project.once(1).ok();
    let wanted = ["2026-01-01T00:00:01Z|2026-01-01T00:00:02Z", "2026-01-01T00:00:03Z|null"];
    assert_eq!(lines(&changes(&project, "t", "scd2", &[]), &["_valid_from", "_valid_to"]), wanted);
}

#[test]
fn text_stays_text_in_a_spreadsheet_and_a_terminal() {
    let project = Project::of_files("", "format = 'debezium'", "key = ['id']");
    project.write("in/0", jsonl([&mssql("c", row(-1, "=1+1\u{1b}[2J"), 1)]));
    project.once(1).ok();
    project.command("changes", &["t", "--out", "out.csv"]).ok();
    project.command("changes", &["t", "--out", "out.jsonl"]).ok();
    assert!(read(&project.path("out.csv")).contains("\n-1,'=1+1"));
    assert!(read(&project.path("out.jsonl")).starts_with("{\"id\":-1,\"v\":\"=1+1"));
    assert!(!project.command("explain", &["t", "-1"]).ok().contains('\u{1b}'));
}

#[test]
fn verify_finds_damage_and_rebuild_mends_it() {
    let rng = &mut Rng::with_seed(3);
    let log = simulate(rng, 100, 15);
    let (first, late): (Vec<_>, Vec<_>) = log.iter().partition(|change| change.number % 4 > 0);
    let project = bank("commit_rows = 80", "");
    project.write("in/0", debezium_lines(first));
    project.once(2).ok();
    for folder in ["lake/a/current", "lake/a/_tombstones"] {
        std::fs::remove_dir_all(project.path(folder)).unwrap();
    }
    project.command("verify", &[]).fails(1, &["FAIL  a", "ok    b", "rebuild"]);
    project.once(1).fails(1, &["rebuild"]);
    project.command("rebuild", &[]).ok();
    project.command("verify", &[]).ok();
    project.write("in/1", debezium_lines(late));
    project.once(3).ok();
    assert_lake(&project.path("lake"), &log);
}

#[test]
fn rebuild_applies_a_changed_rule() {
    let config = |rules: &str| files_config("", "format = 'json'", &format!("id = 'n'\ntime = 'at'\n{rules}"));
    let event = |n: u8, user, device, kind| json!({"n": n, "at": format!("2026-01-0{n}"), "user": user, "device": device, "kind": kind});
    let project = Project::new(&config("key = ['user']"));
    project.write("in/0", jsonl([&event(1, 1, "a", "on"), &event(2, 1, "b", "on"), &event(3, 2, "a", "off")]));
    project.once(2).ok();
    project.write("pipeline.toml", config("key = ['device']\ndelete_when = { kind = 'off' }"));
    project.once(2).fails(2, &["rebuild"]);
    project.command("rebuild", &[]).ok();
    project.write("in/1", jsonl([&event(1, 1, "a", "on"), &event(4, 2, "c", "on")]));
    project.once(2).ok();
    assert_eq!(
        (project.lines("t/current", &["device", "n"]), project.table("t/history").len()),
        (vec!["b|2".into(), "c|4".into()], 4)
    );
    project.command("verify", &[]).ok();
}

#[test]
fn rebuild_refuses_a_rule_that_history_cannot_answer() {
    let config = |rules: &str| files_config("", "format = 'json'", &format!("id = 'n'\ntime = 'at'\n{rules}"));
    let project = Project::new(&config("key = ['n']"));
    let events = [
        json!({"n": 1, "at": "2026-01-01", "user": 1, "device": {"id": 1}}),
        json!({"n": 2, "at": "2026-01-02", "kind": "off", "device": {"id": 2}}),
    ];
    project.write("in/0", jsonl(&events));
    project.once(1).ok();
    for (rules, column) in [
        ("key = ['device.id']\ndelete_when = { kind = 'off' }", "device.id"),
        ("key = ['user']\ndelete_when = { kind = 'off' }", "user"),
        ("key = ['n']\ndelete_when = { 'device.id' = '2' }", "device.id"),
    ] {
        project.write("pipeline.toml", config(rules));
        project.command("rebuild", &[]).fails(2, &[column, "new name"]);
    }
    assert_eq!(project.lines("t/current", &["n"]), ["1", "2"]);
}
