//! The one error that users see, as an MCP result or on standard error.

use std::fmt::Display;
use std::io;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something was refused or did not run. The message says what to do next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    AccessDenied,
    NotAllowed,
    NotFound,
    InvalidArgument,
    TooLarge,
    RateLimited,
    Busy,
    Declined,
    Conflict,
    Unavailable,
    Internal,
}

impl Code {
    pub fn because(self, message: impl Display) -> Error {
        Error { code: self, message: message.to_string() }
    }
}

impl From<io::ErrorKind> for Code {
    fn from(kind: io::ErrorKind) -> Self {
        use io::ErrorKind as Kind;
        match kind {
            Kind::NotFound => Self::NotFound,
            Kind::PermissionDenied | Kind::ReadOnlyFilesystem => Self::AccessDenied,
            Kind::InvalidInput
            | Kind::InvalidData
            | Kind::InvalidFilename
            | Kind::IsADirectory
            | Kind::NotADirectory => Self::InvalidArgument,
            Kind::ArgumentListTooLong | Kind::FileTooLarge => Self::TooLarge,
            _ => Self::Unavailable,
        }
    }
}

impl Error {
    pub fn from_io(error: &io::Error, step: impl Display) -> Self {
        let cause = error.to_string();
        let cause = cause.split(" (os error").next().unwrap_or_default();
        Code::from(error.kind()).because(format_args!("can't {step}: {cause}"))
    }

    /// Adds the line that says how to put it right.
    #[must_use]
    pub fn fix(mut self, fix: impl Display) -> Self {
        self.message = format!("{}\n  fix: {fix}", self.message);
        self
    }
}

/// Names the step that an operating system error belongs to.
pub trait Context<T> {
    /// `step` continues the words "can't". With `format_args!` it costs nothing on success.
    fn cannot(self, step: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, step: impl Display) -> Result<T> {
        self.map_err(|error| Error::from_io(&error.into(), step))
    }
}
