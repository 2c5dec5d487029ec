//! The commits that a view's runs have made, and how they reach the host.
//!
//! Nothing under `.git` is copied back, and a run can forge any object in its view. So objects travel
//! as a pack, which git on the receiving side checks.

mod branch;
mod current_branch;
mod git;
mod histories;
mod own_work;
mod proposal;
mod signatures;
mod submodules;
mod transfer;

pub use git::Git;
pub use proposal::{Goal, Proposal, own_history};
pub use signatures::Signing;
