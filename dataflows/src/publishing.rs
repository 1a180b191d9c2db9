//! The sinks' threads. They follow the lake's commits, in the process that makes those.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use tidewell_model::Result;
use tidewell_model::record::LakeState;
use tidewell_publishers::{Publisher, Sink};
use tidewell_sinks::Lake;

use crate::Control;

/// Dropping it lets each sink catch up, and waits for that. A sink that can't fails the run.
pub(crate) struct Publishing(Vec<(Sender<()>, JoinHandle<()>)>);

impl Publishing {
    pub fn start(sinks: &[Sink], lake: &Lake, state: &LakeState, control: &Arc<Control>) -> Result<Self> {
        let mut publishing = Self(Vec::new());
        for sink in sinks {
            let (publisher, control, (end, ended)) = (Publisher::new(sink, lake, state)?, control.clone(), channel());
            let follow = move || _ = control.ok(publisher.follow(|| control.progress().lake, &ended));
            publishing.0.push((end, std::thread::Builder::new().name(format!("sink {}", sink.name)).spawn(follow)?));
        }
        Ok(publishing)
    }
}

impl Drop for Publishing {
    fn drop(&mut self) {
        let (_, threads): (Vec<_>, Vec<_>) = self.0.drain(..).map(|(end, thread)| (drop(end), thread)).unzip();
        threads.into_iter().for_each(|thread| _ = thread.join());
    }
}
