//! Signs commits and tags outside the sandbox, with the user's own program and key.

mod config;
mod object;
mod signer;
mod unsigned;

pub use config::SigningConfig;
pub use object::{Object, without_signature};
pub use unsigned::UnsignedCommits;
