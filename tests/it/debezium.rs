//! What real Debezium streams hold, beyond plain changes.

use serde_json::{Value, json};

use crate::support::messages::{jsonl, mssql, postgres, row};
use crate::support::{Project, delta, files_config, joined};

const DEBEZIUM: &str = "format = 'debezium'";
const KEYED: &str = "key = ['id']";
const UNAVAILABLE: &str = "__debezium_unavailable_value";

fn run(table: &str, messages: &[Value]) -> Project {
    let project = Project::of_files("", DEBEZIUM, table);
    project.write("in/0", jsonl(messages));
    project.once(3).ok();
    project
}

/// `change` with a schema block that gives `id`, and `v` as `field`.
fn described(mut field: Value, change: Value) -> Value {
    field["field"] = "v".into();
    let after = json!({"type": "struct", "field": "after", "fields": [{"type": "int32", "field": "id"}, field]});
    json!({"schema": {"type": "struct", "fields": [after]}, "payload": change})
}

fn decimal(precision: u8, scale: u8) -> Value {
    let parameters = json!({"scale": scale.to_string(), "connect.decimal.precision": precision.to_string()});
    json!({"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": parameters})
}

#[test]
fn each_type_in_a_schema_block_keeps_its_value() {
    let logical = |name: &str| json!({"type": "int64", "name": format!("io.debezium.{name}")});
    let point =
        json!({"type": "struct", "fields": [{"type": "double", "field": "x"}, {"type": "bytes", "field": "wkb"}]});
    let cases = [
        (json!({"type": "int8"}), json!(-128), "byte", "-128"),
        (json!({"type": "int64"}), json!(i64::MAX), "long", "9223372036854775807"),
        (json!({"type": "float"}), json!(0.1), "float", "0.1"),
        (json!({"type": "bytes"}), json!("AP8Q"), "binary", "00ff10"),
        (decimal(12, 2), json!("/wY="), "decimal(12,2)", "-2.50"),
        (
            decimal(38, 10),
            json!("SztMqFqGxHoJiiI//////w=="),
            "decimal(38,10)",
            "9999999999999999999999999999.9999999999",
        ),
        (decimal(50, 2), json!("AQAAAAAAAAAAAAAAAAAAAAA="), "string", "3402823669209384634633746074317682114.56"),
        (logical("data.VariableScaleDecimal"), json!({"scale": 3, "value": "MDk="}), "string", "12.345"),
        (logical("time.Date"), json!(-719_162), "date", "0001-01-01"),
        (logical("time.Date"), json!(-2_147_472_692), "date", "9999-12-31"),
        (logical("time.MicroTime"), json!(3_723_000_400u64), "string", "01:02:03.0004"),
        (logical("time.Timestamp"), json!(-1), "timestamp_ntz", "1969-12-31T23:59:59.999"),
        (
            logical("time.MicroTimestamp"),
            json!(253_402_300_799_999_999u64),
            "timestamp_ntz",
            "9999-12-31T23:59:59.999999",
        ),
        (logical("time.ZonedTimestamp"), json!("2026-01-01T02:00:00.5+02:00"), "timestamp", "2026-01-01T00:00:00.500Z"),
        (logical("time.ZonedTimestamp"), json!("-infinity"), "timestamp", "0001-01-01T00:00:00Z"),
        (
            logical("data.Uuid"),
            json!("00000000-0000-0000-0000-0000000000AB"),
            "string",
            "00000000-0000-0000-0000-0000000000ab",
        ),
        (logical("data.Json"), json!("{\"a\":  1}"), "string", "{\"a\":  1}"),
        (json!({"type": "array", "items": decimal(4, 1)}), json!(["Dw==", null]), "array", "[1.5,null]"),
        (point, json!({"x": 1.5, "wkb": "AQ=="}), "struct", "{\"x\":1.5,\"wkb\":\"01\"}"),
        (json!({"type": "map"}), json!({"a": 1}), "string", "{\"a\":1}"),
    ];
    let project = Project::of_files("", DEBEZIUM, "from = '*'\nkey = ['id']");
    for (number, (field, value, ..)) in cases.iter().enumerate() {
        let mut change = mssql("c", row(1, value.clone()), 1);
        change["source"]["table"] = format!("T{number}").into();
        project.append("in/0", &jsonl([&described(field.clone(), change)]));
    }
    project.once(2).ok();
    for (number, (_, _, kind, value)) in cases.into_iter().enumerate() {
        assert_eq!(project.lines(&format!("t{number}/current"), &["v"]), [value]);
        assert_eq!(
            delta::snapshot(&project.path(&format!("lake/t{number}/history")), None).type_of("v").unwrap(),
            kind
        );
    }
}

