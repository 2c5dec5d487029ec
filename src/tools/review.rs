//! The tools that deal with what a run changed. `cordon job` calls their bodies too.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cordon_policy::config::{AccessLevel, Roots, Settings};
use cordon_policy::planner::{Guard, Guards, PlanContext, Purpose};
use cordon_policy::redact::has_marker;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use tokio::task::block_in_place;

use super::arguments::VERBATIM;
use super::checkpoints::{Selection, Viewer, undo_job};
use super::{Effect, Tool};
use crate::api::text::abridged;
use crate::api::{Changes, Code, DiffPage, JobId, Result, State};
use crate::broker::{Call, CallerKind};
use crate::fileops::fitting;
use crate::review::{Fingerprint, Goal, LISTED_CHANGES, OnChange, Signing, ViewSet};
use crate::store::JobRecord;

const PAGE_BYTES: usize = 32 << 10;
/// Long enough for another call, or a run that has just ended, to finish with a view.
const BUSY_TIMEOUT: Duration = Duration::from_secs(1);

/// Shows what a job changed, as a diff, also while it runs. Use it before job_apply or job_undo.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Diff {
    job_id: JobId,
    /// Only this, relative to the workspace. Ignored files show only when named.
    path: Option<String>,
    /// The last page's next_offset.
    offset: Option<u64>,
}

impl Tool for Diff {
    type Output = DiffPage;
    const IS_WAY_OUT: bool = true;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<DiffPage> {
        diff_page(
            call,
            self.job_id,
            self.path.as_deref(),
            self.offset.unwrap_or(0),
        )
        .await
    }
}

/// Keeps a review run's changes: copies them into the workspace, wholly or not at all. A path that
/// has changed there since is a conflict. Its commits arrive as ref, and no branch moves.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Apply {
    job_id: JobId,
    /// Only these, relative to the workspace. Default: all that git does not ignore.
    #[schemars(length(min = 1))]
    paths: Option<Vec<String>>,
    /// Merge text files that have changed there too.
    #[serde(default)]
    merge: bool,
    /// Instead, commit it all to this new branch, and leave the files alone.
    #[schemars(extend("format" = VERBATIM))]
    branch: Option<String>,
    /// Merge it all, and put its commits on top of the current branch.
    #[serde(default)]
    commits: bool,
}

/// Where a view's changes go.
pub enum Landing {
    /// All of them, or those at these paths.
    Files(Option<Vec<String>>, OnChange),
    Commits(Goal),
}

impl Landing {
    pub fn new(
        paths: Option<Vec<String>>,
        merge: bool,
        branch: Option<String>,
        commits: bool,
    ) -> Result<Self> {
        let refuse = |cause, fix| Err(Code::InvalidArgument.because(cause).fix(fix));
        match (paths, branch) {
            (None, None) if commits => Ok(Self::Commits(Goal::CurrentBranch)),
            _ if commits => refuse(
                "`commits` takes all of the view's work",
                "leave out `paths` and `branch`",
            ),
            (Some(paths), _) if paths.is_empty() || paths.iter().any(String::is_empty) => refuse(
                "`paths` is empty, or one of them is",
                "leave it out to apply every change",
            ),
            (_, Some(name)) if name.trim().is_empty() => refuse(
                "`branch` is empty",
                "leave it out to change the workspace's files",
            ),
            (None, Some(name)) if !merge => {
                Ok(Self::Commits(Goal::NewBranch(name.trim().to_owned())))
            }
            (_, Some(_)) => refuse(
                "a branch takes all of the view's work, as it is",
                "leave out `paths` and `merge`",
            ),
            (paths, None) if merge => Ok(Self::Files(paths, OnChange::Merge)),
            (paths, None) => Ok(Self::Files(paths, OnChange::Refuse)),
        }
    }
}

impl Tool for Apply {
    type Output = Changes;
    const LEVEL: AccessLevel = AccessLevel::Exec;
    const EFFECT: Effect = Effect::Changes;

    async fn act(self, call: &mut Call) -> Result<Changes> {
        apply(
            call,
            self.job_id,
            Landing::new(self.paths, self.merge, self.branch, self.commits)?,
            None,
        )
        .await
    }
}

/// Takes back what a job changed, git's branches and index too, or every job_apply of a review run.
/// Later edits stay.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Undo {
    job_id: JobId,
    /// Only these, relative to the workspace.
    #[schemars(length(min = 1))]
    paths: Option<Vec<String>>,
    /// Only say what would change.
    #[serde(default)]
    dry_run: bool,
}

impl Tool for Undo {
    type Output = Changes;
    const LEVEL: AccessLevel = AccessLevel::Exec;
    const EFFECT: Effect = Effect::Changes;

    async fn act(self, call: &mut Call) -> Result<Changes> {
        if self.paths.as_ref().is_some_and(Vec::is_empty) {
            let error = Code::InvalidArgument.because("`paths` is empty");
            return Err(error.fix("leave it out to take everything back"));
        }
        let selection = Selection {
            paths: self.paths.unwrap_or_default(),
            is_dry_run: self.dry_run,
            shown: None,
        };
        undo(call, self.job_id, selection).await
    }
}

