//! `cordon cache`.

use std::path::PathBuf;

use cordon_policy::config::Account;
use cordon_policy::paths::Resolved;
use serde_json::json;

use crate::api::{Code, Result};
use crate::cli::output::print;
use crate::cli::{absolute, open_store};
use crate::store::ControlMessage;
use crate::workspace::caches::{CacheSummary, Caches};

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
    /// List the workspaces that have downloads, with their size
    List,
    /// Remove what runs have downloaded. The host's own caches stay
    Clear {
        /// Only this workspace's
        #[arg(value_parser = absolute)]
        workspace: Option<PathBuf>,
    },
}

impl Args {
    pub fn run(self) -> Result<()> {
        let caches = Caches::new(&Account::current()?.state_folder);
        if let Action::Clear { workspace } = &self.action {
            let holding = |folder: &PathBuf| {
                let folder = Resolved::new(folder).path;
                let known = caches
                    .list()
                    .into_iter()
                    .map(|cache| PathBuf::from(cache.workspace));
                let unknown = || {
                    Code::NotFound
                        .because(format_args!("{} has no cache", folder.display()))
                        .fix("see `cordon cache list`")
                };
                known
                    .filter(|workspace| folder.starts_with(workspace))
                    .max()
                    .ok_or_else(unknown)
            };
            let workspace = workspace.as_ref().map(holding).transpose()?;
            // Their warm sandboxes use the caches too.
            open_store()?.ask_servers(ControlMessage::DropSpares);
            if let Some(kept) = caches.clear(workspace.as_deref())?.first() {
                let error = Code::Busy.because(format_args!(
                    "a run is using the cache of {}",
                    kept.workspace
                ));
                return Err(error.fix("clear it when that has ended"));
            }
        }
        let row = |CacheSummary {
                       workspace,
                       bytes,
                       used,
                       ..
                   }| {
            [
                format!("{:.1}M", bytes as f64 / 1048576.0),
                used.to_string(),
                workspace,
            ]
        };
        match self.action {
            _ if self.json => print::json(&json!({ "caches": caches.list() })),
            Action::List => print::table(
                ["SIZE", "USED", "WORKSPACE"],
                caches.list().into_iter().map(row),
            ),
            Action::Clear { .. } => {}
        }
        Ok(())
    }
}
