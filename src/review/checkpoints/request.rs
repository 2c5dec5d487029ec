//! What an undo or a restore is asked to do.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::reach::Reach;
use crate::api::Prefix;
use crate::store::CheckpointRecord;

/// What SQLite adds to the name of a database for its logs, which go wherever that goes.
pub(super) const LOGS: [&str; 2] = ["-wal", "-journal"];

pub struct Rewind<'a> {
    /// The state to go back to.
    pub record: &'a CheckpointRecord,
    /// The last state whose changes are taken back. `None`: the present one.
    pub until: Option<&'a str>,
    pub reach: Reach,
    pub prefix: Prefix,
    /// They start at the workspace. Without any, all of it is meant, with git's own state.
    pub paths: Vec<PathBuf>,
    /// For the checkpoint that is taken first, but for its `root`.
    pub first: CheckpointRecord,
}

impl Rewind<'_> {
    pub(super) fn is_chosen(&self, path: &Path) -> bool {
        self.paths.is_empty() || self.paths.iter().any(|chosen| Self::holds(chosen, path))
    }

    pub(super) fn holds(chosen: &Path, path: &Path) -> bool {
        path.starts_with(chosen) || database_of(path) == chosen
    }
}

/// The file whose log `path` would be, or else itself.
pub(super) fn database_of(path: &Path) -> &Path {
    let bytes = path.as_os_str().as_bytes();
    let stem = LOGS.iter().find_map(|it| bytes.strip_suffix(it.as_bytes()));
    Path::new(OsStr::from_bytes(stem.unwrap_or(bytes)))
}
