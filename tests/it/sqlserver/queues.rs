//! The modes `audit` and `broker`, each set up with the script that `check` prints, and `kafka`.

use tidewell_testkit::kafka::{Broker, Message};

use super::*;

const SEND: &str = "DECLARE @dialog uniqueidentifier;
    BEGIN DIALOG @dialog FROM SERVICE [dbo.tidewell] TO SERVICE 'dbo.tidewell' WITH ENCRYPTION = OFF;";

fn set_up(mut shop: Shop, mode: &str, tables: &[&str]) -> Shop {
    shop.configure(&format!("mode = \"{mode}\""), tables);
    assert_says(&shop.ends_with(1, "run --once"), &["`tidewell check CONFIG` prints"]);
    shop.follow_advice();
    assert!(!shop.ends_with(0, "check").contains("warn"));
    shop.run();
    shop
}

#[test]
fn keys_are_read_back_in_batches() {
    for mode in ["audit", "broker"] {
        let schema = "
            CREATE TABLE orders (id varchar(9), day datetime, hash binary(2), item text, at datetime2,
                PRIMARY KEY (id, day, hash));
            INSERT INTO orders VALUES ('a', '2020-01-01T00:00:00.003', 0x0102, 'x', '2020-01-01T00:00:00.1234567')";
        let mut shop = set_up(Shop::new(schema), mode, &["orders"]);
        shop.apply("UPDATE orders SET item = 'y'; UPDATE orders SET at = at");
        shop.apply("UPDATE orders SET id = 'A'");
        shop.apply(
            "DELETE FROM orders; INSERT INTO orders (id, day, hash) VALUES ('gone', '2020-01-01', 0x00);
                DELETE FROM orders",
        );
        let expected = ["read|a|x|700", "update|a|y|700", "delete|a|y|700", "insert|A|y|700", "delete|A|y|700"];
        assert_eq!(shop.changes("orders", "all", "_op, id, item, _at_nanos"), expected, "{mode}");
        shop.apply("INSERT INTO orders (id, day, hash) SELECT value, '2020-01-01', 0x00 FROM GENERATE_SERIES(1, 400)");
        shop.assert_equal("orders", "id");
        assert_says(&shop.run(), &["Nothing new"]);
    }
}

#[test]
fn a_query_joins_related_data() {
    let schema = format!(
        "{ORDERS} CREATE TABLE prices (item varchar(20) PRIMARY KEY, price money);
         INSERT INTO prices VALUES ('tea', 2.5)"
    );
    let query = "query = \"SELECT o.id, p.price FROM orders o JOIN prices p ON p.item = o.item -- priced ones only\"";
    let mut shop = set_up(Shop::new(&schema), "audit", &[&format!("orders\n{query}")]);
    shop.apply("INSERT INTO orders VALUES (1, 'tea'), (2, 'jam')");
    shop.apply("UPDATE orders SET item = 'jam'");
    assert_eq!(shop.changes("orders", "all", "_op, id, price"), ["insert|1|2.5", "delete|1|2.5"]);
}

#[test]
fn an_audit_row_that_commits_late_is_not_skipped() {
    let mut shop = set_up(Shop::on_standin(ORDERS), "audit", &["orders"]);
    let mut slow = Client::connect(&shop.connection).unwrap();
    shop.sql.run("INSERT INTO orders VALUES (1, 'early')");
    slow.run("BEGIN TRAN; INSERT INTO orders VALUES (2, 'slow')");
    shop.apply("INSERT INTO orders VALUES (3, 'quick')");
    slow.run("COMMIT");
    shop.run();
    assert_eq!(shop.history(), ["insert|1|early", "insert|2|slow", "insert|3|quick"]);
}

