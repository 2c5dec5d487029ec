//! Keeps the host safe from a run while its user goes on working there.
//!
//! A plan covers the files that exist when it is made, and a mount over a file is gone once the
//! host replaces that file. [`Upkeep`] follows the host's changes and covers such paths again.
//! [`HostWatch`] takes out what a run has left for git on the host to run, and reports the rest.

mod aside;
pub mod caches;
mod covers;
mod disarm;
mod gap;
mod git_folders;
mod guarded;
mod hidden_in_git;
mod host_files;
mod new_matches;
mod other_branches;
pub mod snapshot;
mod sockets;
mod upkeep;

pub use host_files::HostWatch;
pub use other_branches::OtherBranch;
pub use upkeep::Upkeep;
