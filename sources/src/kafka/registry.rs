//! A Confluent-style schema registry. A schema never changes, so each is fetched once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use reqwest::blocking::Client;
use reqwest::{StatusCode, Url};
use serde::Deserialize;
use tidewell_model::{Error, Result};

use super::{Backoff, http};
use crate::Secret;
use crate::format::{Messages, Registered, avro};

const REFERENCES_MAX: usize = 256;
/// The registry's own code for an id that it does not have. Any other 404 means a wrong URL.
const SCHEMA_NOT_FOUND: u32 = 40403;

pub(super) struct Registry {
    url: Url,
    /// `user:password`.
    login: Option<Secret>,
    http: Client,
    /// An error here is the fault of the messages that name the schema.
    known: HashMap<u32, Result<Registered>>,
    /// Until it has, a failure is taken for a mistake in the config rather than for an outage.
    has_answered: bool,
    backoff: Backoff,
    retry_at: Instant,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    schema: String,
    schema_type: Option<String>,
    references: Option<Vec<Reference>>,
}

#[derive(Clone, PartialEq, Deserialize)]
struct Reference {
    subject: String,
    version: i32,
}

impl Registry {
    pub fn new(url: Url, login: Option<Secret>) -> Result<Self> {
        let (known, backoff, retry_at) = (HashMap::new(), Backoff::default(), Instant::now());
        Ok(Self { url, login, http: http::client()?, known, has_answered: false, backoff, retry_at })
    }

    /// Gives `messages` the schemas that they name. `false` asks to try again later.
    pub fn supply(&mut self, messages: &mut Messages) -> Result<bool> {
        for id in messages.schema_ids() {
            if !self.known.contains_key(&id) && !self.learn(id)? {
                return Ok(false);
            }
            messages.schemas.insert(id, self.known[&id].clone());
        }
        Ok(true)
    }

    fn learn(&mut self, id: u32) -> Result<bool> {
        if Instant::now() < self.retry_at {
            return Ok(false);
        }
        match self.fetch(id) {
            Ok(schema) => {
                self.known.insert(id, schema);
                self.backoff = Backoff::default();
                Ok(true)
            }
            Err(error) if self.has_answered => {
                self.retry_at = Instant::now() + self.backoff.after(&error);
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    /// Tries the address and the login.
    pub fn probe(&mut self) -> Result<String> {
        self.get(&["schemas", "ids", "1"]).map(|_| http::shown(&self.url))
    }

    fn fetch(&mut self, id: u32) -> Result<Result<Registered>> {
        let Some(entry) = self.get(&["schemas", "ids", &id.to_string()])? else {
            return Ok(Err(Error::new(format!("the schema registry has no schema {id}"))
                .hint("Check that it is the registry that the producer uses.")));
        };
        Ok(match entry.schema_type.as_deref() {
            None | Some("AVRO") => {
                let mut references = Vec::new();
                self.gather(&entry, &mut Vec::new(), &mut references)?;
                avro::Schema::parse(&entry.schema, &references).map(|schema| Registered::Avro(Arc::new(schema)))
            }
            Some("JSON") => Ok(Registered::Json),
            Some(other) => Err(Error::new(format!("schema {id} is {other}, and only Avro and JSON can be read"))),
        })
    }

    /// Adds the schemas that `entry` refers to, each after those that it refers to itself.
    fn gather(&mut self, entry: &Entry, seen: &mut Vec<Reference>, texts: &mut Vec<String>) -> Result<()> {
        for reference in entry.references.iter().flatten() {
            if seen.contains(reference) || seen.len() == REFERENCES_MAX {
                continue;
            }
            seen.push(reference.clone());
            if let Some(inner) =
                self.get(&["subjects", &reference.subject, "versions", &reference.version.to_string()])?
            {
                self.gather(&inner, seen, texts)?;
                texts.push(inner.schema);
            }
        }
        Ok(())
    }

    fn get(&mut self, path: &[&str]) -> Result<Option<Entry>> {
        #[derive(Deserialize)]
        struct Refusal {
            error_code: u32,
        }
        let failed = |error: Error| {
            let hint = "Check `schema_registry` and `schema_registry_login`.";
            error.within(format!("could not ask the schema registry at {}", http::shown(&self.url))).hint(hint)
        };
        let mut url = self.url.clone();
        _ = url.path_segments_mut().map(|mut segments| _ = segments.pop_if_empty().extend(path));
        let mut request = self.http.get(url);
        if let Some((user, password)) = self.login.as_ref().and_then(|login| login.expose().split_once(':')) {
            request = request.basic_auth(user, Some(password));
        }
        let (status, body) = http::send(request).map_err(failed)?;
        let is_unknown = serde_json::from_slice(&body).is_ok_and(|Refusal { error_code }| {
            error_code == SCHEMA_NOT_FOUND || path[0] == "subjects" && status == StatusCode::NOT_FOUND
        });
        let entry = match serde_json::from_slice(&body) {
            _ if is_unknown => None,
            Ok(entry) if status.is_success() => Some(entry),
            _ => return Err(failed(Error::new(format!("it answered {status}, with no schema")))),
        };
        self.has_answered = true;
        Ok(entry)
    }
}
