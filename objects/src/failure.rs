//! Says why a request failed, and whether waiting can help.

use std::error::Error as StdError;

use object_store::RetryError;
use object_store::client::{HttpError, HttpErrorKind};
use tidewell_model::{Error, Fault};

pub(crate) fn explain(error: &object_store::Error) -> Error {
    let causes = || std::iter::successors(Some(error as &(dyn StdError + 'static)), |cause| (*cause).source());
    let root = causes().last().unwrap_or(error);
    if let object_store::Error::Precondition { .. } = error {
        return Error::new("it was replaced while it was being read").blame(Fault::Outage);
    }
    let reply = causes().find_map(|cause| cause.downcast_ref::<RetryError>());
    if let Some((status, body)) = reply.and_then(|reply| Some((reply.status()?, reply.body().unwrap_or_default()))) {
        // The rest of a refusal can quote the request, with its token.
        let code = body.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<')).map(|(code, _)| code);
        let code = code.map(|code| format!(" ({code})")).unwrap_or_default();
        let error = Error::new(format!("the store answered {status}{code}"));
        return match status.as_u16() {
            408 | 429 | 500 | 502.. => error.blame(Fault::Outage),
            401 | 403 => error.hint("Check the credentials, and that they may list, read, write and delete there."),
            404 => error.hint("Check that the bucket exists."),
            _ => error.hint("Check the store's region and endpoint."),
        };
    }
    match causes().find_map(|cause| cause.downcast_ref::<HttpError>()).map(HttpError::kind) {
        Some(HttpErrorKind::InvalidRequest | HttpErrorKind::Unknown) => {
            Error::new(root).hint("Check the store's endpoint. One that starts with http:// needs `allow_http`.")
        }
        Some(_) => Error::new(format!("no answer came: {root}"))
            .hint("Check the store's endpoint, and that credentials are set.")
            .blame(Fault::Outage),
        None => Error::new(root),
    }
}
