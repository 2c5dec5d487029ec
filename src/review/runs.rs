//! Puts runs on views, and takes stock when they end.
//!
//! A view's methods work on files and can take seconds, so each is called where the thread has left
//! the event loop.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::task::block_in_place;

use super::git::Git;
use super::view::View;
use crate::blocking::unblock;
use crate::config::Settings;
use crate::jobs::Extension;
use crate::paths::Resolved;
use crate::planner;
use crate::planner::PlanContext;
use crate::run::Runner;
use crate::store::Store;
use crate::wire::{Changes, Code, JobId, Result, Review, Run};

/// With the output, this many still fit in what a client shows its model.
const CHANGES_IN_A_RUN: usize = 100;
/// In the result of anything but a run.
pub const LISTED_CHANGES: usize = 500;

/// All that the work on views needs.
#[derive(Clone)]
pub struct Views {
    pub store: Arc<Store>,
    pub runner: Arc<Runner>,
    pub settings: Arc<Settings>,
}

/// Which view the caller asks for. The profile may demand a new one anyway.
pub enum ViewChoice {
    None,
    New,
    Again(Box<View>),
}

/// A job's hold on its view.
pub struct ViewRun {
    views: Views,
    view: View,
    is_first: bool,
}

impl ViewChoice {
    /// `New` if the caller asks for review, or if the run could write and its profile demands it.
    pub async fn unless_resumed(is_asked_for: bool, context: &PlanContext) -> Result<Self> {
        if is_asked_for {
            return Ok(Self::New);
        }
        if !context.profile.demands_review() {
            return Ok(Self::None);
        }
        let context = context.clone();
        let writes = unblock(move || planner::plan(&context))
            .await?
            .plan
            .writes_host();
        Ok(if writes { Self::New } else { Self::None })
    }
}

impl Views {
    /// Makes the run of `context` a review run if it is to be one. `job` names a new view.
    pub fn enter(
        &self,
        viewing: ViewChoice,
        job: JobId,
        context: &mut PlanContext,
    ) -> Result<Option<ViewRun>> {
        let earlier = match viewing {
            ViewChoice::None => return Ok(None),
            ViewChoice::New => None,
            ViewChoice::Again(view) => Some(*view),
        };
        block_in_place(|| {
            if earlier.is_none() {
                context.refresh_workspace()?;
            }
            let workspace = &context.workspace.path;
            let account = context.account();
            let state = Resolved::new(&account.state_folder).path;
            if account.home.path.starts_with(workspace) || state.starts_with(workspace) {
                let error = format!(
                    "no view can be made of {}, which holds the home folder or cordon's state",
                    workspace.display()
                );
                return Err(Code::Unavailable
                    .because(error)
                    .fix("work in a project's folder"));
            }
            let is_first = earlier.is_none();
            let mut view = match earlier {
                Some(view) if view.workspace() != workspace => {
                    let error = format!(
                        "the view is of {}, but the workspace is now {}",
                        view.workspace().display(),
                        workspace.display()
                    );
                    return Err(Code::Conflict.because(error));
                }
                Some(view) => view,
                None => View::create(&self.store, job, &context.workspace)?,
            };
            context.view = Some(view.begin_run()?);
            Ok(Some(ViewRun {
                views: self.clone(),
                view,
                is_first,
            }))
        })
    }

    /// Also takes stock of a run whose server ended before it could.
    pub async fn open(&self, id: JobId) -> Result<View> {
        let mut view = block_in_place(|| View::open(&self.store, id))?;
        if !view.is_finalized() {
            self.take_stock(&mut view).await?;
        }
        Ok(view)
    }

