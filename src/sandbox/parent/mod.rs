//! The part that runs outside a sandbox: cloning its init, and talking to it.

mod child;
mod handle;
mod launcher;
mod sockets;

pub use handle::{Change, Ending, Loopback, Sandbox, StartError, StartOutcome, Unconfined};
pub use launcher::{LAUNCHER_ARGUMENT, Launcher, serve_launcher};
pub use sockets::NetnsSockets;
