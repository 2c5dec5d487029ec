//! What calls do with checkpoints: take one before a write, show what a plain job has changed, and
//! take that back. The command line and the console call these too.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use cordon_policy::config::{Roots, Settings};
use cordon_policy::planner::{PlanContext, Purpose};
use tokio::task::block_in_place;

use crate::api::text::{abridged, listed};
use crate::api::{Changes, CheckpointId, Code, JobId, Name, Prefix, Result, State, Timestamp};
use crate::blocking::unblock;
use crate::broker::{Broker, Call, CallerKind};
use crate::review::{Comparison, Fingerprint, Reach, Rewind, missing_checkpoint};
use crate::run::PlannedRun;
use crate::store::{CheckpointRecord, JobRecord, Store};
use crate::workspace::snapshot::Progress;

const SUMMARY_BYTES: usize = 200;

/// What an undo or a restore is to do.
#[derive(Default)]
pub struct Selection {
    /// Without any, everything.
    pub paths: Vec<String>,
    pub is_dry_run: bool,
    /// It is refused unless the changes are still those that were shown.
    pub shown: Option<Fingerprint>,
}

/// Whoever looks at changes. The console does that every second, and so without a [`Call`].
pub struct Viewer<'a> {
    broker: &'a Broker,
    settings: Arc<Settings>,
    /// `None` for the operator.
    roots: Option<Roots>,
}

impl<'a> Viewer<'a> {
    pub fn operator(broker: &'a Broker) -> Self {
        Self {
            broker,
            settings: broker.settings(),
            roots: None,
        }
    }

    pub fn of(call: &'a Call) -> Result<Self> {
        Ok(Self {
            broker: &call.broker,
            settings: Arc::clone(&call.settings),
            roots: (!is_operator(call)).then(|| call.roots()).transpose()?,
        })
    }

    /// What has changed during a plain job, or so far. This and the next can block.
    pub fn compare_job(&self, job: &JobRecord) -> Result<Comparison> {
        let (spans, notes) = Span::all_of(self.broker.store(), job)?;
        let mut comparison = self.compare_span(&spans[0])?;
        for span in &spans[1..] {
            comparison.add(self.compare_span(span)?);
        }
        comparison.notes.extend(notes);
        Ok(comparison)
    }

    fn compare_span(&self, span: &Span) -> Result<Comparison> {
        let reach = match self.reach_of(&span.record) {
            // Changes can be looked at after their workspace has gone.
            Err(_) if self.roots.is_none() && !span.record.workspace.is_dir() => None,
            other => Some(other?),
        };
        let checkpoints = &self.broker.checkpoints;
        checkpoints.compare(&span.record, span.until.as_deref(), reach.as_ref())
    }

    /// Without `later`, with the workspace as it is now.
    pub fn compare(
        &self,
        earlier: &CheckpointRecord,
        later: Option<&CheckpointRecord>,
    ) -> Result<Comparison> {
        if later.is_some_and(|later| later.workspace != earlier.workspace) {
            return Err(
                Code::InvalidArgument.because("those checkpoints are of different workspaces")
            );
        }
        let reach = later
            .is_none()
            .then(|| self.whole_reach(earlier))
            .transpose()?;
        let later = later.map(|record| &*record.root);
        self.broker
            .checkpoints
            .compare(earlier, later, reach.as_ref())
    }

    /// What a run with the checkpoint's profile could do there now.
    fn reach_of(&self, record: &CheckpointRecord) -> Result<Reach> {
        let Settings { roots, account, .. } = &*self.settings;
        let workspace = &record.workspace;
        let roots = match &self.roots {
            Some(own) => own.clone(),
            None if roots.holding(workspace, account).is_some() => roots.clone(),
            // The operator can undo the work of any server, also of one that offers other folders.
            None => Roots::new(std::slice::from_ref(workspace), account)?,
        };
        let profile = match self.settings.profile(&record.profile) {
            Err(_) if self.roots.is_none() => self.settings.profile("command")?,
            other => other?,
        };
        let mut context =
            PlanContext::in_folder(&self.settings, Arc::clone(profile), roots, workspace)?;
        // A run may have removed its repository, or made one above it.
        if context.workspace.path != *workspace {
            context.workspace.repository = None;
            context.workspace.path.clone_from(workspace);
        }
        Reach::new(context.into())
    }

    fn whole_reach(&self, record: &CheckpointRecord) -> Result<Reach> {
        let mut reach = self.reach_of(record)?;
        reach.is_whole = true;
        Ok(reach)
    }
}

