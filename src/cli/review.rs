//! `cordon job diff`, `apply`, `undo` and `discard`.

use std::fs::File;
use std::io;
use std::io::{BufRead, BufReader, IsTerminal, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;

use futures_util::FutureExt;
use serde_json::{Value, json};

use super::operator::Operator;
use super::print;
use crate::config::{Account, Overrides, Scope, Settings};
use crate::jobs::History;
use crate::operator::record;
use crate::review::{LISTED_CHANGES, View};
use crate::sandbox::Cgroups;
use crate::server::Role;
use crate::store::Store;
use crate::tools::{Landing, apply, diff_page, undo, whole_diff};
use crate::wire::text::{name_of, printable};
use crate::wire::{Changes, Context, JobId, Result};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Show what a review run changed, as a patch. With --json, one page of it
    Diff {
        /// The id of any job that has run on the view, as `cordon job list` shows it
        job: JobId,
        /// Only this file or folder, relative to the workspace
        path: Option<String>,
        /// Start the page at this byte
        #[arg(long, default_value_t = 0, requires = "json")]
        offset: u64,
    },
    /// Copy a review run's changes into the workspace
    Apply {
        /// The id of any job that has run on the view, as `cordon job list` shows it
        job: JobId,
        /// Only these files or folders, relative to the workspace
        paths: Vec<String>,
        /// Merge text files that have changed in the workspace too
        #[arg(long)]
        merge: bool,
        /// Commit it all to this new branch, and leave the workspace's files alone
        #[arg(long, value_name = "NAME", conflicts_with_all = ["merge", "paths"])]
        branch: Option<String>,
    },
    /// Restore what an apply replaced
    Undo {
        /// The id of any job that has run on the view, as `cordon job list` shows it
        job: JobId,
    },
    /// Drop a review run's changes
    Discard {
        /// The id of any job that has run on the view, as `cordon job list` shows it
        job: JobId,
    },
}

impl Action {
    pub fn run(self, store: &Arc<Store>, config: Option<PathBuf>, as_json: bool) -> Result<()> {
        let (Self::Diff { job, .. }
        | Self::Apply { job, .. }
        | Self::Undo { job }
        | Self::Discard { job }) = self;
        // Changes can be looked at after their workspace has gone.
        let start = |with_secrets| {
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
        let arguments = json!({ "job_id": job });
        let changes = match self {
            Self::Diff { path, offset, .. } if as_json => {
                let page = start(true)?.call("job diff", arguments, |call| {
                    async move { diff_page(call, job, path.as_deref(), offset).await }.boxed()
                })?;
                print::json(&page);
                return Ok(());
            }
            Self::Diff { path, .. } => {
                let (changes, patch) = start(false)?.call("job diff", arguments, |call| {
                    async move { whole_diff(call, job, path.as_deref(), 0).await }.boxed()
                })?;

                changes.notes.iter().for_each(print::remark);
                return match show(&changes, patch) {
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
                    other => other.cannot("show the diff"),
                };
            }
            Self::Apply {
                paths,
                merge,
                branch,
                ..
            } => {
                let arguments =
                    json!({ "job_id": job, "paths": paths, "merge": merge, "branch": branch });
                let landing =
                    Landing::new(Some(paths).filter(|paths| !paths.is_empty()), merge, branch)?;
                start(false)?.call("job apply", arguments, |call| {
                    apply(call, job, landing, None).boxed()
                })?
            }
            Self::Undo { .. } => {
                start(false)?.call("job undo", arguments, |call| undo(call, job, None).boxed())?
            }
            Self::Discard { .. } => discard(store, job, &arguments)?,
        };
        if as_json {
            print::json(&changes);
            return Ok(());
        }
        lines(&changes).for_each(print::line);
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
        Ok(())
    }
}

/// It frees space, so it needs no broker and no database, and is recorded afterwards.
fn discard(store: &Arc<Store>, job: JobId, arguments: &Value) -> Result<Changes> {
    let view = History::whole(store)
        .view(job)
        .or_else(|error| store.find_view(job).ok_or(error))?;
    let outcome = View::discard(store, view, None, LISTED_CHANGES);
    record(store, "job discard", arguments, &outcome);
    outcome
}

fn lines(changes: &Changes) -> impl Iterator<Item = String> {
    print::change_lines(
        &changes.changes,
        changes.more_changes,
        changes.ignored_changes,
        &changes.ignored_paths,
    )
}

/// Anything but a terminal gets the patch as it is.
fn show(changes: &Changes, mut patch: File) -> io::Result<()> {
    if !io::stdout().is_terminal() {
        return io::copy(&mut patch, &mut io::stdout().lock()).map(drop);
    }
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

fn colour(changes: &Changes, patch: File, mut out: impl Write) -> io::Result<()> {
    lines(changes).try_for_each(|line| writeln!(out, "{line}"))?;
    let plain = std::env::var_os("NO_COLOR").is_some_and(|set| !set.is_empty());
    let mut in_hunk = false;
    let mut in_binary = false;
    for line in BufReader::new(patch).split(b'\n') {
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
