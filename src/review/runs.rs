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

use super::apply::OnChange;
use super::git::Git;
use super::in_use::{ViewInUse, ViewsInUse};
use super::scan::Stock;
use super::view::View;
use crate::blocking::unblock;
use crate::config::Settings;
use crate::jobs::Extension;
use crate::paths::Resolved;
use crate::planner;
use crate::planner::PlanContext;
use crate::run::{RunSpec, Runner};
use crate::store::Store;
use crate::store::{ControlMessage, JobRecord};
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
    pub in_use: Arc<ViewsInUse>,
}

/// Which view the caller asks for. The profile may demand a new one anyway.
pub enum ViewChoice {
    None,
    New,
    Again(Box<View>),
    /// One that a service is on.
    Shared(Arc<ViewInUse>),
}

/// A job's hold on its view.
pub struct ViewRun {
    views: Views,
    in_use: Arc<ViewInUse>,
    is_first: bool,
}

impl ViewChoice {
    /// That of a view which exists.
    pub fn workspace(&self) -> Option<&Path> {
        match self {
            Self::None | Self::New => None,
            Self::Again(view) => Some(view.workspace()),
            Self::Shared(in_use) => Some(&in_use.workspace),
        }
    }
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
    /// The view `id`, for another run.
    pub async fn resume(&self, id: JobId) -> Result<ViewChoice> {
        match self.in_use.shared(id) {
            Some(in_use) => Ok(ViewChoice::Shared(in_use)),
            None => Ok(ViewChoice::Again(self.open(id).await?.into())),
        }
    }

