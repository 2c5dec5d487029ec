//! `cordon job diff`, `apply`, `undo` and `discard`.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::FutureExt;
use serde_json::json;
use tokio::task::block_in_place;

use crate::api::text::name_of;
use crate::api::{Changes, JobId, Result, Span};
use crate::cli::job_name::JobName;
use crate::cli::operator::Operator;
use crate::cli::output::{diff, print};
use crate::jobs::History;
use crate::operator::record;
use crate::review::{DRY_RUN, LISTED_CHANGES, ViewSet};
use crate::store::Store;
use crate::tools::{Landing, Selection, Viewer, apply, diff_page, undo};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Show what a job changed, as a patch. With --json, one page of it
    Diff {
        /// The job, or any that has run on its view: its id, the start of that, or `last`
        job: JobName,
        /// Only this file or folder, relative to the workspace
        path: Option<String>,
        /// Start the page at this byte
        #[arg(long, default_value_t = 0, requires = "json")]
        offset: u64,
    },
    /// Copy a review run's changes into the workspace
    Apply {
        /// Any job that has run on the view: its id, the start of that, or `last`
        job: JobName,
        /// Only these files or folders, relative to the workspace
        paths: Vec<String>,
        /// Merge text files that have changed in the workspace too
        #[arg(long)]
        merge: bool,
        /// Commit it all to this new branch, and leave the workspace's files alone
        #[arg(long, value_name = "NAME", conflicts_with_all = ["merge", "paths"])]
        branch: Option<String>,
        /// Merge it all, and put the run's commits on top of the current branch
        #[arg(long, conflicts_with_all = ["branch", "paths"])]
        commits: bool,
    },
    /// Take back what a job changed, or every apply of a review run
    Undo {
        /// The job, or any that has run on its view: its id, the start of that, or `last`
        job: JobName,
        /// Only these files or folders, relative to the workspace
        paths: Vec<String>,
        /// Only say what would change
        #[arg(long)]
        dry_run: bool,
    },
    /// Drop the changes of review runs
    Discard {
        /// Any job that has run on each view: its id, the start of that, or `last`
        #[arg(value_name = "JOB", required_unless_present = "older_than")]
        jobs: Vec<JobName>,
        /// Instead, every view that no run has been on for this long, as in 7d
        #[arg(long, value_name = "TIME", conflicts_with = "jobs")]
        older_than: Option<Span>,
    },
}

impl Action {
    pub fn run(self, store: &Arc<Store>, config: Option<PathBuf>, as_json: bool) -> Result<()> {
        let start = |job, with_secrets| {
            let record = History::whole(store).record(job)?;
            let workspace = match record.view {
                Some(view) => ViewSet::projects_of(store, view)?.remove(0),
                None => store
                    .checkpoints_of(job)?
                    .into_iter()
                    .next()
                    .map_or(record.cwd, |it| it.workspace),
            };
            Operator::in_workspace(workspace, config, with_secrets)
        };
        let (job, changes) = match self {
            Self::Diff { job, path, offset } if as_json => {
                let job = job.find(store)?;
                let page =
                    start(job, true)?.call("job diff", json!({ "job_id": job }), |call| {
                        async move { diff_page(call, job, path.as_deref(), offset).await }.boxed()
                    })?;
                print::json(&page);
                return Ok(());
            }
            Self::Diff { job, path, .. } => {
                let (job, path) = (job.find(store)?, path.unwrap_or_default());
                let plain = store.job(job).ok().flatten().filter(|it| it.view.is_none());
                let Some(record) = plain else {
                    return without_broker(store, "job diff", job, |view| {
                        let (view, is_live) = ViewSet::peek_now(store, view)?;
                        let path = view.inner_path(&path);
                        let changes = view.changes_for_diff(&path, is_live)?;
                        diff::show(view, |view| view, &path, &changes)
                    });
                };
                let comparison =
                    start(job, false)?.call("job diff", json!({ "job_id": job }), |call| {
                        async move { block_in_place(|| Viewer::of(call)?.compare_job(&record)) }
                            .boxed()
                    })?;
                let path = comparison.view.inner_path(&path);
                let changes = comparison.changes_for_diff(&path)?;
                return diff::show(comparison, |it| &it.view, &path, &changes);
            }
            Self::Apply {
                job,
                paths,
                merge,
                branch,
                commits,
            } => {
                let job = job.find(store)?;
                let arguments = json!({ "job_id": job, "paths": paths, "merge": merge, "branch": branch, "commits": commits });
                let landing = Landing::new(
                    Some(paths).filter(|paths| !paths.is_empty()),
                    merge,
                    branch,
                    commits,
                )?;
                (
                    job,
                    start(job, false)?.call("job apply", arguments, |call| {
                        apply(call, job, landing, None).boxed()
                    })?,
                )
            }
            Self::Undo {
                job,
                paths,
                dry_run,
            } => {
                let job = job.find(store)?;
                let arguments = json!({ "job_id": job, "paths": paths, "dry_run": dry_run });
                let selection = Selection {
                    paths,
                    is_dry_run: dry_run,
                    shown: None,
                };
                (
                    job,
                    start(job, false)?.call("job undo", arguments, |call| {
                        undo(call, job, selection).boxed()
                    })?,
                )
            }
            Self::Discard { jobs, older_than } => {
                let named: Result<Vec<_>> = jobs.iter().map(|job| job.find(store)).collect();
                let jobs = older_than.map_or(named, |Span(age)| store.views_idle_for(age))?;
                return discard(store, &jobs, as_json);
            }
        };
        report(job, &changes, as_json);
        Ok(())
    }
}

pub(super) fn report(name: impl std::fmt::Display, changes: &Changes, as_json: bool) {
    if as_json {
        return print::json(changes);
    }
    print::change_lines(&changes.changes, changes.more_changes).for_each(print::line);
    for path in &changes.merged {
        print::line(format_args!(
            "{path} is merged with the workspace's own changes"
        ));
    }
    changes
        .reference
        .iter()
        .for_each(|name| print::line(format_args!("the commits are in {name}")));
    changes.notes.iter().for_each(print::remark);
    if let Some(id) = changes.checkpoint {
        print::remark(format_args!(
            "to take this back: cordon checkpoint restore {id}"
        ));
    }
    if !changes.notes.iter().any(|note| note == DRY_RUN) {
        print::line(format_args!("{name}: {}", name_of(changes.review)));
    }
}

/// For what must work on a full disk: it needs no database, and is recorded afterwards.
fn without_broker<T>(
    store: &Arc<Store>,
    name: &str,
    job: JobId,
    act: impl FnOnce(JobId) -> Result<T>,
) -> Result<T> {
    let view = History::whole(store)
        .view(job)
        .or_else(|error| store.find_view(job).ok_or(error))?;
    let outcome = act(view);
    record(store, name, &json!({ "job_id": job }), &outcome);
    outcome
}

/// One that fails does not stop the others.
fn discard(store: &Arc<Store>, jobs: &[JobId], as_json: bool) -> Result<()> {
    let mut outcome = Ok(());
    for &job in jobs {
        match without_broker(store, "job discard", job, |view| {
            ViewSet::discard(store, view, None, LISTED_CHANGES)
        }) {
            Ok(changes) => report(job, &changes, as_json),
            Err(error) => std::mem::replace(&mut outcome, Err(error)).unwrap_or_else(print::remark),
        }
    }
    if jobs.is_empty() {
        print::remark("no view is that old");
    }
    outcome
}
