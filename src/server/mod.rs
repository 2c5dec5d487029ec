//! Puts a running cordon together: the broker with its state, the control channel, tokens, HTTP,
//! and reloading.

mod detached;
pub mod http;
mod instance;
mod oauth;
mod serve;
mod tokens;
mod upkeep;

pub use detached::serve_detached;
pub use instance::Instance;
pub use serve::{Serve, Transport};
pub use upkeep::Role;
