//! One module for each command, or family of them.

mod check;
mod demo;
mod init;
mod profile;
mod read;
mod run;
mod status;

use std::io::Write;

use clap::CommandFactory;
use tidewell_dataflows::Plan;
use tidewell_model::Result;
use tidewell_queries::Period;

use crate::cli::{Cli, Command};

pub fn execute(command: Command) -> Result<()> {
    match command {
        Command::Demo { dir } => demo::demo(&dir),
        Command::Run(arguments) => run::run(&arguments),
        Command::Init { sources } => print(&init::config_for(&sources)?),
        Command::Check { config } => check::check(&Plan::load(&config)?),
        Command::Status { config, json } => status::status(&Plan::load(&config)?, json),
        Command::Snapshot { config, out, as_of, table } => read::snapshot(&Plan::load(&config)?, &out, as_of, &table),
        Command::Changes { config, table, from, to, mode, out } => {
            read::changes(&Plan::load(&config)?, &table, mode.into(), &Period::new(from, to), out)
        }
        Command::Explain { config, table, key } => read::explain(&Plan::load(&config)?, &table, &key),
        Command::Verify { config } => check::verify(&Plan::load(&config)?),
        Command::Rebuild { config } => check::rebuild(&Plan::load(&config)?),
        Command::Reload { config, table } => run::reload(Plan::load(&config)?, table),
        Command::Profile { config, messages } => profile::profile(&Plan::load(&config)?, messages),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tidewell", &mut script);
            print(&String::from_utf8(script)?)
        }
    }
}

/// Unlike `print!`, this does not panic when stdout is closed.
fn print(text: &str) -> Result<()> {
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}
