//! HTTP for the schema registry and for tokens. Its errors never have a URL's password or query.

use std::time::Duration;

use reqwest::blocking::{Client, RequestBuilder};
use reqwest::{StatusCode, Url};
use tidewell_model::{Error, Result};

use crate::Secret;

const TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn url(text: &Secret) -> Option<Url> {
    Url::parse(text.expose()).ok().filter(|url| matches!(url.scheme(), "http" | "https"))
}

pub(super) fn shown(url: &Url) -> String {
    url.origin().ascii_serialization() + url.path().trim_end_matches('/')
}

pub(super) fn client() -> Result<Client> {
    Client::builder().timeout(TIMEOUT).build().map_err(root_cause)
}

pub(super) fn send(request: RequestBuilder) -> Result<(StatusCode, Vec<u8>)> {
    let response = request.send().map_err(root_cause)?;
    Ok((response.status(), response.bytes().map_err(root_cause)?.into()))
}

fn root_cause(error: reqwest::Error) -> Error {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    Error::new(causes.last().unwrap_or(&error))
}
