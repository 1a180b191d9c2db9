//! Following a rowversion column without missing a late commit.
//!
//! A row takes its rowversion when it is written, not when it is committed. Only those below the lowest one that is
//! still uncommitted are settled, so a poll reads from the last such bound up to the next.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tidewell_model::Result;

use crate::sqlserver::column::Column;
use crate::sqlserver::connection::Connection;
use crate::sqlserver::sql::Query;

pub fn bound(connection: &mut Connection) -> Result<String> {
    Ok(connection.row(&Query::new("SELECT MIN_ACTIVE_ROWVERSION()", []))?.text(0))
}

/// Only a restore makes the bound fall.
pub fn has_gone_back(connection: &mut Connection, mark: &str) -> Result<bool> {
    Ok(BASE64_STANDARD.decode(bound(connection)?)? < BASE64_STANDARD.decode(mark)?)
}

pub fn between(column: &Column, from: &str, below: &str, query: &mut Query) -> String {
    let version = column.within("t");
    format!("{version} >= {} AND {version} < {}", column.bind(from, query), column.bind(below, query))
}
