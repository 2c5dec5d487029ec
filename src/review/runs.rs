//! Puts runs on views, and takes stock when they end.
//!
//! A view's methods work on files and can take seconds, so each is called where the thread has left
//! the event loop.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cordon_policy::config::Settings;
use cordon_policy::paths::Resolved;
use cordon_policy::planner::{self, PlanContext, ViewLayers};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::mpsc;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::checkpoints::root_of;
use super::commits::Git;
use super::views::{ScanMode, View, ViewInUse, ViewSet, ViewsInUse};
use crate::api::text::listed;
use crate::api::{Code, JobId, Result, Review, Run};
use crate::blocking::unblock;
use crate::jobs::Extension;
use crate::run::{RunSpec, Runner, SharedView};
use crate::store::{CheckpointRecord, Store};
use crate::workspace::snapshot::{Hash, Progress};

/// With the output, this many still fit in what a client shows its model.
const CHANGES_IN_A_RUN: usize = 100;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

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
    /// A new one that starts at a checkpoint, and not at the workspace as it is.
    From(Box<CheckpointRecord>),
    Again(Box<ViewSet>),
    /// One that a service is on.
    Shared(Arc<ViewInUse>),
}

/// Whoever waits while a workspace is copied.
#[derive(Clone)]
pub struct Onlooker {
    pub progress: mpsc::Sender<String>,
    pub cancel: CancellationToken,
}

/// A run's hold on its view.
pub struct ViewRun {
    views: Views,
    in_use: Arc<ViewInUse>,
    is_first: bool,
}

impl ViewChoice {
    /// Those of a view which exists, its workspace first.
    pub fn projects(&self) -> Option<Vec<PathBuf>> {
        match self {
            Self::None | Self::New | Self::From(_) => None,
            Self::Again(view) => Some(view.projects()),
            Self::Shared(in_use) => Some(in_use.view.projects()),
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

    /// Also takes stock of a run whose server ended before it could.
    pub async fn open(&self, id: JobId) -> Result<ViewSet> {
        let mut view = block_in_place(|| ViewSet::open(&self.store, id))?;
        if view.is_running() {
            self.end_run(&mut view).await?;
            block_in_place(|| view.give_up_trees());
        }
        Ok(view)
    }

    /// Does that for a reader, who can do without it.
    pub async fn settle(&self, id: JobId) {
        if block_in_place(|| ViewSet::peek(&self.store, id).is_ok_and(|view| view.is_running())) {
            let _ = self.open(id).await;
        }
    }

    /// Makes `spec` a review run if it is to be one. `job` names a new view.
    pub async fn enter(
        &self,
        viewing: ViewChoice,
        job: JobId,
        spec: &mut RunSpec,
        onlooker: Onlooker,
    ) -> Result<Option<ViewRun>> {
        let is_first = matches!(viewing, ViewChoice::New | ViewChoice::From(_));
        let start = match &viewing {
            ViewChoice::From(record) => Some(root_of(&record.root)?),
            _ => None,
        };
        if matches!(viewing, ViewChoice::None) {
            return Ok(None);
        }
        block_in_place(|| check_workspace(&mut spec.context, &viewing))?;
        let in_use = match viewing {
            ViewChoice::Shared(in_use) => in_use,
            other => {
                let mut view = match other {
                    ViewChoice::Again(view) => *view,
                    _ => block_in_place(|| ViewSet::create(&self.store, job, &spec.context))?,
                };
                let ready = self.provide_trees(&mut view, spec, start, onlooker).await;
                match ready.and_then(|()| block_in_place(|| self.begin_run(&mut view, spec))) {
                    Ok((layers, mount)) => {
                        self.in_use.begin(view, layers, mount, spec.is_service())
                    }
                    Err(error) if is_first => {
                        return Err(error).inspect_err(|_| block_in_place(|| view.remove()));
                    }
                    Err(error) => return Err(error),
                }
            }
        };
        spec.context.view = Some(in_use.layers.clone());
        spec.shared_view = in_use.mount.clone();
        Ok(Some(ViewRun {
            views: self.clone(),
            in_use,
            is_first,
        }))
    }

    /// Also mounts the view, if other runs are to be on it too.
    fn begin_run(
        &self,
        view: &mut ViewSet,
        spec: &RunSpec,
    ) -> Result<(ViewLayers, Option<Arc<SharedView>>)> {
        let layers = view.begin_run(&spec.context.profile)?;
        let is_shared = spec.is_service() || spec.mcp.is_some();
        let mount = is_shared
            .then(|| self.runner.share_view(&layers))
            .transpose()?;
        Ok((layers, mount.map(Arc::new)))
    }

    pub(super) fn git(&self) -> Git<'_> {
        Git {
            runner: &self.runner,
            settings: &self.settings,
        }
    }

    /// A view with nothing pending starts from the workspace as it is now, or from the state at `start`.
    async fn provide_trees(
        &self,
        view: &mut ViewSet,
        spec: &mut RunSpec,
        mut start: Option<Hash>,
        onlooker: Onlooker,
    ) -> Result<()> {
        view.require_kept()?;
        block_in_place(|| view.give_up_trees());
        for part in view.parts.iter_mut().filter(|it| !it.has_tree()) {
            self.provide_tree(part, spec, start.take(), onlooker.clone())
                .await?;
        }
        Ok(())
    }

    async fn provide_tree(
        &self,
        view: &mut View,
        spec: &mut RunSpec,
        start: Option<Hash>,
        onlooker: Onlooker,
    ) -> Result<()> {
        let progress = Arc::<Progress>::default();
        let reporter = AbortOnDropHandle::new(tokio::spawn(onlooker.follow(Arc::clone(&progress))));
        let tree = block_in_place(|| view.make_tree(&spec.context, start, &progress))?;
        drop(reporter);
        let histories = self
            .git()
            .begin_histories(view, tree.layers(view)?, &tree.repositories)
            .await;
        let note = |error| format!("if this run makes commits, an apply won't fetch them: {error}");
        let histories = histories
            .map_err(|error| spec.notes.push(note(error)))
            .unwrap_or_default();
        block_in_place(|| view.adopt_tree(tree, histories))
    }

    /// Records what the view's last run has changed. Returns what the caller should know.
    async fn end_run(&self, view: &mut ViewSet) -> Result<Vec<String>> {
        let mut notes = Vec::new();
        for part in view.parts.iter_mut().filter(|it| it.manifest.is_running) {
            let own = self.end_run_on(part).await?;
            notes.extend(own.into_iter().map(|note| part.prefix.note(note)));
        }
        Ok(notes)
    }

    async fn end_run_on(&self, view: &mut View) -> Result<Vec<String>> {
        let (changed, mut notes) = match view.has_tree() {
            true => block_in_place(|| view.take_stock(&self.settings.account, ScanMode::Final))
                .map(|it| (it.files, it.notes))?,
            false => (
                Vec::from_iter(view.manifest.git_dir.clone().map(|it| it.0)),
                Vec::new(),
            ),
        };
        notes.extend(view.manifest.notes_on_left_out());
        if let Err(error) = self.git().update_histories(view, &changed).await {
            // It may hold commits, so it must not pass for clean.
            view.manifest.unfetched = true;
            notes.push(format!(
                "if the run made commits, an apply won't fetch them: {error}"
            ));
        } else if view.manifest.unfetched {
            notes.push("there are new commits, which an apply fetches under refs/cordon/".into());
        }
        if view.manifest.unfetched {
            view.manifest.review = Review::Pending;
        }
        view.manifest.is_running = false;
        block_in_place(|| view.save()).map(|()| notes)
    }
}

fn check_workspace(context: &mut PlanContext, viewing: &ViewChoice) -> Result<()> {
    if matches!(viewing, ViewChoice::New) {
        context.refresh_workspace()?;
    }
    let account = context.account();
    let state = Resolved::new(&account.state_folder).path;
    let projects = Vec::from_iter(context.workspaces().map(|it| it.path.clone()));
    let is_too_wide = |it: &&PathBuf| account.home.path.starts_with(it) || state.starts_with(it);
    if let Some(folder) = projects.iter().find(is_too_wide) {
        let error = format!(
            "no view can be made of {}, which holds the home folder or cordon's state",
            folder.display()
        );
        return Err(Code::Unavailable
            .because(error)
            .fix("work in a project's folder"));
    }
    let earlier = match viewing {
        ViewChoice::From(record) => {
            [std::slice::from_ref(&record.workspace), &projects[1..]].concat()
        }
        other => other.projects().unwrap_or(projects.clone()),
    };
    if earlier == projects {
        return Ok(());
    }
    let [earlier, now] =
        [earlier, projects].map(|all| listed(&Vec::from_iter(all.iter().map(|it| it.display()))));
    Err(Code::Conflict.because(format_args!(
        "the view is of {earlier}, but the workspace is now {now}"
    )))
}

impl Onlooker {
    async fn follow(self, progress: Arc<Progress>) {
        while self
            .cancel
            .run_until_cancelled(tokio::time::sleep(PROGRESS_INTERVAL))
            .await
            .is_some()
        {
            let _ = self
                .progress
                .try_send(format!("copying the workspace: {} files", progress.done()));
        }
        progress.cancel();
    }
}

impl ViewRun {
    pub fn view(&self) -> JobId {
        self.in_use.view.id
    }

