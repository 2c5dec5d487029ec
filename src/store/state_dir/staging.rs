//! Folders that belong to no job yet, or never will.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::api::{Context, Result};
use crate::store::{Lock, Store, remove_tree};

/// A folder is made a moment before it is locked.
const GRACE: Duration = Duration::from_secs(60);

/// Removed when dropped, unless it has been moved. The lock shows that its process is alive.
pub struct StagingDir {
    pub path: PathBuf,
    lock: Lock,
}

impl Store {
    pub fn staging_dir(&self) -> Result<StagingDir> {
        let path = self.folder.join(format!(
            "drafts/{:016x}",
            getrandom::u64().cannot("get random bytes")?
        ));
        let lock = fs::create_dir(&path).and_then(|()| Lock::take(&path));
        Ok(StagingDir {
            lock: lock.cannot(format_args!("create {}", path.display()))?,
            path,
        })
    }

    pub(in crate::store) fn remove_abandoned_staging(&self) {
        for entry in fs::read_dir(self.folder.join("drafts"))
            .into_iter()
            .flatten()
            .flatten()
        {
            let age = entry
                .metadata()
                .and_then(|metadata| metadata.modified())
                .ok()
                .and_then(|time| time.elapsed().ok());
            if age > Some(GRACE) && Lock::try_take(&entry.path()).is_ok_and(|lock| lock.is_some()) {
                // A login that was refreshed in there has yet to be written back.
                if !self.logins().is_awaiting(&entry.path()) {
                    let _ = remove_tree(&entry.path());
                }
            }
        }
    }
}

impl StagingDir {
    /// A sandbox that has the folder mounted keeps it.
    pub fn move_to(self, destination: &Path) -> Result<Lock> {
        let parent = destination.parent().unwrap_or(destination);
        let moved = fs::create_dir_all(parent).and_then(|()| fs::rename(&self.path, destination));
        moved
            .and_then(|()| self.lock.0.try_clone().map(Lock))
            .cannot(format_args!("create {}", destination.display()))
    }
}

impl Drop for StagingDir {
    fn drop(&mut self) {
        if let Err(error) = remove_tree(&self.path) {
            tracing::warn!("can't remove {}: {error}", self.path.display());
        }
    }
}
