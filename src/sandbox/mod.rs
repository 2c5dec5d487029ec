//! Drives [`cordon_sandbox`] from the event loop: starting a sandbox, and talking to its init.

mod channel;
mod file_operation;
mod handle;
mod launcher;
mod network;
mod resets;
mod shared;
mod sockets;
mod watched;

pub use file_operation::file_command;
pub use handle::{Change, Ending, Sandbox, StartError, StartOutcome, Unconfined};
pub use launcher::{LAUNCHER_ARGUMENT, Launcher, serve_launcher};
pub use network::{Loopback, Network};
pub use resets::Resets;
pub use shared::SharedOverlays;
pub use sockets::NetnsSockets;
pub use watched::Watched;
