//! `tidewell demo`: a small shop's order changes and courier events, disordered and repeated as real ones are.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tidewell_dataflows::Plan;
use tidewell_model::{Context, Error, Result};

use super::{print, read, run};
use crate::cli::RunArgs;

const CONFIG: &str = include_str!("demo.toml");
const ORDERS: i64 = 2000;
const START_MILLIS: i64 = 1_767_258_000_000;

pub fn demo(dir: &Path) -> Result<()> {
    let config = dir.join("pipeline.toml");
    let is_ours = || fs::read_to_string(&config).is_ok_and(|text| text.lines().next() == CONFIG.lines().next());
    if dir.read_dir().is_ok_and(|mut entries| entries.next().is_some()) && !is_ours() {
        return Err(
            Error::usage(format!("{} has other files in it", dir.display())).hint("Name a new folder for the demo.")
        );
    }
    // A second run leaves what the user may have edited.
    if !config.exists() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (orders, couriers) =
            (deliver(order_changes(&mut rng), &mut rng), deliver(courier_events(&mut rng), &mut rng));
        let files = [("in/orders.jsonl", orders.as_str()), ("in/couriers.jsonl", &couriers), ("pipeline.toml", CONFIG)];
        let write = || {
            fs::create_dir_all(dir.join("in"))
                .and_then(|()| files.iter().try_for_each(|(name, text)| fs::write(dir.join(name), text)))
        };
        write().context(|| format!("could not write to {}", dir.display()))?;
    }
    let shown = config.display();
    print(&format!("{}/in has a shop's changes and events, out of order and some of them twice.\n\n", dir.display()))?;
    print(&format!("$ tidewell run {shown} --once\n"))?;
    run::run(&RunArgs { config: config.clone(), once: true, ..RunArgs::default() })?;
    print(&format!("\n$ tidewell explain {shown} orders 7\n"))?;
    read::explain(&Plan::load(&config)?, "orders", &["7".to_string()])?;
    print(&format!(
        "\nThe Delta tables are in {}/lake. Edit {shown}, or try:\n  tidewell status {shown}\n  \
         tidewell snapshot {shown} --out snapshot --as-of 2026-01-01T09:10:00Z\n  \
         tidewell changes {shown} orders --mode net --out net.csv\n",
        dir.display()
    ))
}

/// Debezium messages with their times.
fn order_changes(rng: &mut fastrand::Rng) -> Vec<(i64, Value)> {
    let mut changes = Vec::new();
    for id in 1..=ORDERS {
        let city = ["Oslo", "Lima", "Kraków", "São Paulo"][rng.usize(..4)];
        let amount = format!("{}.{:02}", rng.u32(5..300), rng.u32(..100));
        let row = |status| json!({"order_id": id, "city": city, "amount": amount, "status": status});
        let steps = match id % 10 {
            0 => vec![("c", Value::Null, row("new")), ("d", row("new"), Value::Null)],
            1..=3 => vec![("c", Value::Null, row("new")), ("u", row("new"), row("paid"))],
            _ => {
                vec![("c", Value::Null, row("new")), ("u", row("new"), row("paid")), ("u", row("paid"), row("shipped"))]
            }
        };
        for (step, (op, before, after)) in (0..).zip(steps) {
            let elapsed = id * 1000 + step * 60_001;
            let lsn = format!("00000027:{elapsed:08x}:0001");
            let source = json!({
                "connector": "sqlserver", "db": "Shop", "schema": "dbo", "table": "Orders",
                "ts_ms": START_MILLIS + elapsed, "commit_lsn": lsn, "change_lsn": lsn, "event_serial_no": 1,
            });
            changes.push((elapsed, json!({"before": before, "after": after, "source": source, "op": op})));
        }
    }
    changes
}

fn courier_events(rng: &mut fastrand::Rng) -> Vec<(i64, Value)> {
    let event = |number: i64| {
        let (elapsed, state) = (number * 700, ["waiting", "riding", "delivered"][rng.usize(..3)]);
        let at = chrono::DateTime::from_timestamp_millis(START_MILLIS + elapsed);
        (elapsed, json!({"event_id": format!("e{number}"), "courier_id": rng.u32(1..=40), "at": at, "state": state}))
    };
    (1..=3000).map(event).collect()
}

/// JSON lines as a network delivers them: each a little delayed, and one in twenty twice.
fn deliver(messages: Vec<(i64, Value)>, rng: &mut fastrand::Rng) -> String {
    let mut arrivals = Vec::new();
    for (time, message) in &messages {
        let copies = 1 + usize::from(rng.u8(..20) == 0);
        arrivals.extend((0..copies).map(|_| (time + rng.i64(0..4000), format!("{message}\n"))));
    }
    arrivals.sort();
    arrivals.into_iter().map(|(_, line)| line).collect()
}
