//! Messages that name rows by their keys: a JSON object, or an array of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::value::RawValue;
use tidewell_model::{Error, Result, same_name};

use super::read_back::{self, Event};
use crate::Commit;
use crate::sqlserver::page::{Refused, Rowless};
use crate::sqlserver::reader::Reader;
use crate::sqlserver::setup::MESSAGE_TABLE;
use crate::sqlserver::table::Table;

/// Values stay as they were written, so that no number passes through a float.
type Object<'a> = BTreeMap<String, &'a RawValue>;

pub struct Message {
    /// Where it came from, for `_rejects`.
    pub place: String,
    pub body: Vec<u8>,
}

/// Reads back the rows that the messages name.
pub fn complete(reader: &mut Reader, tables: &[Arc<Table>], messages: Vec<Message>) -> Result<()> {
    let (mut events, mut rowless) = (Vec::from_iter(tables.iter().map(|_| Vec::new())), Rowless::default());
    for Message { place, body } in messages {
        match keys(&body, tables) {
            Ok(keys) if keys.is_empty() => rowless.skipped += 1,
            Ok(keys) => keys.into_iter().for_each(|(table, event)| events[table].push(event)),
            Err(error) => rowless.refused.push(Refused { place, body, error }),
        }
    }
    tables.iter().zip(events).try_for_each(|(table, events)| read_back::complete(reader, table, events))?;
    reader.outbox.send(rowless, Commit::Allowed)
}

/// Each key with the number of its table. Those of other tables are left out.
fn keys(body: &[u8], tables: &[Arc<Table>]) -> Result<Vec<(usize, Event)>> {
    // What T-SQL sends from an nvarchar is UTF-16, with or without a byte-order mark.
    let encoding = if body.get(1) == Some(&0) { encoding_rs::UTF_16LE } else { encoding_rs::UTF_8 };
    let (text, ..) = encoding.decode(body);
    let objects = if text.trim_start().starts_with('[') {
        serde_json::from_str(&text)
    } else {
        serde_json::from_str(&text).map(|one| vec![one])
    };
    let objects: Vec<Object> =
        objects.map_err(|_| Error::new("expected a JSON object with a row's key, or an array of them"))?;
    let mut keys = Vec::new();
    for object in &objects {
        let table = match (member(object, MESSAGE_TABLE), tables) {
            (Some(name), _) => {
                tables.iter().position(|table| same_name(&table.source().to_string(), &name) || table.name() == name)
            }
            (None, [_]) => Some(0),
            (None, _) => {
                return Err(Error::new(format!(
                    "the source has several tables, and no {MESSAGE_TABLE:?} says which is meant"
                )));
            }
        };
        let Some(table) = table else { continue };
        let value = |column: &String| {
            member(object, column).ok_or_else(|| Error::new(format!("the key column {column:?} is missing")))
        };
        keys.push((table, Event { key: tables[table].key.iter().map(value).collect::<Result<_>>()?, time: None }));
    }
    Ok(keys)
}

fn member(object: &Object, name: &str) -> Option<String> {
    match object.iter().find(|(member, _)| same_name(member, name))?.1.get() {
        "null" => None,
        "true" => Some("1".into()),
        "false" => Some("0".into()),
        raw => Some(serde_json::from_str(raw).unwrap_or_else(|_| raw.to_string())),
    }
}
