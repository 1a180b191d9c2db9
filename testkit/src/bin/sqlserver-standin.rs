//! Serves the SQL Server stand-in until the process is stopped.

use std::path::PathBuf;

use clap::Parser;
use tidewell_testkit::sqlserver::StandIn;

/// A stand-in for SQL Server. Log in as `sa` with the password `Standin-1`.
#[derive(Parser)]
struct Arguments {
    /// The address to listen on.
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:1433")]
    listen: String,
    /// Writes the server's certificate here, for clients that verify it.
    #[arg(long, value_name = "FILE")]
    certificate: Option<PathBuf>,
}

fn main() -> std::io::Result<()> {
    let arguments = Arguments::parse();
    let server = StandIn::listen(&arguments.listen)?;
    if let Some(path) = arguments.certificate {
        std::fs::write(path, server.certificate_pem())?;
    }
    println!("listening on {}", server.address());
    loop {
        std::thread::park();
    }
}
