//! A small blocking client with which tests set up a server, real or not.

use futures_util::TryStreamExt;
use tiberius::{ColumnData, Config};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};
use tokio_util::compat::{Compat, TokioAsyncWriteCompatExt};

pub struct Client {
    client: tiberius::Client<Compat<TcpStream>>,
    runtime: Runtime,
}

impl Client {
    /// Connects with an ADO.NET connection string.
    pub fn connect(connection: &str) -> tiberius::Result<Self> {
        let mut config = Config::from_ado_string(connection)?;
        config.command_timeout(None);
        config.packet_size(16_383);
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let client = runtime.block_on(async {
            let socket = TcpStream::connect(config.get_addr()).await?;
            socket.set_nodelay(true)?;
            tiberius::Client::connect(config, socket.compat_write()).await
        })?;
        Ok(Self { client, runtime })
    }

    /// Runs a batch. Returns the rows of its last result, each as its values with `|` between them.
    pub fn try_run(&mut self, batch: &str) -> tiberius::Result<Vec<String>> {
        let mut results =
            self.runtime.block_on(async { self.client.simple_query(batch).await?.into_results().await })?;
        let line = |row: tiberius::Row| row.into_iter().map(show).collect::<Vec<_>>().join("|");
        Ok(results.pop().unwrap_or_default().into_iter().map(line).collect())
    }

    /// Reads a query's rows and throws them away, which is as fast as the driver goes. Returns how many there were.
    pub fn discard(&mut self, query: &str) -> tiberius::Result<u64> {
        self.runtime.block_on(async {
            let (mut items, mut count) = (self.client.simple_query(query).await?, 0);
            while let Some(item) = items.try_next().await? {
                count += u64::from(item.as_row().is_some());
            }
            Ok(count)
        })
    }

    /// Runs a script whose batches are parted by lines that say `GO`, and panics if the server refuses one.
    #[track_caller]
    pub fn run(&mut self, script: &str) -> Vec<String> {
        let lines: Vec<_> = script.lines().collect();
        let mut rows = Vec::new();
        for batch in lines.split(|line| line.trim() == "GO").map(|lines| lines.join("\n")) {
            match self.try_run(&batch) {
                Ok(last) => rows = last,
                Err(error) => panic!("{error}\nin: {batch}"),
            }
        }
        rows
    }
}

/// Shows numbers, text and bytes plainly. Cast anything else to one of those.
fn show(value: ColumnData) -> String {
    let shown = match value {
        ColumnData::Bit(flag) => flag.map(|flag| u8::from(flag).to_string()),
        ColumnData::U8(number) => number.map(|number| number.to_string()),
        ColumnData::I16(number) => number.map(|number| number.to_string()),
        ColumnData::I32(number) => number.map(|number| number.to_string()),
        ColumnData::I64(number) => number.map(|number| number.to_string()),
        ColumnData::Numeric(number) => number.map(|number| number.to_string()),
        ColumnData::String(text) => text.map(String::from),
        ColumnData::Binary(bytes) => bytes.map(|bytes| format!("0x{}", hex::encode_upper(bytes))),
        other => Some(format!("{other:?}")),
    };
    shown.unwrap_or("null".into())
}
