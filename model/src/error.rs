//! One error type: what went wrong and where, why, and what to do next.

use std::fmt::{self, Display};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Whose fault a failure is. It decides the exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The config or the command line is wrong.
    Usage,
    /// The data, the lake or the machine let us down.
    Run,
    /// A store or another process is out of reach. A run waits, and starts again from the lake.
    Outage,
}

/// Boxed, so that a `Result` stays small on per-value paths.
#[derive(Clone, Debug)]
pub struct Error(Box<Parts>);

#[derive(Clone, Debug)]
struct Parts {
    fault: Fault,
    message: String,
    detail: Option<String>,
    hint: Option<String>,
}

impl Error {
    #[cold]
    pub fn new(message: impl Display) -> Self {
        Self(Box::new(Parts { fault: Fault::Run, message: message.to_string(), detail: None, hint: None }))
    }

    pub fn usage(message: impl Display) -> Self {
        Self::new(message).blame(Fault::Usage)
    }

    pub fn blame(mut self, fault: Fault) -> Self {
        self.0.fault = fault;
        self
    }

    pub fn detail(mut self, detail: impl Display) -> Self {
        self.0.detail = Some(detail.to_string());
        self
    }

    /// Adds a next step, after any that the error already suggests.
    pub fn hint(mut self, hint: impl Display) -> Self {
        self.0.hint = Some(match self.0.hint.take() {
            Some(earlier) => format!("{earlier} {hint}"),
            None => hint.to_string(),
        });
        self
    }

    /// Puts `message` on top, and keeps what was said so far as the detail.
    #[cold]
    pub fn within(mut self, message: impl Display) -> Self {
        self.0.detail = Some(self.summary());
        self.0.message = message.to_string();
        self
    }

    pub fn fault(&self) -> Fault {
        self.0.fault
    }

    /// All of it on one line.
    pub fn reason(&self) -> String {
        self.0.hint.as_ref().map_or_else(|| self.summary(), |hint| format!("{}. {hint}", self.summary()))
    }

    /// The message and its detail on one line.
    pub fn summary(&self) -> String {
        match &self.0.detail {
            Some(detail) => format!("{}: {detail}", self.0.message),
            None => self.0.message.clone(),
        }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.message)?;
        for (label, text) in [("detail", &self.0.detail), ("hint", &self.0.hint)] {
            if let Some(text) = text {
                write!(f, "\n{label}: {text}")?;
            }
        }
        Ok(())
    }
}

// `Error` does not implement `std::error::Error` itself, which leaves room for this conversion.
impl<E: std::error::Error> From<E> for Error {
    fn from(error: E) -> Self {
        Self::new(error)
    }
}

pub trait Context<T> {
    /// Says what was being done when the failure came.
    fn context<M: Display>(self, message: impl FnOnce() -> M) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    #[inline]
    fn context<M: Display>(self, message: impl FnOnce() -> M) -> Result<T> {
        self.map_err(|error| error.into().within(message()))
    }
}
