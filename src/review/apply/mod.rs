//! Writes a view's changes to the workspace, and takes them back.

mod conflict;
mod journal;
mod merge;
mod steps;
mod undo;

pub use merge::{merge, merge_text};
pub use steps::OnChange;
