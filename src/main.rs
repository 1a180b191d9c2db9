//! The `tidewell` command.

mod cli;
mod commands;
mod metrics;
mod terminal;

use std::process::ExitCode;

use clap::Parser;
use tidewell_model::Fault;

/// Arrow buffers are made on one worker and freed on another, which the system allocator does slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let cli = cli::Cli::parse();
    terminal::start_logging(cli.log_format);
    // Other workers would wait for a panicked one for ever.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(1);
    }));
    match commands::execute(cli.command) {
        Ok(()) => ExitCode::SUCCESS,
        // Whatever was reading our output has all that it wants.
        Err(error) if error.summary().starts_with("Broken pipe") => ExitCode::SUCCESS,
        Err(error) => {
            terminal::report_error(&error, cli.log_format);
            ExitCode::from(if error.fault() == Fault::Usage { 2 } else { 1 })
        }
    }
}
