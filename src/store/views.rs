//! Where the views of review runs are kept, and what retention needs to know of them.

use std::fs;
use std::path::PathBuf;

use super::{Lock, Store, remove_tree, write_atomically};
use crate::wire::{Context, JobId, Result, Review};

impl Store {
    pub fn views_folder(&self) -> PathBuf {
        self.folder.join("views")
    }

    pub fn view_folder(&self, view: JobId) -> PathBuf {
        self.views_folder().join(view.to_string())
    }

    pub fn views(&self) -> impl Iterator<Item = JobId> {
        let entries = fs::read_dir(self.views_folder()).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
    }

    /// `None` if the view has never had a change.
    pub fn review(&self, view: JobId) -> Option<Review> {
        match fs::read(self.view_folder(view).join("review")) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => None,
            other => Some(other.ok().and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or(Review::Pending)),
        }
    }

    pub fn set_review(&self, view: JobId, review: Option<Review>) -> Result<()> {
        let path = self.view_folder(view).join("review");
        match review {
            _ if review == self.review(view) => Ok(()),
            Some(review) => write_atomically(&path, &serde_json::json!(review).to_string(), 0o600),
            None => fs::remove_file(&path).cannot(format_args!("remove {}", path.display())),
        }
    }

    /// A view goes with the last of its jobs.
    pub(super) fn remove_unused_views(&self) -> Result<()> {
        let is_used = |view| self.with(|db| db.prepare_cached("SELECT 1 FROM jobs WHERE view = ?")?.exists([view]));
        for view in self.views() {
            let folder = self.view_folder(view);
            // A new view is locked from before it has this name until its job is recorded.
            if !is_used(view)?
                && let Ok(Some(_lock)) = Lock::try_take(&folder)
                && !is_used(view)?
                && let Err(error) = remove_tree(&folder)
            {
                tracing::warn!("can't remove {}: {error}", folder.display());
            }
        }
        Ok(())
    }
}
