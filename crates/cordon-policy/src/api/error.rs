//! The one error that users see, as an MCP result or on standard error.

use std::fmt::Display;
use std::io;

use serde::ser::SerializeStruct;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something was refused or did not run. The message says what to do next.
#[derive(Clone, Debug, PartialEq, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    pub message: String,
    #[serde(default)]
    pub cause: Cause,
}

/// What cordon's own code can tell apart among errors of one code. Clients don't see it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    #[default]
    Other,
    OutsideRoots,
    NoWorkingFolder,
    NoProgram,
    /// The operating system's error of this number.
    Os(i32),
    /// The person who was asked for consent said no.
    Refused,
    /// The person who was asked for consent gave no answer in time.
    NoAnswer,
    /// A view has nothing that a commit could be made of.
    NothingToLand,
    /// A mistake in a file that a person wrote.
    InFile {
        path: String,
        line: usize,
    },
    /// The message is in a drop-in's own words already.
    Reworded,
}

/// Stands between what went wrong and how to put it right.
const FIX: &str = "\n  fix: ";

impl Serialize for Error {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // JSON is for clients. The binary form goes between cordon's own processes.
        let has_cause = !serializer.is_human_readable();
        let mut fields = serializer.serialize_struct("Error", 2 + usize::from(has_cause))?;
        fields.serialize_field("code", &self.code)?;
        fields.serialize_field("message", &self.message)?;
        if has_cause {
            fields.serialize_field("cause", &self.cause)?;
        }
        fields.end()
    }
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
        Error {
            code: self,
            message: message.to_string(),
            cause: Cause::Other,
        }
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

impl From<cordon_sandbox::Error> for Error {
    fn from(failure: cordon_sandbox::Error) -> Self {
        let error = match failure.errno {
            Some(errno) => Code::from(io::Error::from_raw_os_error(errno).kind())
                .because(failure.message)
                .caused_by(Cause::Os(errno)),
            None => Code::Unavailable.because(failure.message),
        };
        failure.remedy.into_iter().fold(error, Self::fix)
    }
}

impl Error {
    pub fn from_io(error: &io::Error, step: impl Display) -> Self {
        let cause = error.to_string();
        let cause = cause.split(" (os error").next().unwrap_or_default();
        let failure = Code::from(error.kind()).because(format_args!("can't {step}: {cause}"));
        failure.caused_by(error.raw_os_error().map_or(Cause::Other, Cause::Os))
    }

    #[must_use]
    pub fn caused_by(self, cause: Cause) -> Self {
        Self { cause, ..self }
    }

    /// What went wrong, without how to put it right.
    pub fn summary(&self) -> &str {
        self.message.split(FIX).next().unwrap_or_default()
    }

    pub fn remedy(&self) -> Option<&str> {
        self.message.split_once(FIX).map(|(_, remedy)| remedy)
    }

    /// Adds the line that says how to put it right.
    #[must_use]
    pub fn fix(mut self, fix: impl Display) -> Self {
        self.message = format!("{}{FIX}{fix}", self.message);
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
