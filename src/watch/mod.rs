//! Learns of changes to the host's files from inotify, so that a server need not look at them all
//! for every call.
//!
//! A stale answer would be a hole in a guard. So wherever inotify could miss a change, these give
//! no answer, and the caller looks for itself.

mod index;
mod tripwire;
mod watcher;

pub use index::{Found, Indexes, Query};
pub use tripwire::Tripwire;
pub use watcher::{MountTable, share_of_watches};
