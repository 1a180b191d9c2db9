//! `tidewell init`: decodes a sample of a source with the real decoders, and writes the config that fits it.

mod database;
mod files;
mod guess;
mod topics;

use std::collections::BTreeMap;
use std::path::Path;

use tidewell_dataflows::Plan;
use tidewell_model::{ChangeBatch, ColumnType, Error, Origin, Result, Schema};
use tidewell_sources::{Format, counted};

use self::guess::Guesses;

const SAMPLE_MESSAGES: u64 = 50_000;
const LAKE: &str = "[lake]\npath = \"lake\"  # a folder, relative to this file\n# commit_every = \"5s\"\n";
const ARRIVAL: &str = "order = \"arrival\"";

/// A source whose format is known.
struct Found {
    /// The keys of its section.
    settings: String,
    /// The same with no secret, to print.
    shown: String,
    format: Format,
    /// For the table of a source that has only one.
    name: String,
    /// Whether it may have several, which `from` tells apart.
    has_tables: bool,
}

pub fn config_for(sources: &[String]) -> Result<String> {
    if sources.iter().any(|source| database::is_connection_string(source)) {
        return match sources {
            [connection] => database::config_for(connection),
            _ => Err(Error::usage("a connection string must be the only argument").hint("Put it in single quotes.")),
        };
    }
    let found = match sources {
        [url] if url.starts_with(topics::SCHEME) => topics::find(url)?,
        _ => files::find(sources)?,
    };
    // Events are read by arrival until their time is found. Changes are, if they turn out to have no position.
    let mut by_arrival = !found.format.is_changes();
    let mut tables = sample(&found, by_arrival);
    if !by_arrival && tables.is_err() {
        let unordered = sample(&found, true);
        (by_arrival, tables) = (unordered.is_ok(), unordered.or(tables));
    }
    let mut sections = String::new();
    for (name, rows) in tables? {
        let guesses = Guesses::of(&name, &rows, found.format);
        by_arrival &= guesses.time.is_none() && !guesses.are_cloud_events;
        sections += &table_section(&name, &rows.schema, &guesses);
    }
    let order = match by_arrival {
        true => format!("{ARRIVAL}  # nothing in the rows orders them, so the later one wins\n"),
        false => "# max_lateness = \"5s\"  # how long to wait for stragglers; later ones still count\n".to_string(),
    };
    Ok(format!(
        "# Run with: tidewell run THIS_FILE --once\n\n{LAKE}\n[sources.input]\n{}{order}{sections}",
        found.shown
    ))
}

/// The first rows of each table. It is an error if no message could be read.
fn sample(found: &Found, by_arrival: bool) -> Result<BTreeMap<String, ChangeBatch>> {
    let (order, from) = (if by_arrival { ARRIVAL } else { "" }, if found.has_tables { "from = \"*\"" } else { "" });
    let Found { settings, name, .. } = found;
    let config = format!(
        "{LAKE}[sources.input]\n{settings}on_error = \"reject\"\n{order}\n[tables.{}]\nsource = \"input\"\n{from}\n",
        bare(name)
    );
    let plan = Plan::parse(Path::new("pipeline.toml"), &config)?;
    let (mut tables, mut rejects) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    tidewell_dataflows::sample(&plan, &plan.sources[0], SAMPLE_MESSAGES, |_, decoded| {
        decoded.batches.into_iter().for_each(|(table, batch)| tables.entry(table).or_default().push(batch));
        rejects.extend(decoded.rejects);
    })?;
    match (tables.is_empty(), rejects.first()) {
        (true, Some(reject)) => {
            return Err(Error::new(format!("could not read {}", reject.place)).detail(&reject.reason));
        }
        (true, None) => return Err(Error::new("the source has no rows to look at")),
        (false, Some(reject)) => {
            let count = counted(rejects.len(), "message");
            tracing::warn!("{count} can't be read, such as {}: {}", reject.place, reject.reason)
        }
        (false, None) => {}
    }
    let whole = |(table, batches): (String, Vec<ChangeBatch>)| {
        let schema = batches[batches.len() - 1].schema.clone();
        let batches = batches.iter().map(|batch| batch.conform(&schema)).collect::<Result<Vec<_>>>()?;
        Ok((table, ChangeBatch::concat(&schema, &batches)?))
    };
    tables.into_iter().map(whole).collect()
}

/// `secret`, if it comes from the environment, or else a reference to `variable` in its place.
fn concealed(secret: &str, variable: &str) -> String {
    if secret.is_empty() || secret.replace("$${", "").contains("${") {
        return secret.to_string();
    }
    tracing::warn!("the config has no secret in it: put that in the environment variable {variable} before you run");
    format!("${{{variable}}}")
}

/// A TOML string.
fn string(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}

/// A TOML string that `${…}` expansion leaves alone.
fn quoted(text: &str) -> String {
    string(&text.replace("${", "$${"))
}

/// A TOML key.
fn bare(name: &str) -> String {
    let is_bare = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-');
    if is_bare { name.to_string() } else { string(name) }
}

fn list(items: &[String]) -> String {
    format!("[{}]", items.iter().map(|item| quoted(item)).collect::<Vec<_>>().join(", "))
}

fn table_section(name: &str, schema: &Schema, guesses: &Guesses) -> String {
    let mut text = format!("\n[tables.{}]\nsource = \"input\"\n", bare(name));
    text.extend(schema.upstream.as_ref().map(|upstream| format!("from = {}\n", quoted(upstream))));
    text += &match (schema.key(), &guesses.key) {
        ([], Some(key)) => {
            tracing::warn!("table {name}: the key {key:?} is a guess; check it before you run");
            format!("key = [{}]  # a guess: check it\n", quoted(key))
        }
        ([], None) => "# key = [\"COLUMN\"]  # with no key the table has history only\n".to_string(),
        (key, _) => format!("key = {}\n", list(key)),
    };
    text.extend(
        guesses.id.as_ref().map(|id| format!("id = {}  # what makes two messages the same event\n", quoted(id))),
    );
    text.extend(guesses.time.as_ref().map(|time| format!("time = {}  # what orders the events\n", quoted(time))));
    text += &format!(
        "\n[tables.{}.columns]  # optional: a column that is not declared takes its type from the data\n",
        bare(name)
    );
    for column in schema.columns.iter().filter(|column| !column.name.starts_with('_')) {
        text += &match (guesses.timestamps.get(&column.name), &column.kind) {
            // It is what an undeclared `time` would be, and a lake that has that can't take a `timestamp` later.
            _ if guesses.time.as_ref() == Some(&column.name) => {
                format!("{} = \"timestamptz\"  # a time with no zone is taken as UTC\n", bare(&column.name))
            }
            (Some(kind), _) => format!("{} = \"{kind}\"\n", bare(&column.name)),
            (_, ColumnType::Unknown | ColumnType::Struct(_)) => continue,
            (_, ColumnType::Int53) if column.origin == Origin::Inferred && guess::is_named_as_time(&column.name) => {
                format!(
                    "# {} = \"timestamptz(ms)\"  # if this is a time, give its unit: s, ms, us or ns\n",
                    bare(&column.name)
                )
            }
            (_, kind) => format!("# {} = \"{kind}\"\n", bare(&column.name)),
        };
    }
    text
}
