//! Errors as SQL Server numbers them.

use std::fmt::{self, Display};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug)]
pub enum Error {
    /// Goes to the client, and the session carries on.
    Sql { number: u32, message: String },
    /// Ends the session.
    Disconnected,
}

pub fn error(number: u32, message: impl Display) -> Error {
    Error::Sql { number, message: message.to_string() }
}

/// For valid T-SQL that lies outside the stand-in's subset.
pub fn unsupported(what: impl Display) -> Error {
    error(50000, format!("The stand-in does not support {what}."))
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sql { number, message } => write!(f, "{number}: {message}"),
            Self::Disconnected => f.write_str("disconnected"),
        }
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(_: std::io::Error) -> Self {
        Self::Disconnected
    }
}

impl From<bytes::TryGetError> for Error {
    fn from(_: bytes::TryGetError) -> Self {
        error(4002, "The incoming tabular data stream (TDS) protocol stream is incorrect.")
    }
}

impl From<sqlparser::parser::ParserError> for Error {
    fn from(cause: sqlparser::parser::ParserError) -> Self {
        error(102, format!("Incorrect syntax: {cause}"))
    }
}

impl From<rusqlite::Error> for Error {
    fn from(cause: rusqlite::Error) -> Self {
        let text = cause.to_string();
        // An error raised in one of our functions comes back through SQLite as its text.
        if let Some((number, message)) = text.split_once(": ")
            && let Ok(number) = number.parse()
        {
            return error(number, message);
        }
        match text.split(' ').next() {
            Some("UNIQUE") => error(2627, "Violation of a unique constraint. Cannot insert duplicate key."),
            Some("NOT") => error(515, "Cannot insert the value NULL; the column does not allow nulls."),
            _ => error(50000, format!("The stand-in's engine failed: {text}")),
        }
    }
}
