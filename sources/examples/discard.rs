//! Reads a topic and throws it away: the rate that `testkit/kafka_rate.py` compares the pipeline with.

use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [brokers, topic, partitions, messages] = arguments.as_slice() else {
        return Err("usage: discard BROKERS TOPIC PARTITIONS MESSAGES".into());
    };
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", brokers).set("group.id", "discard").set("enable.auto.commit", "false");
    // By default a consumer whose queue has filled pauses for a second.
    config.set("fetch.queue.backoff.ms", "5").set("fetch.wait.max.ms", "20");
    let (consumer, mut assignment): (BaseConsumer, _) = (config.create()?, TopicPartitionList::new());
    consumer.fetch_metadata(Some(topic), Duration::from_secs(10))?;
    assignment.add_partition_range(topic, 0, partitions.parse::<i32>()? - 1);
    assignment.set_all_offsets(Offset::Offset(0))?;
    consumer.assign(&assignment)?;
    consumer.iter().take(messages.parse()?).try_for_each(|message| message.map(drop))?;
    // Closing takes time that is no part of the rate.
    std::process::exit(0)
}