#[test]
fn digits_beyond_microseconds_get_a_column_of_their_own() {
    let field = json!({"type": "int64", "name": "io.debezium.time.NanoTimestamp"});
    let project = run(KEYED, &[described(field, mssql("c", row(1, 1_000_001_700), 1))]);
    assert_eq!(project.lines("t/current", &["v", "_v_nanos"]), ["1970-01-01T00:00:01.000001|700"]);
}

#[test]
fn declared_types_read_values_that_have_no_schema_block() {
    let columns =
        "columns = { v = 'decimal(6,3)', at = 'timestamp(us)', day = 'date', raw = 'binary', free = 'string' }";
    let values = |id, v| json!({"id": id, "v": v, "at": 1_500_000, "day": 1, "raw": "AQI=", "free": {"scale": 1, "value": "Dw=="}});
    // The first is a number too, and only the second shows that it is base64.
    let project =
        run(&format!("{KEYED}\n{columns}"), &[mssql("c", values(1, "+123"), 1), mssql("c", values(2, "MDk="), 2)]);
    let rest = "1970-01-01T00:00:01.500|1970-01-02|0102|1.5";
    assert_eq!(
        project.lines("t/current", &["v", "at", "day", "raw", "free"]),
        [format!("-303.689|{rest}"), format!("12.345|{rest}")]
    );
}

#[test]
fn a_widened_type_is_rewritten_and_an_incompatible_one_stops() {
    let change = |id, field, v: Value| described(field, mssql("c", row(id, v), id));
    let project =
        run(KEYED, &[change(1, json!({"type": "int32"}), 5.into()), change(2, json!({"type": "int32"}), 6.into())]);
    project.write("in/1", jsonl([&mssql("d", json!({"id": 2}), 3)]));
    project.once(2).ok();
    project.write(
        "in/2",
        jsonl([&change(4, json!({"type": "int64"}), (1u64 << 40).into()), &change(5, decimal(6, 1), "Dw==".into())]),
    );
    project.once(2).ok();
    assert_eq!(project.lines("t/current", &["id", "v"]), ["1|5.0", "4|1099511627776.0", "5|1.5"]);
    assert_eq!(project.table("t/history").len(), 5);

    project.write("in/3", jsonl([&change(6, json!({"type": "string"}), "six".into())]));
    project.once(2).fails(1, &["\"v\" changed from decimal(20,1) to string", "declare"]);
    project.write("pipeline.toml", files_config("", DEBEZIUM, "key = ['id']\ncolumns = { v = 'string' }"));
    project.once(2).ok();
    assert_eq!(project.lines("t/current", &["v"]), ["1.5", "1099511627776.0", "5.0", "six"]);
    project.command("verify", &[]).ok();
}

#[test]
fn columns_come_and_go_under_any_name() {
    let project = run(KEYED, &[mssql("c", json!({"id": 1, "gone": 1, "later": null}), 1)]);
    project.write(
        "in/1",
        jsonl([&mssql("c", json!({"ID": 2, "unit price": 3, "数量": 4, "_op": "mine", "later": true}), 2)]),
    );
    project.once(2).ok();
    for part in ["t/history", "t/current"] {
        assert_eq!(
            project.lines(part, &["id", "gone", "unit price", "数量", "_op_", "later"]),
            ["1|1|null|null|null|null", "2|null|3|4|mine|true"]
        );
    }
}

#[test]
fn omitted_values_are_filled_in_even_through_key_changes() {
    let full = |id, n| json!({"id": id, "v": "large", "n": n});
    let omitting = |id, n| json!({"id": id, "v": UNAVAILABLE, "n": n});
    let moved = |from, to, lsn| [postgres("d", json!({"id": from}), lsn), postgres("c", omitting(to, 0), lsn)];
    let mut messages =
        vec![postgres("c", full(1, 1), 10), postgres("u", omitting(1, 2), 20), postgres("u", omitting(1, 3), 30)];
    messages.extend([moved(1, 2, 40), moved(2, 3, 50), moved(3, 4, 60)].concat());
    messages.push(postgres("u", omitting(4, 4), 70));
    for first_run in [1, 2, 3, 5, messages.len()] {
        let project = run(KEYED, &messages[..first_run]);
        project.write("in/1", jsonl(&messages));
        project.once(4).ok();
        assert_eq!(project.lines("t/current", &["id", "v", "n"]), ["4|large|4"]);
        assert!(project.table("t/history").iter().all(|row| row["_op"] == "delete" || row["v"] == "large"));
        assert_eq!(project.count("t", "rejected"), 0);
    }
    // A late update takes the value of its own time.
    let project = run(KEYED, &[postgres("c", full(1, 1), 10), postgres("u", row(1, "newer"), 30)]);
    project.write("in/1", jsonl([&postgres("u", omitting(1, 2), 20)]));
    project.once(1).ok();
    assert_eq!(project.lines("t/history", &["n", "v"]), ["1|large", "2|large", "null|newer"]);
}

