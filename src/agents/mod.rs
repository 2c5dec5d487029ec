//! What running a coding agent takes: finding it, standing in for its key, and reading what it says.

mod credential;
mod install;
mod transcript;

pub use credential::Credential;
pub use install::Install;
pub use transcript::Transcript;