/// Drops a review run's view for good, when you don't want the rest of its changes.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Discard {
    job_id: JobId,
}

impl Tool for Discard {
    type Output = Changes;
    const IS_WAY_OUT: bool = true;
    const LEVEL: AccessLevel = AccessLevel::Exec;
    const EFFECT: Effect = Effect::Changes;

    async fn act(self, call: &mut Call) -> Result<Changes> {
        call.history()?
            .read(move |history| {
                ViewSet::discard(
                    &history.store,
                    history.own_record(self.job_id)?.require_view()?,
                    None,
                    LISTED_CHANGES,
                )
            })
            .await
    }
}

pub async fn diff_page(
    call: &Call,
    id: JobId,
    path: Option<&str>,
    offset: u64,
) -> Result<DiffPage> {
    let record = call
        .history()?
        .read(move |history| history.record(id))
        .await?;
    if let Some(view) = record.view {
        call.broker.views().settle(view).await;
    }
    block_in_place(|| {
        let (comparison, peeked);
        let (view, is_live, notes) = match record.view {
            Some(view) => {
                peeked = ViewSet::peek_now(call.broker.store(), view)?;
                (&peeked.0, peeked.1, &[][..])
            }
            None => {
                comparison = Viewer::of(call)?.compare_job(&record)?;
                (
                    &comparison.view,
                    record.run.state == State::Running,
                    &comparison.notes[..],
                )
            }
        };
        let path = view.inner_path(path.unwrap_or_default());
        if record.view.is_some() {
            refuse_guarded(call, &record, view, view.shown_of_host(&path), Guard::hides)?;
        }
        let mut changes = view.changes_for_diff(&path, is_live && record.view.is_some())?;
        changes.notes.extend_from_slice(notes);
        if offset > 0 {
            changes.changes.clear();
            changes.more_changes = None;
        }
        let redactor = &call.settings.redactor;
        let mut page = view.diff_part(&path, redactor, is_live, offset, PAGE_BYTES + 1)?;
        let length = fitting(&page, PAGE_BYTES);
        let next_offset = (length < page.len()).then(|| offset.saturating_add(length as u64));
        page.truncate(length);
        // A file's name can be a secret too.
        let page = redactor.part(&page, 0..length);
        Ok(DiffPage {
            changes,
            diff: String::from_utf8_lossy(&page).into_owned(),
            redacted: has_marker(&page),
            next_offset,
        })
    })
}

pub async fn apply(
    call: &mut Call,
    id: JobId,
    landing: Landing,
    shown: Option<Fingerprint>,
) -> Result<Changes> {
    let (record, mut view) = view_to_write(call, id).await?;
    let views = call.broker.views();
    let land = async {
        block_in_place(|| view.require_as_shown(shown.as_deref()))?;
        if !matches!(landing, Landing::Commits(Goal::NewBranch(_))) {
            block_in_place(|| view.renew_reverted())?;
        }
        match landing {
            Landing::Files(paths, on_change) => {
                let paths: Option<Vec<_>> =
                    paths.map(|paths| paths.iter().map(|path| view.inner_path(path)).collect());
                if let (Some(_), Some(ticked)) = (&shown, &paths) {
                    block_in_place(|| view.require_no_more_than(ticked))?;
                }
                let chosen = view.choose(paths.as_deref())?.into_iter();
                block_in_place(|| refuse_guarded(call, &record, &view, chosen, |_| true))?;
                views
                    .apply(&mut view, id, paths.as_deref(), on_change)
                    .await
            }
            Landing::Commits(goal) => {
                if matches!(goal, Goal::CurrentBranch) {
                    let chosen = view.choose(None)?.into_iter();
                    block_in_place(|| refuse_guarded(call, &record, &view, chosen, |_| true))?;
                }
                let context = block_in_place(|| context_of(call, &record, &view))?;
                let signing = match call.client.caller.kind == CallerKind::Operator
                    || context.profile.signs()
                {
                    true => Signing::Allowed(&context),
                    false => Signing::Refused(&context.profile.name),
                };
                let proposal = views.propose(&view, id, &goal, signing).await?;
                for subject in proposal.signed() {
                    let arguments = json!({ "kind": "commit", "subject": subject });
                    call.record_step("sign", id, &arguments).await?;
                }
                // Nobody has been shown these paths, so the operator is refused too.
                block_in_place(|| {
                    let fix = "resume the view and take that change out of its commits, or apply only its files";
                    refuse_any_guarded(call, &record, &view, proposal.paths(&view), |_| true, fix)
                })?;
                match goal {
                    Goal::NewBranch(_) => views.make_branch(&mut view, id, proposal).await,
                    Goal::CurrentBranch => views.advance(&mut view, id, proposal).await,
                }
            }
        }
    };
    let landed = land.await;
    block_in_place(|| drop(view));
    // So that the record can be found by what it has changed.
    let paths = landed.iter().flat_map(|it| &it.changes).map(|it| &*it.path);
    let paths = Vec::from_iter(paths).join(", ");
    call.detail.message = landed
        .is_ok()
        .then(|| abridged(&call.for_record(&paths), 2000).into_owned());
    landed
}