    /// Makes `spec` a review run if it is to be one. `job` names a new view.
    pub fn enter(
        &self,
        viewing: ViewChoice,
        job: JobId,
        spec: &mut RunSpec,
    ) -> Result<Option<ViewRun>> {
        if matches!(viewing, ViewChoice::None) {
            return Ok(None);
        }
        let is_first = matches!(viewing, ViewChoice::New);
        let is_service = spec.is_service();
        let context = &mut spec.context;
        block_in_place(|| {
            if is_first {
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
            if let Some(earlier) = viewing.workspace().filter(|earlier| earlier != workspace) {
                let error = format!(
                    "the view is of {}, but the workspace is now {}",
                    earlier.display(),
                    workspace.display()
                );
                return Err(Code::Conflict.because(error));
            }
            let in_use = match viewing {
                ViewChoice::Shared(in_use) => in_use,
                ViewChoice::Again(view) => self.in_use.begin(*view, is_service)?,
                _ => self.in_use.begin(
                    View::create(&self.store, job, &context.workspace)?,
                    is_service,
                )?,
            };
            context.view = Some(in_use.layers.clone());
            spec.shared_view = in_use.mount.clone();
            Ok(Some(ViewRun {
                views: self.clone(),
                in_use,
                is_first,
            }))
        })
    }

    /// If a run of any process is on the view `id`, has `read` look at it. With `is_fresh`, its
    /// changes are listed anew for that.
    pub async fn read_in_use<T>(
        &self,
        id: JobId,
        is_fresh: bool,
        read: impl FnOnce(&View) -> Result<T>,
    ) -> Result<Option<T>> {
        if is_fresh {
            self.snapshot(id).await?;
        }
        if let Some(view) = self.in_use.borrow(id).await {
            return block_in_place(|| read(&view)).map(Some);
        }
        block_in_place(|| {
            let mut running = self.store.running_jobs()?.into_iter();
            if !running.any(|job| job.view == Some(id) && self.is_elsewhere(&job)) {
                return Ok(None);
            }
            if is_fresh {
                self.snapshot_elsewhere(|job| job.view == Some(id))?;
            }
            read(&View::peek(&self.store, id)?).map(Some)
        })
    }

    /// Brings the record of the view `id` up to date, whoever has it. Returns whether a run is on
    /// it.
    pub async fn refresh(&self, id: JobId) -> Result<bool> {
        if self.read_in_use(id, true, |_| Ok(())).await?.is_some() {
            return Ok(true);
        }
        // Its server has ended before it could take stock.
        if !block_in_place(|| View::peek(&self.store, id))?.is_finalized() {
            self.open(id).await?;
        }
        Ok(false)
    }

    /// Records what the view `id` has changed so far, if a run of this process is on it.
    pub async fn snapshot(&self, id: JobId) -> Result<()> {
        let Some(mut view) = self.in_use.borrow(id).await else {
            return Ok(());
        };
        self.take_stock(&mut view, Stock::Snapshot).await.map(drop)
    }

    /// Has other processes do the same, for those of their jobs that are `wanted`.
    fn snapshot_elsewhere(&self, wanted: impl Fn(&JobRecord) -> bool) -> Result<()> {
        for job in self.store.running_jobs()? {
            if let Some((server, view)) = job.server.zip(job.view)
                && self.is_elsewhere(&job)
                && wanted(&job)
            {
                self.store
                    .request(server, ControlMessage::Snapshot, &view)?;
            }
        }
        Ok(())
    }

    fn is_elsewhere(&self, job: &JobRecord) -> bool {
        job.server != self.store.own_server()
    }

    /// Lets the runs on other views of `workspace` note what its files hold now. After an apply,
    /// nobody could tell what they started from, and so their changes could not be merged.
    async fn snapshot_all(&self, workspace: &Path) -> Result<()> {
        let is_there = |job: &JobRecord| job.cwd.starts_with(workspace);
        let running = block_in_place(|| self.store.running_jobs())?;
        for view in running
            .iter()
            .filter(|job| is_there(job))
            .filter_map(|job| job.view)
        {
            self.snapshot(view).await?;
        }
        block_in_place(|| self.snapshot_elsewhere(is_there))
    }

    /// Also takes stock of a run whose server ended before it could.
    pub async fn open(&self, id: JobId) -> Result<View> {
        let mut view = block_in_place(|| View::open(&self.store, id))?;
        if !view.is_finalized() {
            self.take_stock(&mut view, Stock::Final).await?;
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
        on_change: OnChange,
    ) -> Result<Changes> {
        if let Err(error) = self.snapshot_all(view.workspace()).await {
            tracing::warn!("{error}");
        }
        let mut changes = block_in_place(|| view.apply(paths, on_change, LISTED_CHANGES))?;
        // After the files, so that a conflict leaves no ref behind. After a crash in between, the
        // view is still pending.
        let fetch = async { self.git().fetch(view, view.bundled_refs(job)?).await };
        match fetch.await {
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

    pub fn git(&self) -> Git<'_> {
        Git {
            runner: &self.runner,
            settings: &self.settings,
        }
    }

    /// Records what the view's last run has changed. Returns what the caller should know.
    async fn take_stock(&self, view: &mut View, stock: Stock) -> Result<Vec<String>> {
        let mut survey = block_in_place(|| view.survey(&self.settings.account, stock))?;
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
        block_in_place(|| view.finalize(survey, stock)).map(|()| notes)
    }

    /// Takes stock, and puts what it finds into the result of a run that has ended.
    async fn report(&self, view: &mut View, stock: Stock, run: &mut Run) {
        run.review = Some(Review::Pending);
        match self.take_stock(view, stock).await {
            Ok(notes) => run.notes.extend(notes),
            Err(error) => {
                return run.notes.push(format!(
                    "the changes are kept, but not listed yet; job_diff tries again: {error}"
                ));
            }
        }
        let listed = block_in_place(|| view.changes(Path::new(""), CHANGES_IN_A_RUN));
        run.review = Some(listed.review);
        run.changes = Some(listed.changes);
        run.more_changes = listed.more_changes;
        run.ignored_changes = listed.ignored_changes;
        run.ignored_paths = listed.ignored_paths;
    }
}

impl ViewRun {
    pub fn view(&self) -> JobId {
        self.in_use.id
    }
}

impl Extension for ViewRun {
    /// Adds the changes to the result, and frees the view unless another run is on it.
    fn finish<'a>(self: Box<Self>, run: &'a mut Run, _: Option<&'a str>) -> BoxFuture<'a, ()> {
        let Self { views, in_use, .. } = *self;
        async move {
            let is_shared = Arc::strong_count(&in_use) > 1;
            if is_shared && let Some(mut view) = views.in_use.borrow(in_use.id).await {
                views.report(&mut view, Stock::Snapshot, run).await;
            }
            let Some(mut view) = in_use.leave().await else {
                return;
            };
            // If the others have left meanwhile, this run has its result already.
            let unused = &mut Run::default();
            views
                .report(
                    &mut view,
                    Stock::Final,
                    if is_shared { unused } else { run },
                )
                .await;
            block_in_place(|| drop(view));
        }
        .boxed()
    }

    fn abandon(self: Box<Self>) -> BoxFuture<'static, ()> {
        let Self {
            views,
            in_use,
            is_first,
        } = *self;
        async move {
            let Some(mut view) = in_use.leave().await else {
                return;
            };
            if is_first {
                block_in_place(|| view.remove());
            } else if let Err(error) = views.take_stock(&mut view, Stock::Final).await {
                tracing::warn!("{error}");
            }
        }
        .boxed()
    }
}