    /// Applies the changes at `paths`, or all, and fetches the view's commits under the name of
    /// `job`.
    pub async fn apply(
        &self,
        view: &mut View,
        job: JobId,
        paths: Option<&[PathBuf]>,
    ) -> Result<Changes> {
        let mut changes = block_in_place(|| view.apply(paths, LISTED_CHANGES))?;
        // After the files, so that a conflict leaves no ref behind. After a crash in between, the
        // view is still pending.
        match self.git().fetch(view, job).await {
            Ok(references) => {
                changes.review = block_in_place(|| view.note_fetched())?;
                let (own, others): (Vec<_>, Vec<_>) = references
                    .into_iter()
                    .partition(|name| *name == format!("refs/cordon/{job}"));
                changes.reference = own.into_iter().next();
                changes.notes.extend(
                    others
                        .iter()
                        .map(|name| format!("further commits are in {name}")),
                );
            }
            Err(error) => changes.notes.push(format!(
                "the commits are not fetched; apply again to retry: {error}"
            )),
        }
        block_in_place(|| {
            let left = view.changes(Path::new(""), 0);
            changes.ignored_changes = left.ignored_changes;
            changes.ignored_paths = left.ignored_paths;
            if let Err(error) = self.store.count_view(job, view.id) {
                tracing::warn!("{error}");
            }
        });
        Ok(changes)
    }

    fn git(&self) -> Git<'_> {
        Git {
            runner: &self.runner,
            settings: &self.settings,
        }
    }

    /// Records what the view's last run has changed. Returns what the caller should know.
    async fn take_stock(&self, view: &mut View) -> Result<Vec<String>> {
        let mut survey = block_in_place(|| view.survey(&self.settings.account))?;
        let mut notes = Vec::new();
        for path in survey.other_repositories(view).into_iter().take(10) {
            notes.push(format!(
                "the run changed {}, and nothing under .git is ever applied",
                path.display()
            ));
        }
        if !survey.ignored.is_empty() {
            match self.git().tracked_and_ignored(view).await {
                Ok(tracked) => {
                    let tracked: HashSet<_> =
                        tracked.iter().flat_map(|file| file.ancestors()).collect();
                    survey
                        .ignored
                        .retain(|path| !tracked.contains(path.as_path()));
                }
                Err(error) => notes.push(format!(
                    "files that git tracks may be counted as ignored: {error}"
                )),
            }
        }
        if block_in_place(|| view.has_new_objects_in_submodule()) {
            notes.push(
                "commits that were made in a submodule stay in the view; only their files can be \
                 applied"
                    .into(),
            );
        }
        if view.has_new_objects() {
            let bundled = self.git().bundle(view).await;
            // After a failure it may hold commits, so it must not pass for clean.
            view.set_unfetched(bundled != Ok(false));
            match bundled {
                Ok(true) => notes.push(
                    "there are new commits, which an apply fetches under refs/cordon/".into(),
                ),
                Ok(false) => {}
                Err(error) => notes.push(format!(
                    "if the run made commits, an apply won't fetch them: {error}"
                )),
            }
        }
        block_in_place(|| view.finalize(survey)).map(|()| notes)
    }
}

impl ViewRun {
    pub fn view(&self) -> JobId {
        self.view.id
    }
}

impl Extension for ViewRun {
    /// Adds the changes to the result, and frees the view for the next run.
    fn finish<'a>(mut self: Box<Self>, run: &'a mut Run, _: Option<&'a str>) -> BoxFuture<'a, ()> {
        async move {
            run.review = Some(Review::Pending);
            match self.views.take_stock(&mut self.view).await {
                Ok(notes) => run.notes.extend(notes),
                Err(error) => {
                    return run.notes.push(format!(
                        "the changes are kept, but not listed yet; job_diff tries again: {error}"
                    ));
                }
            }
            let listed = block_in_place(move || self.view.changes(Path::new(""), CHANGES_IN_A_RUN));
            run.review = Some(listed.review);
            run.changes = Some(listed.changes);
            run.more_changes = listed.more_changes;
            run.ignored_changes = listed.ignored_changes;
            run.ignored_paths = listed.ignored_paths;
        }
        .boxed()
    }

    fn abandon(mut self: Box<Self>) -> BoxFuture<'static, ()> {
        async move {
            if self.is_first {
                block_in_place(|| self.view.remove());
            } else if let Err(error) = self.views.take_stock(&mut self.view).await {
                tracing::warn!("{error}");
            }
        }
        .boxed()
    }
}
