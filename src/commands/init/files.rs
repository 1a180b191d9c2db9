//! Tells the format of some files from how the first one starts.

use std::path::Path;

use tidewell_model::{Error, Result};
use tidewell_sources::{Format, files, table_name};

use super::{Found, list};

pub(super) fn find(arguments: &[String]) -> Result<Found> {
    let pattern = |argument: &String| match Path::new(argument) {
        path if path.is_dir() => format!("{}/*", glob::Pattern::escape(argument.trim_end_matches('/'))),
        path if path.exists() => glob::Pattern::escape(argument),
        _ => argument.clone(),
    };
    let patterns: Vec<_> = arguments.iter().map(pattern).collect();
    let Some((name, start)) = files::peek(&std::env::current_dir()?, &patterns)? else {
        return Err(Error::usage(format!("no file with anything in it matches {}", arguments.join(" "))));
    };
    let format = format_of(&start, &name);
    let stem = name.rsplit('/').next().and_then(|name| name.split('.').next()).unwrap_or_default();
    let stem = stem.trim_end_matches(|c: char| !c.is_alphabetic());
    let settings = format!(
        "kind = \"files\"\npaths = {}  # globs; new and growing files are followed\nformat = \"{}\"\n",
        list(&patterns),
        format.name()
    );
    Ok(Found {
        shown: settings.clone(),
        settings,
        format,
        name: table_name(if stem.is_empty() { "rows" } else { stem }),
        has_tables: format.names_tables(),
    })
}

pub(super) fn format_of(start: &str, name: &str) -> Format {
    let first = start.trim_start_matches('\u{feff}').trim_start();
    let is_json = first.starts_with(['{', '[']) || first.starts_with("/*") || first.starts_with("null");
    let has = |text: &str| start.contains(text);
    let starts_with_lsn = || {
        first
            .split([',', ';', '\t', '|'])
            .next()
            .is_some_and(|field| field.len() >= 20 && tidewell_sources::lsn(field).is_some())
    };
    if !is_json && (start.to_lowercase().contains("__$start_lsn") || starts_with_lsn()) {
        Format::SqlserverCdc
    } else if start.starts_with("PAR1") || name.ends_with(".parquet") {
        Format::Parquet
    } else if !is_json {
        Format::Csv
    } else if has("com.microsoft.SQL.CES") {
        Format::SqlserverCes
    } else if has("\"source\"") && has("\"op\"") && (has("\"after\"") || has("\"before\"")) {
        Format::Debezium
    } else {
        Format::Json
    }
}
