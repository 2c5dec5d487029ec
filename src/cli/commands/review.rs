//! `cordon job diff`, `apply`, `undo` and `discard`.

use std::io;
use std::io::{BufRead, IsTerminal, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;

use cordon_policy::config::{Account, Overrides, Scope, Settings};
use cordon_sandbox::Cgroups;
use futures_util::FutureExt;
use serde_json::json;

use crate::api::text::{name_of, printable};
use crate::api::{Changes, Context, JobId, Result, Span};
use crate::cli::job_name::JobName;
use crate::cli::operator::Operator;
use crate::cli::output::print;
use crate::jobs::History;
use crate::operator::record;
use crate::review::{LISTED_CHANGES, View};
use crate::server::Role;
use crate::store::Store;
use crate::tools::{Landing, apply, diff_page, undo};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Show what a review run changed, as a patch. With --json, one page of it
    Diff {
        /// Any job that has run on the view: its id, the start of that, or `last`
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
    /// Take back every apply of a view
    Undo {
        /// Any job that has run on the view: its id, the start of that, or `last`
        job: JobName,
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
        // Changes can be looked at after their workspace has gone.
        let start = |job, with_secrets| {
            let workspace = View::workspace_of(store, History::whole(store).view(job)?)?;
            let root = if workspace.is_dir() {
                workspace
            } else {
                Account::current()?.home.path
            };
            let overrides = Overrides {
                config,
                roots: vec![root],
                ..Overrides::default()
            };
            let settings = Settings::load(&overrides, Scope::WhatWorks { with_secrets })?;
            Operator::start(settings, Cgroups::discover(), Role::OtherCommand)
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
                return without_broker(store, "job diff", job.find(store)?, |view| {
                    diff(store, view, path)
                });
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
            Self::Undo { job } => {
                let job = job.find(store)?;
                let arguments = json!({ "job_id": job });
                (
                    job,
                    start(job, false)?
                        .call("job undo", arguments, |call| undo(call, job, None).boxed())?,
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

fn report(job: JobId, changes: &Changes, as_json: bool) {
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
    print::line(format_args!("{job}: {}", name_of(changes.review)));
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
            View::discard(store, view, None, LISTED_CHANGES)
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

/// Anything but a terminal gets the patch as it is.
fn diff(store: &Arc<Store>, view: JobId, path: Option<String>) -> Result<()> {
    let (view, is_live) = View::peek_now(store, view)?;
    let path = view.inner_path(&path.unwrap_or_default());
    let changes = view.changes_for_diff(&path, is_live)?;
    changes.notes.iter().for_each(print::remark);
    let shown = if io::stdout().is_terminal() {
        let mut patch = Vec::new();
        let written = view.write_diff(&path, None, &mut patch);
        // A person can leave the pager open for long.
        drop(view);
        written.and_then(|()| page(&changes, &patch))
    } else {
        view.write_diff(&path, None, io::BufWriter::new(io::stdout().lock()))
    };
    match shown {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.cannot("show the diff"),
    }
}

fn page(changes: &Changes, patch: &[u8]) -> io::Result<()> {
    let name = std::env::var("PAGER")
        .unwrap_or_else(|_| "command -v less >/dev/null && exec less || exec cat".into());
    let mut pager = Command::new("/bin/sh");
    pager
        .args(["-c", if name.trim().is_empty() { "cat" } else { &name }])
        .stdin(Stdio::piped());
    let mut pager = pager
        .env(
            "LESS",
            std::env::var_os("LESS").unwrap_or_else(|| "FRX".into()),
        )
        .spawn()?;
    let written = pager.stdin.take().map_or(Ok(()), |input| {
        colour(changes, patch, io::BufWriter::new(input))
    });
    pager.wait().and(written)
}

fn colour(changes: &Changes, patch: &[u8], mut out: impl Write) -> io::Result<()> {
    let lines = print::change_lines(&changes.changes, changes.more_changes);
    lines
        .chain(changes.not_applied())
        .try_for_each(|line| writeln!(out, "{line}"))?;
    let plain = std::env::var_os("NO_COLOR").is_some_and(|set| !set.is_empty());
    let mut in_hunk = false;
    let mut in_binary = false;
    for line in BufRead::split(patch, b'\n') {
        let line = printable(String::from_utf8_lossy(&line?).trim_end_matches('\r'), true);
        if line.starts_with("diff --git ") {
            in_hunk = false;
            writeln!(out)?;
        } else if in_binary {
            continue;
        }
        in_hunk |= line.starts_with("@@");
        in_binary = line.starts_with("literal ");
        let style = match line.bytes().next() {
            _ if !in_hunk => "1",
            Some(b'+') => "32",
            Some(b'-') => "31",
            Some(b'@') => "36",
            _ => "0",
        };
        if plain {
            writeln!(out, "{line}")
        } else {
            writeln!(out, "\x1b[{style}m{line}\x1b[m")
        }?;
    }
    out.flush()
}
