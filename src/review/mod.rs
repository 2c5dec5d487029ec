//! What runs have changed, and what becomes of it. Under review, they work on a frozen copy of the
//! workspace, and their changes are applied only on request. Otherwise they have [`checkpoints`].
//!
//! ```text
//! views/JOB/
//!   manifest.json   each changed path: as the host should have it, as the view has it, and its applies
//!   base            the snapshot that the view started from
//!   tree/           the private tree, while a run is on it or changes are pending
//!     upper/, git/          a copy of the workspace, and of a linked worktree's git folder
//!     lower/, git-lower/    their bulk
//!   upper/, git/    without a tree: what is to be laid over the next one, such as ignored changes
//!   also/N/         the same for each further project, if its runs have any
//!   jobs/           who started each of its jobs, in case the database is lost
//!   journal.json    the steps of an apply or undo that is under way
//! workspaces/HASH/
//!   snapshot        the latest, by which unchanged files are known
//!   spare/          a tree that a view has given up
//! ```

mod apply;
mod checkpoints;
mod commits;
mod diff;
mod diff_page;
mod landing;
mod listing;
mod manifest;
mod patch;
mod runs;
mod views;
mod visit;

pub use apply::OnChange;
#[cfg(any(test, fuzzing))]
pub use apply::merge_text;
pub use checkpoints::{
    Checkpoints, Comparison, JobCheckpoint, Reach, Rewind, missing_checkpoint, recover_undos,
    refusal_of, unfit_workspaces,
};
pub use commits::{Goal, Signing};
pub use diff_page::{Fingerprint, Part};
pub use listing::{DRY_RUN, LISTED_CHANGES};
pub use runs::{Onlooker, ViewChoice, ViewRun, Views};
pub use views::{ViewSet, ViewsInUse, sweep};
