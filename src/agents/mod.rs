//! What running a coding agent takes: finding it, its private state, its credentials, and reading what it says.

mod credential;
mod import;
mod install;
mod invocation;
mod login;
mod state;
mod transcript;

pub use credential::Credential;
pub use install::Install;
pub use invocation::{Invocation, Mode, Request, Resume};
pub use login::{Loan, LoginFile, find_token};
pub use transcript::Transcript;
