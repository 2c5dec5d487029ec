//! `cordon checkpoint`: the earlier states of a workspace.

use std::path::{Path, PathBuf};

use cordon_policy::paths::Resolved;
use futures_util::FutureExt;
use serde_json::json;
use tokio::task::block_in_place;

use super::review::report;
use crate::api::{CheckpointId, CheckpointSummary, Code, Context, Result};
use crate::cli::operator::Operator;
use crate::cli::output::{diff, print};
use crate::cli::{absolute, open_store};
use crate::store::{CheckpointRecord, Store};
use crate::tools::{Selection, Viewer, find_checkpoint, restore};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List those of the workspace that you are in, newest first
    List,
    /// Show what has changed since one, or between two
    Diff {
        id: CheckpointId,
        /// Default: the workspace as it is now
        later: Option<CheckpointId>,
    },
    /// Put the workspace back as it was at one, with git's branches and index
    Restore {
        id: CheckpointId,
        /// Only these files or folders, relative to the workspace
        paths: Vec<String>,
        /// Only say what would change
        #[arg(long)]
        dry_run: bool,
    },
}

impl Args {
    pub fn run(self, config: Option<PathBuf>) -> Result<()> {
        let store = open_store()?;
        match self.action {
            Action::List => list(&store, self.json),
            Action::Diff { id, later } => {
                let arguments = json!({ "id": id, "later": later });
                let earlier = find_checkpoint(&store, id)?;
                let later = later.map(|id| find_checkpoint(&store, id)).transpose()?;
                let operator = Operator::in_workspace(earlier.workspace.clone(), config, false)?;
                let comparison = operator.call("checkpoint diff", arguments, |call| {
                    async move {
                            block_in_place(|| Viewer::of(call)?.compare(&earlier, later.as_ref()))
                        }
                        .boxed()
                })?;
                drop(operator);
                let all = Path::new("");
                let changes = comparison.changes_for_diff(all)?;
                if !self.json {
                    return diff::show(comparison, |it| &it.view, all, &changes);
                }
                let mut patch = Vec::new();
                comparison
                    .view
                    .write_diff(all, None, &mut patch)
                    .cannot("make the diff")?;
                let mut fields = json!(changes);
                fields["diff"] = String::from_utf8_lossy(&patch).into();
                print::json(&fields);
                Ok(())
            }
            Action::Restore { id, paths, dry_run } => {
                let arguments = json!({ "id": id, "paths": paths, "dry_run": dry_run });
                let selection = Selection {
                    paths,
                    is_dry_run: dry_run,
                    shown: None,
                };
                let workspace = find_checkpoint(&store, id)?.workspace;
                // The ids of all workspaces look alike, so a slip would rewind another project.
                let (here, own) = checkpoints_here(&store, 1)?;
                let is_workspace = !own.is_empty() || here.join(".git").exists();
                if is_workspace && !here.starts_with(&workspace) && !workspace.starts_with(&here) {
                    let error = format!("{id} is a checkpoint of {}", workspace.display());
                    return Err(Code::InvalidArgument
                        .because(error)
                        .fix("restore it from there"));
                }
                let operator = Operator::in_workspace(workspace, config, false)?;
                let changes = operator.call("checkpoint restore", arguments, |call| {
                    async move { restore(call, id, selection) }.boxed()
                })?;
                report(format_args!("all changes since {id}"), &changes, self.json);
                Ok(())
            }
        }
    }
}

/// The project that the caller is in, and its latest checkpoints.
fn checkpoints_here(store: &Store, most: u32) -> Result<(PathBuf, Vec<CheckpointRecord>)> {
    let here = Resolved::new(&absolute(".")?).path;
    let project = cordon_policy::config::Account::current()?.project_of(&here);
    // Without a repository, a workspace can be any folder above.
    let mut records = Vec::new();
    for folder in project.ancestors() {
        records = store.checkpoints(Some(folder), None, most)?;
        if !records.is_empty() || folder.join(".git").exists() {
            break;
        }
    }
    Ok((project, records))
}

fn list(store: &Store, as_json: bool) -> Result<()> {
    let (project, records) = checkpoints_here(store, u32::MAX)?;
    let checkpoints = Vec::from_iter(records.iter().map(|record| record.summary()));
    if as_json {
        print::json(&json!({ "checkpoints": checkpoints }));
    } else if checkpoints.is_empty() {
        print::remark(format_args!(
            "no call has changed {} yet, so it has no checkpoint",
            project.display()
        ));
    } else {
        let row = |it: CheckpointSummary| {
            let job = it.job_id.map(String::from).unwrap_or_default();
            let step = match it.step {
                0 => "before".into(),
                number => format!("request {number}"),
            };
            [it.id.to_string(), it.time.to_string(), job, step, it.before]
        };
        print::table(
            ["CHECKPOINT", "TIME", "JOB", "STEP", "WORK"],
            checkpoints.into_iter().map(row),
        );
    }
    Ok(())
}
