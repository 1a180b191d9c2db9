//! Publishes each change in a lake's history to Kafka, once and in order for its key.
//!
//! A sink follows the lake and never holds it up. It publishes some commits at a time, as one *step*:
//!
//! 1. It notes in the lake which commits the step has, and where the topics' partitions end.
//! 2. It sends the step's changes in order of position, each with an id in a header.
//! 3. It notes in the lake that the step is done.
//!
//! After a crash or an outage between 1 and 3, it reads the topics back from the noted offsets, and sends only the
//! changes whose ids are not there. Kafka's transactions see to it that nothing of the earlier attempt lands later.

mod config;
mod failure;
mod message;
mod progress;
mod publisher;
mod read_back;
mod report;
mod session;

pub use config::{Config, Sink};
pub use publisher::Publisher;
