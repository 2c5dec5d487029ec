//! Writes changes to the workspace, and takes them back.

mod conflict;
mod forward;
mod journal;
mod merge;
mod revert;
mod steps;
mod transact;
mod undo;

pub use conflict::conflict;
pub use journal::{Journal, Step, Transaction, rolled_back};
pub use merge::{merge, merge_text};
pub use revert::Revert;
pub use steps::OnChange;
