//! The part that runs outside a sandbox: cloning its init, and talking to it.

mod child;
mod handle;
mod interior;
mod launcher;
mod netfilter;
mod network;
mod resets;
mod shared;
mod sockets;

pub use handle::{Change, Ending, Sandbox, StartError, StartOutcome, Unconfined};
pub use interior::{Interior, Sight};
pub use launcher::{LAUNCHER_ARGUMENT, Launcher, serve_launcher};
pub use netfilter::{Diversion, Netfilter};
pub use network::{Loopback, Network};
pub use resets::Resets;
pub use shared::SharedOverlays;
pub use sockets::NetnsSockets;
