//! The `tidewell` command, from its arguments to its exit code.

use std::process::ExitCode;

use clap::Parser;
use tidewell_model::{Fault, damage};

use crate::{cli, commands, terminal};

pub fn main() -> ExitCode {
    let cli = cli::Cli::parse();
    terminal::start_logging(cli.log_format);
    // Other workers would wait for a panicked one for ever.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        match damage::cause_of_panic() {
            Some(error) => terminal::report_error(&error, cli.log_format),
            None => report(panic),
        }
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
