//! Review mode: runs work on a copy-on-write view of the workspace, and their changes are applied only on request.
//!
//! ```text
//! views/JOB/
//!   manifest.json   each touched path: as it was, as the host should have it now, and as the view has it
//!   upper/, git/    the overlays' upper layers, for the workspace and a linked worktree's git folder
//!   blobs/          what the touched files held before, named by SHA-256
//!   commits/bundle  the commits that were made inside
//!   journal.json    the steps of an apply or undo that is under way
//! ```

mod apply;
mod commits;
mod diff;
mod ignored;
mod journal;
mod manifest;
mod name;
mod outset;
mod scan;
mod seal;
mod tree;
mod view;

use name::Name;
pub use view::View;
