//! From a [`Plan`](plan::Plan) to a confined process: namespaces, Landlock, seccomp and a cgroup.
//!
//! ```text
//! supervisor   the caller: sends a plan and a command, and reads events          channel
//!   launcher   one thread: makes the cgroup, clones init, cleans up after it     launcher, Child
//!     init     PID 1: confines itself, starts the command, relays signals, reaps init/
//!     keeper   holds overlays that several sandboxes share                       keeper
//! ```
//!
//! A supervisor with one thread and no secrets can be its own launcher, as `examples/confine.rs`
//! is. Nothing here needs an event loop: a supervisor that has one waits on the channel's socket.
//!
//! All `unsafe` is in `sys.rs`, but for the one call of its `vfork`.

pub mod any_path;
mod builtin;
mod cgroup;
pub mod channel;
mod child;
mod descriptors;
mod error;
mod init;
mod interior;
mod keeper;
pub mod launcher;
mod netfilter;
mod netlink;
pub mod plan;
#[allow(unsafe_code)]
mod sys;

pub use builtin::{Builtin, Supervisor};
pub use cgroup::{Cgroup, Cgroups, Reading};
pub use child::Child;
pub use descriptors::{open_no_follow, readable};
pub use error::{Error, Result};
pub use init::seccomp;
pub use interior::{Interior, Sight};
pub use keeper::{Holding, Keeper, KeptMount};
pub use netfilter::{Diversion, Netfilter};
pub use sys::{pass_on_only_streams, release_free_memory, use_one_heap};

/// In the error of a sandbox that needs an overlay, on a kernel such as linux-hardened.
pub const OVERLAYS_FORBIDDEN: &str = "this kernel forbids overlays to users";
/// The first Landlock ABI that governs connecting to a socket by its path.
pub const SOCKET_ABI: u32 = 9;
