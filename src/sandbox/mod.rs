//! From a [`Plan`](crate::plan::Plan) to a confined process.
//!
//! ```text
//! supervisor   holds a `Sandbox`; a server, or `cordon run`                       parent/
//!   launcher   one thread: makes the cgroup, clones init, cleans up after it      parent/
//!     init     PID 1: confines itself, starts the command, relays signals, reaps  init/
//! ```
//!
//! `cordon run` is its own launcher. All of the crate's `unsafe` is in [`sys`], but for the one
//! call of its `vfork`.

mod cgroup;
mod channel;
mod init;
mod netlink;
mod parent;
#[allow(unsafe_code)]
mod sys;

pub use cgroup::Cgroups;
pub use channel::{Exit, SignalTarget};
#[cfg(any(test, fuzzing))]
pub use init::seccomp;
pub use parent::{
    Change, Diversion, Ending, Interior, LAUNCHER_ARGUMENT, Launcher, Loopback, Netfilter,
    NetnsSockets, Network, Resets, Sandbox, SharedOverlays, Sight, StartError, StartOutcome,
    Unconfined, serve_launcher,
};
pub use sys::{Watched, release_free_memory, use_one_heap};

/// In the error of a sandbox that needs an overlay, on a kernel such as linux-hardened.
pub const OVERLAYS_FORBIDDEN: &str = "this kernel forbids overlays to users";
/// The first Landlock ABI that governs connecting to a socket by its path.
pub const SOCKET_ABI: u32 = 9;
