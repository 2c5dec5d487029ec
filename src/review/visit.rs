//! Lets a file tool work on a view.

use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use cordon_policy::planner::Purpose;
use cordon_sandbox::plan::MAX_LINKS;
use tokio::task::block_in_place;

use super::runs::{Onlooker, ViewRun, Views};
use super::views::ViewSet;
use crate::api::{Code, JobId, Result};
use crate::run::RunSpec;

/// Keeps the view's tree in place until it ends.
pub enum Visit {
    /// It needs no turn, so it works beside a run.
    Reading(#[expect(dead_code, reason = "it is held for its lock")] Box<ViewSet>),
    AsRun(Option<ViewRun>),
}

impl Views {
    /// Puts `spec` on the view `id`.
    pub async fn visit(&self, id: JobId, spec: &mut RunSpec, onlooker: Onlooker) -> Result<Visit> {
        if spec.context.purpose == Purpose::ReadFile {
            let view = block_in_place(|| ViewSet::peek(&self.store, id))?;
            if view.has_trees() {
                spec.context.view = Some(block_in_place(|| {
                    view.read_only_layers(&spec.context.profile)
                })?);
                return Ok(Visit::Reading(view.into()));
            }
        }
        self.enter(self.resume(id).await?, id, spec, onlooker)
            .await
            .map(Visit::AsRun)
    }
}

impl Visit {
    pub async fn end(self) {
        if let Self::AsRun(Some(run)) = self {
            run.leave().await;
        }
    }
}

impl ViewSet {
    /// What a caller means by `written`, which is `from_root` if it starts at the first root. A
    /// view's changes are listed by their paths from its workspace, so it may start there too.
    pub fn meant_by(&self, written: &Path, from_root: PathBuf) -> Result<PathBuf> {
        let inner = self.workspace().join(written);
        if inner == from_root || !self.projects().iter().any(|top| from_root.starts_with(top)) {
            return Ok(inner);
        }
        let layers = self.bare_layers()?;
        let exists = |path: &Path| match layers.overlays.is_empty() {
            true => path.symlink_metadata().is_ok(),
            false => layers.find(path).is_some(),
        };
        let first = written.components().find(|it| *it != Component::CurDir);
        if !first.is_some_and(|name| exists(&self.workspace().join(name))) {
            return Ok(from_root);
        }
        match [exists(&inner), exists(&from_root)] {
            [true, false] => Ok(inner),
            [false, true] => Ok(from_root),
            _ => {
                let error = format!(
                    "{} could be {} or {}",
                    written.display(),
                    inner.display(),
                    from_root.display()
                );
                Err(Code::InvalidArgument
                    .because(error)
                    .fix("give the absolute path"))
            }
        }
    }

    /// Where the absolute `path` leads in the view. It must stay in its projects.
    pub fn follow_links(&self, path: &Path, with_last: bool) -> Result<PathBuf> {
        let layers = self.bare_layers()?;
        let projects = self.projects();
        let is_within = |path: &Path| projects.iter().any(|top| path.starts_with(top));
        let mut place = PathBuf::new();
        let mut links = 0;
        let mut pending: Vec<_> = path.iter().rev().map(OsString::from).collect();
        while let Some(part) = pending.pop() {
            if part == ".." {
                place.pop();
                continue;
            }
            place.push(part);
            let real = match layers.overlays.is_empty() {
                true => Some(place.clone()).filter(|it| is_within(it)),
                false => layers.find(&place).map(|(real, _)| real),
            };
            let is_followed = links < MAX_LINKS && (with_last || !pending.is_empty());
            if let Some(target) = real
                .filter(|_| is_followed)
                .and_then(|real| real.read_link().ok())
            {
                links += 1;
                place.pop();
                pending.extend(target.iter().rev().map(OsString::from));
            }
        }
        if !is_within(&place) {
            let error = format!(
                "{} is outside the view of {}, or leads out of it",
                path.display(),
                self.workspace().display()
            );
            return Err(Code::AccessDenied.because(error).fix("leave `job_id` out"));
        }
        Ok(place.components().collect())
    }
}