pub fn wants_checkpoint(context: &PlanContext) -> bool {
    matches!(context.purpose, Purpose::Program | Purpose::WriteFile(_))
        && context.profile.checkpoint != Some(false)
}

/// For one that comes before no job. Its `root` is still empty.
pub fn checkpoint_record(call: &Call, context: &PlanContext, summary: String) -> CheckpointRecord {
    CheckpointRecord {
        id: CheckpointId(0),
        workspace: context.workspace.path.clone(),
        time: Timestamp::now(),
        ended: Some(Timestamp::now()),
        job: None,
        step: 0,
        owner: call.client.caller.owner.clone(),
        profile: context.profile.name.clone(),
        summary,
        is_service: false,
        root: String::new(),
        after: None,
    }
}

/// Takes the checkpoint before a file tool's write of `path`. The error is the note for the caller.
pub async fn before_write(
    call: &Call,
    run: &PlannedRun,
    path: &Path,
) -> Result<CheckpointId, String> {
    let (context, planned) = (Arc::clone(run.context()), Arc::clone(run.planned()));
    let name = Name(
        path.strip_prefix(&context.workspace.path)
            .unwrap_or(path)
            .to_owned(),
    );
    let summary = call.for_record(&format!("{} {name}", call.tool().name));
    let mut record = checkpoint_record(call, &context, abridged(&summary, SUMMARY_BYTES).into());
    let (checkpoints, store) = (
        Arc::clone(&call.broker.checkpoints),
        Arc::clone(call.broker.store()),
    );
    let taken = unblock(move || {
        let reach = Reach::with_plan(context, planned);
        let (_, taken) = checkpoints.take_before(&reach, &Progress::default())?;
        record.root = taken.state.root.to_string();
        let id = store.add_checkpoint(&record);
        drop(taken);
        checkpoints.keep_within(&reach.context.settings.config);
        id
    });
    taken.await.map_err(|error| missing_checkpoint(&error))
}

pub fn find_checkpoint(store: &Store, id: CheckpointId) -> Result<CheckpointRecord> {
    store.checkpoint(id)?.ok_or_else(|| {
        let error = format!("there is no checkpoint {id}, or it is past retention");
        Code::NotFound
            .because(error)
            .fix("see `cordon checkpoint list`")
    })
}

pub(super) fn undo_job(call: &Call, job: &JobRecord, selection: Selection) -> Result<Changes> {
    let id = job.id;
    if job.run.state == State::Running && !selection.is_dry_run {
        let error = Code::Busy.because(format_args!("{id} is still running"));
        return Err(error.fix("wait for its end, or kill it"));
    }
    let (spans, mut notes) = Span::all_of(call.broker.store(), job)?;
    let viewer = Viewer::of(call)?;
    if let Some(shown) = &selection.shown {
        viewer
            .compare_job(job)?
            .view
            .require_as_shown(Some(shown))?;
    }
    let mut reached = Vec::new();
    for span in &spans {
        notes.extend(check_overlap(call, span, id, &selection)?);
        reached.push((span, viewer.reach_of(&span.record)?));
    }
    notes.dedup();
    let mut changes = rewind(call, reached, &selection, &format!("undo of {id}"))?;
    changes.notes.splice(..0, notes);
    Ok(changes)
}

/// Refuses a client's undo that could take back another call's work. Otherwise it may give a note.
fn check_overlap(
    call: &Call,
    span: &Span,
    id: JobId,
    selection: &Selection,
) -> Result<Option<String>> {
    let Span { record, until } = span;
    let end = record.ended.filter(|_| until.is_some());
    let mut others = call
        .broker
        .store()
        .checkpoints_beside(record, end.unwrap_or(Timestamp::now()))?;
    others.retain(|it| it.is_before_change() && !it.is_service);
    if others.is_empty() || until.as_ref() == Some(&record.root) {
        return Ok(None);
    }
    // Another client's job is not to be named.
    let visible = others
        .iter()
        .filter(|it| is_operator(call) || it.owner == record.owner);
    let names = Vec::from_iter(visible.filter_map(|it| it.job));
    let names = Some(listed(&names)).filter(|_| names.len() == others.len());
    let cause = format!(
        "{} could write the workspace during {id}, so some changes may not be that job's",
        names.as_deref().unwrap_or("other calls")
    );
    let fix = "see job_diff, and name its own in `paths`";
    match (
        is_operator(call) || !selection.paths.is_empty(),
        selection.is_dry_run,
    ) {
        (true, _) => Ok(Some(cause)),
        (false, true) => Ok(Some(format!("{cause}; {fix}"))),
        (false, false) => Err(Code::Conflict.because(cause).fix(fix)),
    }
}