#[test]
fn a_crash_loop_loses_no_message_and_leaves_the_queue_enabled() {
    let mut shop = set_up(Shop::on_standin(ORDERS), "broker", &["orders"]);
    shop.sql.run("INSERT INTO orders VALUES (1, 'a')");
    for _ in 0..6 {
        shop.sql.run(&on_read("orders", 1, "error 823"));
        shop.ends_with(1, "run --once");
    }
    assert_eq!(shop.sql.run("SELECT COUNT(*) FROM tidewell"), ["2"]);
    eventually("the message is read", || {
        shop.run().contains("Nothing new") && shop.sql.run("SELECT COUNT(*) FROM tidewell") == ["0"]
    });
    assert_eq!(shop.history(), ["insert|1|a"]);

    shop.sql.run("ALTER QUEUE tidewell WITH POISON_MESSAGE_HANDLING (STATUS = ON)");
    assert_says(&shop.ends_with(1, "run --once"), &["five crashes"]);
    shop.follow_advice();
    shop.run();
}

#[test]
fn messages_stay_in_the_queue_until_the_lake_commits() {
    let mut shop = set_up(Shop::on_standin(ORDERS), "broker", &["orders"]);
    shop.project.write("pipeline.toml", read(&shop.project.path("pipeline.toml")).replace("20ms", "1h"));
    shop.sql.run(&format!(
        "INSERT INTO orders VALUES (1, 'a'); CREATE TABLE seen (id int); {}",
        on_read("orders", 1, "INSERT INTO seen VALUES (1)")
    ));
    let running = shop.start();
    eventually("the message is read", || !shop.sql.run("SELECT id FROM seen").is_empty());
    assert_eq!(shop.project.count("orders", "received"), 0);
    drop(running);
    assert_eq!(shop.sql.run("SELECT COUNT(*) FROM tidewell"), ["2"]);
    eventually("the message is read", || shop.run().contains("Nothing new") && shop.history() == ["insert|1|a"]);
}

#[test]
fn a_bad_message_is_set_aside() {
    let mut shop = set_up(Shop::new(ORDERS), "broker", &["orders"]);
    let bodies =
        ["N'<xml/>'", "N'{\"id\": \"one\"}'", "N'{\"other\": 1}'", "N'{\"_table\": \"dbo.items\"}'", "'{\"ID\": 1}'"];
    let sends = bodies.map(|body| format!("SEND ON CONVERSATION @dialog ({body});")).concat();
    let printed = shop.apply(&format!("INSERT INTO orders VALUES (1, 'a'); {SEND} {sends}"));
    assert_says(&printed, &["3 rejected rows", "1 message held no row"]);
    assert_eq!(
        (shop.history(), shop.sql.run("SELECT COUNT(*) FROM tidewell")),
        (vec!["insert|1|a".into()], vec!["0".into()])
    );
}

#[test]
fn keys_from_a_kafka_topic_are_read_back_once() {
    let (mut shop, broker) =
        (Shop::new(&format!("{ORDERS} INSERT INTO orders VALUES (1, 'a'), (2, 'b')")), Broker::default());
    broker.create("keys", 2);
    let (address, prefix) = (&broker.relay.address, &broker.prefix);
    let kafka =
        format!("mode = 'kafka'\nevery = '10ms'\nkafka = {{ brokers = '{address}', topics = ['{prefix}.keys'] }}");
    shop.configure(&kafka, &["orders"]);
    shop.ends_with(0, "check");
    shop.run();
    let message = |partition, key: Option<&str>, value: Option<&str>| {
        let [key, value] = [key, value].map(|text| text.map(|text| text.as_bytes().to_vec()));
        Message { topic: "keys".into(), partition, key, value, ..Message::default() }
    };
    shop.sql.run("UPDATE orders SET item = 'c'; DELETE FROM orders WHERE id = 2");
    broker.send([
        message(0, None, Some(r#"{"id": 1, "event": "changed"}"#)),
        message(1, Some(r#"{"id": 2}"#), None),
        message(1, None, Some("not JSON")),
    ]);
    assert_says(&shop.run(), &["1 rejected row went"]);
    assert_eq!(sorted(shop.history()), ["delete|2|b", "read|1|a", "read|2|b", "update|1|c"]);
    assert_says(&shop.apply("UPDATE orders SET item = 'd'"), &["Nothing new"]);
    let _running = shop.start();
    broker.send([message(0, None, Some(r#"{"id": "1"}"#))]);
    shop.wait_for_rows("orders", 5);
    shop.assert_equal("orders", "id, item");
}
