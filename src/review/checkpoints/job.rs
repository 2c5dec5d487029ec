//! A job's checkpoints of one of its projects: before it, at each request to its model, and after it.
//!
//! While nothing changes, none of this leaves the event loop, or costs a commit of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cordon_policy::config::Workspace;
use cordon_policy::planner::{self, PlanContext, Planned};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::changes::Comparison;
use super::reach::Reach;
use super::taking::{Checkpoints, Followed};
use crate::api::{Code, Error, Prefix, Result, Run, Timestamp};
use crate::blocking::unblock;
use crate::jobs::Extension;
use crate::run::RunSpec;
use crate::store::{CheckpointRecord, Writer};
use crate::workspace::snapshot::{Progress, State};

/// The changes are made already, so this many are enough to say what has happened.
const CHANGES_IN_A_RUN: usize = 30;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

pub struct JobCheckpoint {
    checkpoints: Arc<Checkpoints>,
    writer: Writer,
    /// Its `root` is empty until the state before the job is known.
    record: CheckpointRecord,
    project: Workspace,
    open: Option<Arc<Open>>,
}

/// The checkpoints of a job that is under way.
struct Open {
    checkpoints: Arc<Checkpoints>,
    followed: Arc<Followed>,
    context: Arc<PlanContext>,
    planned: Arc<Planned>,
    project: Workspace,
    record: CheckpointRecord,
    before: State,
    began: Instant,
    /// The state that was taken last, and how many requests there have been.
    latest: parking_lot::Mutex<(State, u32)>,
}

struct CancelOnDrop(Arc<Progress>);

impl JobCheckpoint {
    pub fn new(
        checkpoints: Arc<Checkpoints>,
        writer: Writer,
        mut record: CheckpointRecord,
        context: &PlanContext,
        project: &Workspace,
    ) -> Self {
        record.workspace.clone_from(&project.path);
        // Only one can be stored together with the job.
        let planned = planner::remembered_plan(context).filter(|_| context.also.is_empty());
        let known = planned.and_then(|planned| checkpoints.at_once(&planned, &project.path));
        record
            .root
            .extend(known.map(|(_, state)| state.root.to_string()));
        Self {
            checkpoints,
            writer,
            record,
            project: project.clone(),
            open: None,
        }
    }

    /// What can be stored together with the job.
    pub fn known(&self) -> Option<CheckpointRecord> {
        Some(&self.record).filter(|it| !it.root.is_empty()).cloned()
    }

    /// `None` if the run can't write its workspace.
    async fn begin(
        &mut self,
        context: Arc<PlanContext>,
        waiting: &(dyn Fn(&str) + Sync),
    ) -> Result<Option<(Arc<Planned>, Arc<Followed>, State)>> {
        // Asked again now that the job is stored, so that no sweep can have come in between.
        if let Some(planned) = planner::remembered_plan(&context) {
            if !planned.plan.writes_host() {
                return Ok(None);
            }
            if let Some((followed, state)) = self.checkpoints.at_once(&planned, &self.project.path)
                && state.root.to_string() == self.record.root
            {
                return Ok(Some((planned, followed, state)));
            }
        }
        let progress = CancelOnDrop(Arc::default());
        let (checkpoints, shared) = (Arc::clone(&self.checkpoints), Arc::clone(&progress.0));
        let project = self.project.clone();
        let take = unblock(move || {
            // If there can be no plan, the run's own attempt says why.
            let planned = planner::plan(&context).ok();
            let reach = planned.map(|planned| Reach::in_project(context, planned, project));
            let reach = reach.filter(Reach::writes_workspace);
            let take =
                |reach: Reach| Ok((checkpoints.take_before(&reach, &shared)?, reach.planned));
            reach.map(take).transpose()
        });
        let report = async {
            loop {
                tokio::time::sleep(PROGRESS_INTERVAL).await;
                waiting(&format!("taking a checkpoint: {} files", progress.0.done()));
            }
        };
        let taken: Result<_> = tokio::select! { taken = take => taken, never = report => never };
        let Some(((followed, taken), planned)) = taken? else {
            return Ok(None);
        };
        self.record.root = taken.state.root.to_string();
        self.record.time = Timestamp::now();
        let record = self.record.clone();
        self.writer
            .submit(move |store| store.add_checkpoint(&record))
            .await?;
        Ok(Some((planned, followed, taken.state)))
    }
}

impl Extension for JobCheckpoint {
    fn is_timed(&self) -> bool {
        false
    }

