//! Following a rowversion column without missing a late commit.
//!
//! A row takes its rowversion when it is written, not when it is committed. Only those below the lowest one that is
//! still uncommitted are settled, so a poll reads from the last such bound up to the next.

use tidewell_model::Result;

use crate::sqlserver::column::Column;
use crate::sqlserver::connection::Connection;
use crate::sqlserver::sql::Query;

pub fn bound(connection: &mut Connection) -> Result<String> {
    Ok(connection.row(&Query::new("SELECT MIN_ACTIVE_ROWVERSION()", []))?.text(0))
}

pub fn between(column: &Column, from: &str, below: &str, query: &mut Query) -> String {
    let version = column.within("t");
    format!("{version} >= {} AND {version} < {}", column.bind(from, query), column.bind(below, query))
}
