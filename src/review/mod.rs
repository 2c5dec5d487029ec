//! Review mode: runs work on a copy-on-write view of the workspace, and their changes are applied
//! only on request.
//!
//! ```text
//! views/JOB/
//!   manifest.json   each touched path: as it was, as the host should have it now, and as the view has it
//!   baseline.json   the workspace when a run began, until that run's changes are in the manifest
//!   upper/, git/    the overlays' upper layers, for the workspace and a linked worktree's git folder
//!   blobs/          what the touched files held before, named by SHA-256
//!   commits/bundle  the commits that were made inside
//!   branch/         git's new objects, while a branch is being made
//!   jobs/           who started each of its jobs, in case the database is lost
//!   journal.json    the steps of an apply or undo that is under way
//! ```

mod apply;
mod baseline;
mod branch;
mod commits;
mod conflict;
mod diff;
mod finalize;
mod git;
mod ignored;
mod in_use;
mod journal;
mod lifecycle;
mod manifest;
mod merge;
mod quarantine;
mod sheet;

mod runs;
mod scan;
mod tree;
mod view;

pub use apply::OnChange;
pub use in_use::ViewsInUse;
pub use sheet::{Fingerprint, Part};

pub use runs::{LISTED_CHANGES, ViewChoice, ViewRun, Views};
pub use view::View;
