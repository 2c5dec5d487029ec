//! From a [`Plan`](crate::plan::Plan) to a confined process.
//!
//! ```text
//! supervisor   holds a `Sandbox`; the broker, or `cordon run`
//!   launcher   one thread: makes the cgroup, clones init, cleans up after it
//!     init     PID 1: confines itself, starts the command, relays signals, reaps
//! ```
//!
//! Every `unsafe` block of the crate is in [`sys`].

mod builder;
mod capabilities;
mod cgroup;
mod channel;
mod child;
#[allow(unsafe_code)]
mod command;

mod door;
mod handle;
mod init;
mod landlock;
mod launcher;
mod mounts;
mod namespaces;
mod network;
mod root;
pub mod seccomp;
#[allow(unsafe_code)]
mod sys;

pub use cgroup::Cgroups;
pub use channel::{Exit, Whom};
pub use child::Child;
pub use door::Door;
pub use handle::{Change, Ending, Launched, Loopback, Sandbox, StartError, Unconfined};
pub use launcher::{LAUNCHER_ARGUMENT, Launcher, serve as serve_launcher};
pub use sys::release_free_memory;
