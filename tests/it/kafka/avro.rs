//! The registry's part. `tests/avro` compares Avro from another encoder with JSON.

use std::sync::atomic::{AtomicBool, Ordering};

use tidewell_testkit::kafka::{Broker, HttpServer, Message, PASSWORD, USER};

use super::*;

/// Schema 1 is a reading. Schema 2 widens its value, and adds a unit whose type another subject defines.
fn registry(is_up: Arc<AtomicBool>) -> HttpServer {
    let reading = |value: &str, more: &[Value]| {
        let at = json!({"name": "at", "type": {"type": "long", "logicalType": "timestamp-millis"}});
        json!({"type": "record", "name": "Reading", "fields": ([&[at, json!({"name": "value", "type": value})], more].concat())}).to_string()
    };
    HttpServer::start(move |path| match path {
        _ if !is_up.load(Ordering::SeqCst) => (503, Value::Null),
        "/schemas/ids/1" => (200, json!({"schema": reading("int", &[])})),
        "/schemas/ids/2" => {
            let references = json!([{"name": "Unit", "subject": "units/si", "version": 1}]);
            (
                200,
                json!({"schema": reading("long", &[json!({"name": "unit", "type": ["null", "Unit"]})]), "references": references}),
            )
        }
        "/subjects/units%2Fsi/versions/1" => {
            (200, json!({"schema": r#"{"type": "enum", "name": "Unit", "symbols": ["m", "kg"]}"#}))
        }
        _ => (404, json!({"error_code": 40403})),
    })
}

fn framed(key: &str, schema: u8, avro: &[u8]) -> Message {
    Message { value: Some([&[0, 0, 0, 0, schema], avro].concat()), ..message("in.t", key, "") }
}

fn project(broker: &Broker, registry: &HttpServer, password: &str) -> Project {
    let keys = format!(
        "format = 'avro'\nmax_lateness = 0\nschema_registry = '{}'\nschema_registry_login = '{USER}:{password}'",
        registry.url
    );
    Project::new(&config(broker, &format!("{keys}\n[tables.t]\nsource = 's'\ntime = 'at'")))
}

#[test]
fn a_schema_evolves_and_a_registry_that_is_away_is_waited_for() {
    let (broker, is_up) = (Broker::default(), Arc::new(AtomicBool::new(true)));
    let project = project(&broker, &registry(is_up.clone()), PASSWORD);
    broker.create("in.t", 1);
    broker.send([framed("a", 1, &[2, 14]), framed("b", 1, &[2]), framed("b", 9, &[2, 14])]);
    let running = project.start(&[]);
    wait_for_rows(&project, 1);
    is_up.store(false, Ordering::SeqCst);
    broker.send([framed("b", 2, &[4, 0x80, 0x80, 0x80, 0x80, 0x20, 2, 2])]);
    eventually("the run says so", || running.log().contains("answered 503"));
    is_up.store(true, Ordering::SeqCst);
    wait_for_rows(&project, 2);
    running.interrupt().ok();
    assert_eq!(project.lines("t/current", &["message_key", "value", "unit"]), ["a|7|null", "b|4294967296|kg"]);
    let reasons = project.lines("_rejects", &["reason"]);
    assert!(reasons[0].contains("does not fit its schema") && reasons[1].contains("no schema 9"), "{reasons:?}");
}

#[test]
fn a_registry_that_refuses_the_login_is_an_error() {
    let broker = Broker::default();
    broker.create("in.t", 1);
    broker.send([framed("a", 1, &[2, 14])]);
    let project = project(&broker, &registry(Arc::new(true.into())), "battery-staple");
    for ended in [project.command("check", &[]), project.command("run", &[])] {
        assert!(!format!("{ended:?}").contains("battery"));
        ended.fails(1, &["could not ask the schema registry", "401"]);
    }
}
