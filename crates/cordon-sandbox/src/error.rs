//! Why a sandbox could not be set up. Init sends it to the supervisor, so it is plain data.

use std::fmt::{self, Display};
use std::io;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Error {
    pub message: String,
    /// What a person can do about it.
    pub remedy: Option<String>,
    /// Set if a system call failed, and its error is the whole cause.
    pub errno: Option<i32>,
}

impl Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.message)?;
        self.remedy
            .iter()
            .try_for_each(|remedy| write!(out, "\n  fix: {remedy}"))
    }
}

impl std::error::Error for Error {}

impl Error {
    pub(crate) fn new(message: impl Display) -> Self {
        Self {
            message: message.to_string(),
            remedy: None,
            errno: None,
        }
    }

    /// For an init that has died, or whose cgroup was removed, before it could say why.
    pub fn went_away(cause: impl Display) -> Self {
        Self::new(format_args!(
            "the sandbox went away while it was starting: {cause}"
        ))
        .fix("try again")
    }

    pub(crate) fn fix(self, remedy: impl Display) -> Self {
        Self {
            remedy: Some(remedy.to_string()),
            ..self
        }
    }
}

/// Names the step that an operating system error belongs to.
pub(crate) trait Context<T> {
    /// `step` continues the words "can't".
    fn cannot(self, step: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, step: impl Display) -> Result<T> {
        self.map_err(Into::into).map_err(|error| {
            let cause = error.to_string();
            let cause = cause.split(" (os error").next().unwrap_or_default();
            Error {
                errno: error.raw_os_error(),
                ..Error::new(format_args!("can't {step}: {cause}"))
            }
        })
    }
}
