//! Looks inside nested JSON values, and takes excluded fields out of them.

use indexmap::IndexMap;
use jiter::Jiter;
use serde_json::value::RawValue;
use tidewell_model::{Error, Result, same_name};

use super::Scanner;
use crate::rows::Value;

/// Calls `member` with each name and value of an object.
pub(crate) fn members<'a>(object: &'a str, mut member: impl FnMut(&str, Value<'a>) -> Result<()>) -> Result<()> {
    let mut scanner = Scanner::new(object);
    loop {
        let mut parser = Jiter::new(scanner.rest());
        let name = if scanner.at == 0 { parser.next_object() } else { parser.next_key() };
        let Some(name) = name.map_err(|error| scanner.refused(error))?.map(str::to_string) else { return Ok(()) };
        scanner.at += parser.current_index();
        member(&name, scanner.value()?)?;
    }
}

pub(crate) fn elements<'a>(array: &'a str, mut element: impl FnMut(Value<'a>) -> Result<()>) -> Result<()> {
    let mut scanner = Scanner::new(array);
    loop {
        let mut parser = Jiter::new(scanner.rest());
        let next = if scanner.at == 0 { parser.next_array() } else { parser.array_step() };
        if next.map_err(|error| scanner.refused(error))?.is_none() {
            return Ok(());
        }
        scanner.at += parser.current_index();
        element(scanner.value()?)?;
    }
}

/// What a dotted path leads to within `json`, or null.
pub(crate) fn at_path<'a>(json: &'a str, path: &str) -> Result<Value<'a>> {
    let mut found = Value::Null;
    if json.starts_with('{') {
        members(json, |name, value| {
            match (path.split_once('.'), value) {
                _ if same_name(name, path) => found = value,
                (Some((first, rest)), Value::Nested(inner)) if same_name(name, first) => found = at_path(inner, rest)?,
                _ => {}
            }
            Ok(())
        })?;
    }
    Ok(found)
}

/// `json` without the members at the dotted `paths`. A path goes through every element of an array.
pub(crate) fn without(json: &str, paths: &[String]) -> Result<String> {
    prune(json, paths, false)
}

/// A message for `_rejects`: as it came if nothing is excluded, and else without those fields, at any depth.
pub(crate) fn scrubbed(raw: &[u8], excluded: &[String]) -> Option<Vec<u8>> {
    if excluded.is_empty() {
        return Some(raw.to_vec());
    }
    // This also bounds the depth of `prune`.
    Jiter::new(raw).next_skip().ok()?;
    let text = str::from_utf8(raw).ok().filter(|text| text.starts_with('{'))?;
    Some(prune(text, excluded, true).ok()?.into_bytes())
}

fn prune(json: &str, paths: &[String], at_any_depth: bool) -> Result<String> {
    let pruned = |value: &RawValue, paths: &[String]| {
        Ok::<_, Error>(RawValue::from_string(prune(value.get(), paths, at_any_depth)?)?)
    };
    Ok(match json.as_bytes().first() {
        _ if paths.is_empty() => json.to_string(),
        Some(b'[') => {
            let elements: Vec<&RawValue> = serde_json::from_str(json)?;
            serde_json::to_string(
                &elements.into_iter().map(|element| pruned(element, paths)).collect::<Result<Vec<_>>>()?,
            )?
        }
        Some(b'{') => {
            let mut kept = IndexMap::new();
            for (name, value) in serde_json::from_str::<IndexMap<String, &RawValue>>(json)? {
                if !paths.iter().any(|path| same_name(path, &name)) {
                    let inside = paths
                        .iter()
                        .filter_map(|path| path.split_once('.').filter(|(first, _)| same_name(first, &name)));
                    let inside = inside.map(|(_, rest)| rest.to_string());
                    let paths: Vec<_> = inside.chain(paths.iter().filter(|_| at_any_depth).cloned()).collect();
                    kept.insert(name, pruned(value, &paths)?);
                }
            }
            serde_json::to_string(&kept)?
        }
        // JSON inside a string could hold an excluded field, and may be broken.
        Some(b'"') if at_any_depth && json.contains("\\\"") => "null".to_string(),
        _ => json.to_string(),
    })
}
