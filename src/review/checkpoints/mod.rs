//! Checkpoints: the state of the real workspace before a call that can write it, and the way back there.
//!
//! ```text
//! reach.rs       what a profile lets a checkpoint hold, and an undo change
//! taking.rs      one tracker for each workspace in use
//! job.rs         a job's checkpoints: before it, at its requests to a model, and after it
//! changes.rs     two states as a list of changes
//! rewind.rs      an undo or a restore, from the first look to the commit
//! files.rs       its steps for the project's files
//! git/           its steps for git's own
//! ```

mod arrivals;
mod changes;
mod databases;
mod files;
mod git;
mod job;
mod journals;
mod opened;
mod reach;
mod refs;
mod request;
mod rewind;
mod taking;
mod work_trees;

pub use changes::{Comparison, root_of};
pub use job::{JobCheckpoint, missing_checkpoint};
pub use journals::recover_undos;
pub use reach::Reach;
pub use request::Rewind;
pub use taking::{Checkpoints, refusal_of, unfit_workspaces};