/// For the operator.
pub fn restore(call: &Call, id: CheckpointId, selection: Selection) -> Result<Changes> {
    block_in_place(|| {
        let record = find_checkpoint(call.broker.store(), id)?;
        if let Some(shown) = &selection.shown {
            Viewer::of(call)?
                .compare(&record, None)?
                .view
                .require_as_shown(Some(shown))?;
        }
        let reach = Viewer::of(call)?.whole_reach(&record)?;
        let span = Span {
            record,
            until: None,
        };
        rewind(
            call,
            vec![(&span, reach)],
            &selection,
            &format!("restore of {id}"),
        )
    })
}

/// Paths start at the first span's workspace.
fn rewind(
    call: &Call,
    spans: Vec<(&Span, Reach)>,
    selection: &Selection,
    summary: &str,
) -> Result<Changes> {
    if selection.paths.iter().any(String::is_empty) {
        let error = Code::InvalidArgument.because("one of `paths` is empty");
        return Err(error.fix("leave `paths` out to take everything back"));
    }
    let workspace = &spans[0].0.record.workspace;
    let mut rewinds = Vec::from_iter(spans.into_iter().map(|(span, reach)| Rewind {
        record: &span.record,
        until: span.until.as_deref(),
        prefix: Prefix::between(workspace, &span.record.workspace),
        paths: Vec::new(),
        first: CheckpointRecord {
            workspace: span.record.workspace.clone(),
            ..checkpoint_record(call, &reach.context, summary.to_owned())
        },
        reach,
    }));
    for given in &selection.paths {
        let Name(path) = Name::from(given.clone());
        let path = PathBuf::from_iter(path.components().filter(|it| *it != Component::CurDir));
        for rewind in rewinds.iter_mut().rev() {
            if let Some(inner) = rewind.prefix.strip(&path, &rewind.record.workspace) {
                rewind.paths.push(inner.to_owned());
                break;
            }
        }
    }
    rewinds.retain(|it| selection.paths.is_empty() || !it.paths.is_empty());
    let changes = call
        .broker
        .checkpoints
        .rewind(rewinds, selection.is_dry_run);
    call.broker.checkpoints.keep_within(&call.settings.config);
    changes
}

/// The two states of one project between which a job has run.
struct Span {
    record: CheckpointRecord,
    /// `None` is the present one.
    until: Option<String>,
}

impl Span {
    /// At least one. Also returns notes.
    fn all_of(store: &Store, job: &JobRecord) -> Result<(Vec<Self>, Vec<String>)> {
        let id = job.id;
        // Or a job whose server has died would count as running.
        store.settle_dead_servers()?;
        let records = store.checkpoints_of(id)?;
        let Some(first) = records.first() else {
            return Err(match job.run.checkpoint {
                Some(_) => {
                    Code::NotFound.because(format_args!("the checkpoint of {id} is past retention"))
                }
                None => Code::InvalidArgument
                    .because(format_args!(
                        "{id} was no review run, and has no checkpoint"
                    ))
                    .fix("see its notes; a run that can't write its workspace gets none"),
            });
        };
        let mut notes = Vec::new();
        if records.len() <= job.run.also.len() {
            let kept = listed(&Vec::from_iter(
                records.iter().map(|it| it.workspace.display()),
            ));
            notes.push(format!(
                "of its projects, only {kept} has a checkpoint; paths start at {}",
                first.workspace.display()
            ));
        }
        let mut spans = Vec::new();
        for record in records {
            let mut until = record.after.clone();
            match (&until, record.ended) {
                (Some(_), _) => {}
                (None, None) => notes.push(format!("{id} is still running, and may change more")),
                (None, Some(_)) => {
                    let next = store.checkpoint_after(&record)?;
                    let end = next.as_ref().map_or("now".into(), |it| it.time.to_string());
                    notes.push(format!(
                        "the end of {id} was not recorded, so this is all that has changed up to {end}"
                    ));
                    until = next.map(|it| it.root);
                }
            }
            spans.push(Self { record, until });
        }
        notes.dedup();
        Ok((spans, notes))
    }
}

fn is_operator(call: &Call) -> bool {
    call.client.caller.kind == CallerKind::Operator
}
