//! Drives [`cordon_sandbox`] from the event loop: starting a sandbox, and talking to its init.

mod channel;
mod file_operation;
mod handle;
mod keeper;
mod launcher;
mod network;
mod resets;
mod sockets;
mod watched;

pub use file_operation::file_command;
pub use handle::{Change, Ending, Sandbox, StartError, StartOutcome, Unconfined};
pub use keeper::{IdleKeeper, OwnedKeeper};
pub use launcher::{LAUNCHER_ARGUMENT, Launcher, raise_open_files, serve_launcher};
pub use network::{Loopback, Network};
pub use resets::Resets;
pub use sockets::NetnsSockets;
pub use watched::Watched;
