//! Where views and snapshots are kept, and what retention needs to know of them.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Lock, Store, remove_tree, write_atomically};
use crate::api::{Context, JobId, Result, Review, Timestamp};

impl Store {
    pub fn views_folder(&self) -> PathBuf {
        self.folder.join("views")
    }

    /// The content of the files in all snapshots.
    pub fn objects_folder(&self) -> PathBuf {
        self.folder.join("objects")
    }

    /// What makes the next view of each workspace quick.
    pub fn workspaces_folder(&self) -> PathBuf {
        self.folder.join("workspaces")
    }

    /// What makes a new process's first checkpoint of each workspace quick.
    pub fn stamps_folder(&self) -> PathBuf {
        self.folder.join("stamps")
    }

    /// The journals of the undos and restores that are under way.
    pub fn undos_folder(&self) -> PathBuf {
        self.folder.join("undos")
    }

    pub fn view_folder(&self, view: JobId) -> PathBuf {
        self.views_folder().join(view.to_string())
    }

    /// That of the view's project with this number. Its workspace is 0.
    pub fn part_folder(&self, view: JobId, number: usize) -> PathBuf {
        match number {
            0 => self.view_folder(view),
            _ => self.view_folder(view).join(format!("also/{number}")),
        }
    }

    pub fn part_folders(&self, view: JobId) -> impl Iterator<Item = PathBuf> {
        let further = (1..).map(move |number| self.part_folder(view, number));
        [self.view_folder(view)]
            .into_iter()
            .chain(further.take_while(|it| it.exists()))
    }

    pub fn views(&self) -> impl Iterator<Item = JobId> {
        super::recovery::ids_in(&self.views_folder())
    }

    /// While this file exists, the view is discarded, whatever its other files say. Making it needs
    /// no space.
    pub fn discard_mark(&self, view: JobId) -> PathBuf {
        self.view_folder(view).join("discarded")
    }

    pub fn review(&self, view: JobId) -> Review {
        if self.discard_mark(view).exists() {
            return Review::Discarded;
        }
        let parts = self.part_folders(view).map(|folder| review_in(&folder));
        parts.fold(Review::Clean, Review::and)
    }

    /// For the part of the view that is in `folder`.
    pub fn set_review(&self, view: JobId, folder: &Path, review: Review) -> Result<()> {
        let path = folder.join("review");
        match review {
            _ if self.discard_mark(view).exists() || review == review_in(folder) => Ok(()),
            Review::Clean => {
                fs::remove_file(&path).cannot(format_args!("remove {}", path.display()))
            }
            _ => write_atomically(&path, &serde_json::json!(review).to_string(), 0o600),
        }
    }

    /// The views that are not discarded, and on which no run has been for `age`.
    pub fn views_idle_for(&self, age: Duration) -> Result<Vec<JobId>> {
        let sql = "SELECT view FROM jobs WHERE view IS NOT NULL GROUP BY view
            HAVING count(server) = 0 AND max(ended) < ? ORDER BY min(serial)";
        let mut idle: Vec<_> = self.read(|db| {
            db.prepare(sql)?
                .query_map([Timestamp::ago(age)], |row| row.get(0))?
                .collect()
        })?;
        idle.retain(|view| {
            self.view_folder(*view).exists() && self.review(*view) != Review::Discarded
        });
        Ok(idle)
    }

    pub(super) fn has_job_on(&self, view: JobId) -> Result<bool> {
        self.read(|db| {
            db.prepare_cached("SELECT 1 FROM jobs WHERE view = ?")?
                .exists([view])
        })
    }

    /// A view goes with the last of its jobs, unless it is pending.
    pub(super) fn remove_unused_views(&self) -> Result<()> {
        let is_used =
            |view| Result::<_>::Ok(self.review(view) == Review::Pending || self.has_job_on(view)?);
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

fn review_in(folder: &Path) -> Review {
    match fs::read(folder.join("review")) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Review::Clean,
        // In doubt, the view is kept.
        other => other
            .ok()
            .and_then(|text| serde_json::from_slice(&text).ok())
            .unwrap_or(Review::Pending),
    }
}
