//! Tidewell as a library: run a pipeline, build on its tables with differential's operators, and have the results
//! committed with them. `docs/library.md` is the guide, and `examples/revenue_by_city.rs` a whole program.

mod cli;
#[doc(hidden)]
pub mod command_line;
mod commands;
mod metrics;
mod terminal;

pub use differential_dataflow;
pub use tidewell_dataflows::{
    Cluster, Control, Datum, Limits, Options, Outcome, Plan, Program, Progress, Row, Rows, Tables, run,
};
pub use tidewell_model::{Error, Result};