    fn before_plan<'a>(
        &'a mut self,
        spec: &'a mut RunSpec,
        waiting: &'a (dyn Fn(&str) + Sync),
    ) -> BoxFuture<'a, Result<()>> {
        async move {
            let context = Arc::new(spec.context.clone());
            let was_stored = !self.record.root.is_empty();
            match self.begin(Arc::clone(&context), waiting).await {
                Ok(Some((planned, followed, before))) => {
                    let open = Arc::new(Open {
                        checkpoints: Arc::clone(&self.checkpoints),
                        followed,
                        context,
                        planned,
                        project: self.project.clone(),
                        record: self.record.clone(),
                        before,
                        began: Instant::now(),
                        latest: (before, 0).into(),
                    });
                    self.open = Some(Arc::clone(&open));
                    spec.before_request.push(Arc::new(move || {
                        let open = Arc::clone(&open);
                        unblock(move || open.at_request()).boxed()
                    }));
                    return Ok(());
                }
                Ok(None) => {}
                Err(error) => {
                    let prefix = Prefix::between(&context.workspace.path, &self.project.path);
                    spec.notes.push(prefix.note(missing_checkpoint(&error)));
                }
            }
            if let Some(job) = self.record.job.filter(|_| was_stored) {
                let workspace = self.project.path.clone();
                let _ = self
                    .writer
                    .submit(move |store| store.withdraw_checkpoint(job, &workspace))
                    .await;
            }
            Ok(())
        }
        .boxed()
    }

    fn finish<'a>(self: Box<Self>, run: &'a mut Run, _: Option<&'a str>) -> BoxFuture<'a, ()> {
        async move {
            // The job's record ends all of its checkpoints alike, which may not do for several.
            let needs_end =
                |open: &Arc<Open>| !open.context.also.is_empty() || !open.is_unchanged();
            let Some(open) = self.open.filter(needs_end) else {
                return;
            };
            let mut own = run.clone();
            *run = unblock(move || {
                if let Err(error) = open.end(&mut own) {
                    own.notes.push(format!(
                        "its changes are not listed; job_diff tries again: {error}"
                    ));
                }
                open.checkpoints.keep_within(&open.context.settings.config);
                own
            })
            .await;
        }
        .boxed()
    }
}

impl Open {
    fn reach(&self) -> Reach {
        Reach::in_project(
            Arc::clone(&self.context),
            Arc::clone(&self.planned),
            self.project.clone(),
        )
    }

    fn is_unchanged(&self) -> bool {
        let latest = self.latest.try_lock().map(|latest| latest.0);
        latest.is_some_and(|it| {
            it.root == self.before.root && self.followed.is_still(it, self.began.elapsed())
        })
    }

    fn at_request(&self) {
        let (latest, requests) = &mut *self.latest.lock();
        *requests += 1;
        let mut record_change = || {
            let taken = self.checkpoints.take_later(
                &self.followed,
                &self.reach(),
                *latest,
                Duration::ZERO,
            )?;
            if std::mem::replace(latest, taken.state).root != taken.state.root {
                self.checkpoints.store.add_checkpoint(&CheckpointRecord {
                    time: Timestamp::now(),
                    ended: Some(Timestamp::now()),
                    step: *requests,
                    root: taken.state.root.to_string(),
                    ..self.record.clone()
                })?;
            }
            Result::<_>::Ok(())
        };
        if let Err(error) = record_change() {
            tracing::warn!("no checkpoint was taken at an agent's request: {error}");
        }
        self.checkpoints.keep_within(&self.context.settings.config);
    }

    fn end(&self, run: &mut Run) -> Result<()> {
        let store = &self.checkpoints.store;
        let all = self.record.job.map(|job| store.checkpoints_of(job));
        let record = all
            .transpose()?
            .into_iter()
            .flatten()
            .find(|it| it.workspace == self.project.path)
            .ok_or_else(|| Code::NotFound.because("its checkpoint is gone"))?;
        // Also if the rest fails. A job without one is taken to have changed nothing.
        let of_another = run.checkpoint;
        run.checkpoint = of_another.or(Some(record.id));
        let reach = self.reach();
        let latest = self.latest.lock().0;
        let taken =
            self.checkpoints
                .take_later(&self.followed, &reach, latest, self.began.elapsed())?;
        store.end_checkpoint(record.id, Some(&taken.state.root.to_string()))?;

        let states = [self.before.root, taken.state.root];
        let comparison = Comparison::new(store, &taken.objects, &record, states, Some(&reach))?;
        let changes = comparison.changes(CHANGES_IN_A_RUN);
        let prefix = Prefix::between(&self.context.workspace.path, &self.project.path);
        run.notes.extend(
            comparison
                .brief_notes
                .iter()
                .map(|note| prefix.note(note.clone())),
        );
        if !comparison.has_changes {
            run.checkpoint = of_another;
            return Ok(());
        }
        let others = store.checkpoints_beside(&record, Timestamp::now())?;
        if !changes.changes.is_empty()
            && others
                .iter()
                .any(|other| other.is_before_change() && !other.is_service)
        {
            let note =
                "other calls could write the workspace meanwhile, so some changes may be theirs";
            run.notes.push(prefix.note(note.into()));
        }
        let mut all = run.take_changes();
        prefix.add_to(&mut all, changes, CHANGES_IN_A_RUN);
        run.set_changes(all);
        Ok(())
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// The note for a call that goes on without a checkpoint.
pub fn missing_checkpoint(cause: &Error) -> String {
    format!(
        "this has no checkpoint, and can't be undone, since {}; see `cordon doctor`",
        cause.summary()
    )
}