#[test]
fn a_table_with_no_key_keeps_each_identical_row_once() {
    let copy = [postgres("c", row(1, "a"), 10), postgres("c", row(2, "b"), 10), postgres("c", row(1, "a"), 10)];
    let delivery = [&copy[..], &[postgres("c", row(1, "a"), 20)]].concat();
    let project = run("", &delivery[..2]);
    project.append("in/0", &jsonl(delivery[2..].iter().chain(&delivery)));
    project.once(2).ok();
    assert_eq!(project.lines("t/history", &["v"]), ["a", "a", "a", "b"]);
    assert!(!project.path("lake/t/current").exists());
}

#[test]
fn messages_with_no_row_are_counted_apart() {
    let mut other = mssql("c", row(9, "z"), 2);
    other["source"]["table"] = "other".into();
    let rowless = [
        json!(null),
        json!({"schema": null, "payload": null}),
        json!({"ts_ms": 1}),
        json!({"status": "END", "id": "1:2", "event_count": 1}),
        json!({"source": {}, "databaseName": "shop", "ddl": "ALTER TABLE t", "tableChanges": []}),
        other.clone(),
    ];
    let project = run("from = 'dbo.T'\nkey = ['id']", &[&rowless[..], &[mssql("c", row(1, "a"), 1)]].concat());
    assert_eq!((project.count("t", "received"), &project.status()["sources"]["s"]["skipped"]), (1, &json!(6)));

    let project = Project::of_files("", DEBEZIUM, KEYED);
    project.write("in/0", jsonl([&mssql("c", row(1, "a"), 1), &other]));
    project.once(1).fails(1, &["would mix", "from = "]);
}

#[test]
fn a_dump_with_message_keys_needs_no_key_in_the_config() {
    let keyed = |change| json!({"topic": "shop.t", "key": {"id": 1}, "value": change});
    let project =
        run("", &[keyed(postgres("c", row(1, "a"), 10)), keyed(postgres("d", Value::Null, 20)), keyed(Value::Null)]);
    assert_eq!(
        (project.lines("t/history", &["id", "_op"]), project.table("t/current").len()),
        (vec!["1|delete".into(), "1|insert".into()], 0)
    );

    let project = Project::of_files("", DEBEZIUM, KEYED);
    project.write("in/0", jsonl([&postgres("d", Value::Null, 20)]));
    project.once(1).fails(1, &["no row and no key"]);
}

#[test]
fn keep_before_stores_old_values() {
    let mut update = mssql("u", row(1, "b"), 2);
    update["before"] = row(1, "a");
    let project = run("key = ['id']\nkeep_before = true", &[mssql("c", row(1, "x"), 1), update]);
    assert_eq!(project.lines("t/history", &["v", "_before"]), ["b|{\"id\":1,\"v\":\"a\"}", "x|null"]);
    project.command("changes", &["t", "--mode", "all-update-old", "--out", "all.parquet"]).ok();
    assert_eq!(
        joined(&delta::parquet_rows(&project.path("all.parquet")), &["_op", "v"]),
        ["insert|x", "update_old|a", "update|b"]
    );
}

#[test]
fn arrival_orders_changes_that_have_no_position() {
    let project = Project::of_files("", "format = 'debezium'\norder = 'arrival'", KEYED);
    let change =
        |v| jsonl([&json!({"op": "u", "after": row(1, v), "source": {"connector": "mysql", "file": "", "pos": 0}})]);
    project.write("in/10", change("c"));
    project.write("in/9", "/* a licence */\n".to_string() + &change("a") + &change("b"));
    project.once(3).ok();
    assert_eq!(project.lines("t/current", &["v"]), ["c"]);
    project.append("in/9", &change("d"));
    project.once(2).ok();
    assert_eq!((project.lines("t/current", &["v"]), project.table("t/history").len()), (vec!["d".into()], 4));
}

#[test]
fn the_members_of_an_envelope_may_come_in_any_order() {
    let mut rng = fastrand::Rng::with_seed(1);
    let changes: Vec<_> = (0..600).map(|lsn| mssql(["c", "u", "d"][rng.usize(..3)], row(lsn % 9, lsn), lsn)).collect();
    let mut members: Vec<_> = changes[0].as_object().unwrap().keys().collect();
    let shuffled = changes.iter().map(|change| {
        if rng.u8(..4) == 0 {
            rng.shuffle(&mut members);
        }
        serde_json::Value::from_iter(members.iter().map(|name| (*name, change[name].clone())))
    });
    let [usual, shuffled] = [changes.clone(), shuffled.collect()].map(|messages| {
        let project = Project::of_files("", "format = 'debezium'", "key = ['id']");
        project.write("in/log", jsonl(&messages));
        project.once(1).ok();
        project.lines("t/history", &["id", "v", "_op", "_time"])
    });
    assert_eq!((usual.len(), &usual), (changes.len(), &shuffled));
}