pub async fn undo(call: &Call, id: JobId, selection: Selection) -> Result<Changes> {
    let record = call
        .history()?
        .read(move |history| history.own_record(id))
        .await?;
    if record.view.is_none() {
        return block_in_place(|| undo_job(call, &record, selection));
    }
    let (_, mut view) = view_to_write(call, id).await?;
    if let Some(shown) = &selection.shown {
        block_in_place(|| view.require_as_shown(Some(shown)))?;
        // A page offers no undo that can't be taken back.
        view.require_kept()?;
    }
    let undone = match selection.paths.is_empty() && !selection.is_dry_run {
        true => call.broker.views().undo(&mut view, id).await,
        false => block_in_place(|| view.undo_part(&selection.paths, selection.is_dry_run)),
    };
    block_in_place(|| drop(view));
    undone
}

async fn view_to_write(call: &Call, id: JobId) -> Result<(JobRecord, ViewSet)> {
    let record = call
        .history()?
        .read(move |history| history.own_record(id))
        .await?;
    let view = await_view(call, &record).await?;
    let roots = roots_for(call, &view)?;
    let is_outside = |it: &PathBuf| roots.holding(it, &call.settings.account).is_none();
    match view.projects().into_iter().find(is_outside) {
        None => Ok((record, view)),
        Some(project) => Err(roots.outside(&project)),
    }
}

/// The operator can land the work of any server, also of one that offers other folders.
fn roots_for(call: &Call, view: &ViewSet) -> Result<Roots> {
    let Settings { roots, account, .. } = &*call.settings;
    let projects = view.projects();
    let is_offered = projects
        .iter()
        .all(|it| roots.holding(it, account).is_some());
    match call.client.caller.kind {
        CallerKind::Client => call.roots(),
        CallerKind::Operator if is_offered => Ok(roots.clone()),
        CallerKind::Operator => Roots::new(&projects, account),
    }
}

async fn await_view(call: &Call, record: &JobRecord) -> Result<ViewSet> {
    let id = record.require_view()?;
    let views = call.broker.views();
    let deadline = Instant::now() + BUSY_TIMEOUT;
    loop {
        match views.open(id).await {
            Err(error) if error.code == Code::Busy && Instant::now() < deadline => {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            other => return other,
        }
    }
}

/// A run can't touch a guarded path, but the host may have made one since. A client can't reach
/// that through a view.
fn refuse_guarded(
    call: &Call,
    record: &JobRecord,
    view: &ViewSet,
    paths: impl Iterator<Item = PathBuf>,
    applies: fn(&Guard) -> bool,
) -> Result<()> {
    match call.client.caller.kind {
        CallerKind::Operator => Ok(()),
        _ => refuse_any_guarded(
            call,
            record,
            view,
            paths,
            applies,
            "apply the other paths by name, or ask the operator",
        ),
    }
}

/// That of a run like the job's on the view's projects, as the settings are now. They need not exist.
fn context_of(call: &Call, record: &JobRecord, view: &ViewSet) -> Result<PlanContext> {
    let settings = &call.settings;
    let profile = settings
        .profile(&record.run.sandbox.profile)
        .or_else(|_| settings.profile("base"))?;
    let roots = match call.client.caller.kind {
        CallerKind::Client => settings.roots.clone(),
        CallerKind::Operator => roots_for(call, view)?,
    };
    let workspace_at = |path: &PathBuf| {
        let found = roots.workspace(path, &settings.account);
        found.or_else(|_| roots.workspace_of_file(path, &settings.account))
    };
    let mut also: Vec<_> = view
        .projects()
        .iter()
        .map(workspace_at)
        .collect::<Result<_>>()?;
    let first = also.remove(0);
    let context = PlanContext::in_workspace(
        settings,
        Arc::clone(profile),
        roots.clone(),
        view.workspace(),
        first,
    );
    Ok(PlanContext { also, ..context }.for_purpose(Purpose::Program))
}

fn refuse_any_guarded(
    call: &Call,
    record: &JobRecord,
    view: &ViewSet,
    mut paths: impl Iterator<Item = PathBuf>,
    applies: fn(&Guard) -> bool,
    fix: &str,
) -> Result<()> {
    let context = context_of(call, record, view)?;
    let workspace = view.workspace();
    let projects = view.projects();
    let guards = Guards::find(&context, &|folder| {
        projects
            .iter()
            .any(|top| folder.starts_with(top) || top.starts_with(folder))
    })?;
    let guarded = |path: PathBuf| {
        let guard = guards.covering(&path).filter(|guard| applies(guard))?;
        Some((path, guard))
    };
    let Some((path, guard)) = paths.find_map(guarded) else {
        return Ok(());
    };
    let error = format!(
        "the view has changed {}, which is guarded: {}",
        path.strip_prefix(workspace).unwrap_or(&path).display(),
        guard.rule
    );
    Err(Code::AccessDenied.because(error).fix(fix))
}