    /// Frees the view unless another run is on it. For a run that has no result.
    pub async fn leave(self) {
        let Some(mut view) = self.in_use.leave().await else {
            return;
        };
        if self.is_first {
            return block_in_place(|| view.remove());
        }
        match self.views.end_run(&mut view).await {
            Ok(_) => block_in_place(move || view.give_up_trees()),
            Err(error) => tracing::warn!("{error}"),
        }
    }
}

impl Extension for ViewRun {
    /// Adds the changes to the result, and frees the view unless another run is on it.
    fn finish<'a>(self: Box<Self>, run: &'a mut Run, _: Option<&'a str>) -> BoxFuture<'a, ()> {
        let Self { views, in_use, .. } = *self;
        let id = in_use.view.id;
        async move {
            let listed = |view: &ViewSet| view.changes(Path::new(""), CHANGES_IN_A_RUN);
            let outcome = match in_use.leave().await {
                None => block_in_place(|| {
                    ViewSet::peek_now(&views.store, id).map(|(view, _)| listed(&view))
                }),
                Some(mut view) => views.end_run(&mut view).await.map(|notes| {
                    run.notes.extend(notes);
                    block_in_place(move || {
                        view.give_up_trees();
                        listed(&view)
                    })
                }),
            };
            match outcome {
                Ok(listed) => {
                    run.review = Some(listed.review);
                    run.set_changes(listed);
                }
                Err(error) => {
                    run.review = Some(Review::Pending);
                    run.notes.push(format!(
                        "the changes are kept, but not listed yet; job_diff tries again: {error}"
                    ));
                }
            }
        }
        .boxed()
    }

    fn abandon(self: Box<Self>) -> BoxFuture<'static, ()> {
        self.leave().boxed()
    }
}
