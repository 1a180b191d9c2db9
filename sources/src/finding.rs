//! What a connector says when it is asked about its source.

use std::fmt::{self, Display};

use tidewell_model::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Fine,
    /// A run would work, but perhaps not as the user expects.
    Warning,
    Problem,
}

/// One result of `check` or `verify`.
#[derive(Clone, Debug)]
pub struct Finding {
    pub severity: Severity,
    said: Error,
    /// What an administrator can run on the source to mend it.
    pub script: Option<String>,
}

/// What `status` adds about a source, for people and for programs.
pub struct Health {
    pub lines: Vec<String>,
    pub fields: serde_json::Value,
}

impl Health {
    /// A source in a `state` that `error` accounts for.
    pub fn troubled(state: &str, error: &Error) -> Self {
        let detail = error.reason();
        Self { fields: serde_json::json!({"state": state, "detail": detail}), lines: vec![state.to_string(), detail] }
    }
}

/// As in "1 row" and "2 rows".
pub fn counted(count: impl Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

impl Finding {
    pub fn fine(message: impl Display) -> Self {
        Self { severity: Severity::Fine, ..Self::problem(message) }
    }

    pub fn warning(message: impl Display) -> Self {
        Self { severity: Severity::Warning, ..Self::problem(message) }
    }

    pub fn problem(message: impl Display) -> Self {
        Error::new(message).into()
    }

    pub fn hint(self, hint: impl Display) -> Self {
        Self { said: self.said.hint(hint), ..self }
    }

    pub fn script(self, script: String) -> Self {
        Self { script: Some(script), ..self }
    }

    /// For a run, which has no report to put it in.
    pub fn log(&self) {
        tracing::warn!("{}", self.said.reason());
    }

    pub fn into_error(self) -> Error {
        match self.script {
            Some(_) => self.said.hint("`tidewell check CONFIG` prints the script that mends this."),
            None => self.said,
        }
    }
}

impl From<Error> for Finding {
    fn from(said: Error) -> Self {
        Self { severity: Severity::Problem, said, script: None }
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.said.fmt(f)
    }
}
