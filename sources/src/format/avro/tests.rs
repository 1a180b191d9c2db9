use std::time::Instant;

use bumpalo::Bump;
use serde_json::json;
use tidewell_model::Result;

use super::{Reader, Schema};

/// A message as text, or as JSON if it is nested.
fn read(schema: &serde_json::Value, bytes: &[u8]) -> Result<String> {
    let (schema, arena) = (Schema::parse(&schema.to_string(), &[])?, Bump::new());
    let mut reader = Reader::new(&schema, bytes, &arena);
    let text = reader.value(schema.root)?.text()?.into_owned();
    reader.finish().map(|()| text)
}

fn linked_list() -> serde_json::Value {
    json!({"type": "record", "name": "Link", "namespace": "test", "fields": [
        {"name": "value", "type": {"type": "map", "values": ["null", "bytes", "double"]}},
        {"name": "next", "type": ["null", "Link"]},
    ]})
}

#[test]
fn values_are_read_as_the_specification_encodes_them() {
    let longs = json!({"type": "array", "items": "long"});
    let cases: [(_, &[u8], _); _] = [
        (json!("long"), &[0x7f], "-64"),
        (json!("long"), &[0x80, 0x01], "64"),
        (json!("long"), &[0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x01], "-9223372036854775808"),
        (json!(["null", "string"]), &[2, 2, b'a'], "a"),
        (json!({"type": "enum", "name": "E", "symbols": ["A", "B"]}), &[2], "B"),
        (longs.clone(), &[4, 6, 0x36, 0], "[3,27]"),
        (longs, &[3, 4, 6, 0x36, 2, 1, 0], "[3,27,-1]"),
        (
            linked_list(),
            &[2, 2, b'k', 2, 2, 255, 0, 2, 0, 0],
            r#"{"value":{"k":"/w=="},"next":{"value":{},"next":null}}"#,
        ),
    ];
    for (schema, bytes, wanted) in cases {
        assert_eq!(read(&schema, bytes).unwrap(), wanted, "{schema}");
    }
}

#[test]
fn a_message_that_would_never_end_is_refused() {
    let nulls = read(&json!({"type": "array", "items": "null"}), &[0xfe, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f, 0]);
    let deep = read(&linked_list(), &[0, 2].repeat(100_000));
    for refused in [nulls, deep] {
        assert!(refused.unwrap_err().summary().contains("too large, or nested too deep"));
    }
}

#[test]
fn a_schema_that_doubles_at_each_step_is_refused() {
    let level = |inner, depth: u32| {
        let fields = json!([{"name": "a", "type": inner}, {"name": "b", "type": format!("T{}", depth - 1)}]);
        json!({"type": "record", "name": format!("T{depth}"), "fields": fields})
    };
    let wide: Vec<_> = (0..100).map(|field| json!({"name": format!("f{field}"), "type": "null"})).collect();
    let schema = (1..30).fold(json!({"type": "record", "name": "T0", "fields": wide}), level);
    assert!(read(&schema, &[]).unwrap_err().summary().contains("more than 100000 fields"));
}

/// `TIDEWELL_FUZZ_SECONDS` runs this for that long, on a new seed.
#[test]
fn random_bytes_are_refused_or_read_as_json() {
    let seconds = std::env::var("TIDEWELL_FUZZ_SECONDS").ok().map(|seconds| seconds.parse::<u64>().unwrap());
    let (mut rng, started) = (seconds.map_or(fastrand::Rng::with_seed(5), |_| fastrand::Rng::new()), Instant::now());
    let (mut tried, mut readable) = (0, 0);
    while seconds.map_or(tried < 5000, |seconds| started.elapsed().as_secs() < seconds) {
        let length = rng.usize(..[8, 40][tried % 2]);
        let bytes: Vec<_> = (0..length).map(|_| [0, 0, 2, 2, 4, rng.u8(..)][rng.usize(..6)]).collect();
        if let Ok(json) = read(&linked_list(), &bytes) {
            assert!(serde_json::from_str::<serde_json::Value>(&json).is_ok(), "{bytes:?}");
            readable += 1;
        }
        tried += 1;
    }
    println!("avro: {tried} inputs");
    assert!(readable > 10);
}
