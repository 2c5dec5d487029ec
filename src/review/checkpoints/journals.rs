//! One journal for each folder of a workspace, committed together.
//!
//! ```text
//! undos/CHECKPOINT/    named for the checkpoint that was taken first
//!   folders.json       the folders that it changes
//!   0/, 1/             their journals
//!   committed
//! ```

use std::fs;
use std::path::{Path, PathBuf};

use super::super::apply::{Journal, Step, Transaction, rolled_back};
use super::super::views::take_turn;
use crate::api::{CheckpointId, Context, Name, Result};
use crate::store::{Store, remove_tree, write_atomically};
use crate::workspace::snapshot::Objects;

const FOLDERS: &str = "folders.json";
const COMMITTED: &str = "committed";

/// Takes the steps in all folders, or in none. The caller must have its turn.
pub fn transact(
    store: &Store,
    objects: &Objects,
    id: CheckpointId,
    parts: Vec<(PathBuf, Vec<Step>)>,
) -> Result<()> {
    let own = store.undos_folder().join(id.to_string());
    let attempt = || {
        let folders = Vec::from_iter(parts.iter().map(|(folder, _)| Name(folder.clone())));
        write_atomically(
            &own.join(FOLDERS),
            &serde_json::json!(folders).to_string(),
            0o600,
        )?;
        for (number, (folder, steps)) in parts.into_iter().enumerate() {
            if !steps.is_empty() {
                let mut transaction = Transaction { number: 1, steps };
                journal(&own, number, folder).carry_out(objects, &mut transaction)?;
            }
        }
        write_atomically(&own.join(COMMITTED), "", 0o600)
    };
    let attempted = attempt();
    let is_committed = own.join(COMMITTED).exists();
    match (attempted, settle(&own)) {
        (Err(error), settled) if !is_committed => return Err(rolled_back(error, settled)),
        (_, Err(error)) => tracing::warn!("{error}"),
        _ => {}
    }
    Ok(())
}

/// Deals with every undo or restore that a crash has cut short.
pub fn recover_undos(store: &Store) {
    let unsettled = || {
        fs::read_dir(store.undos_folder())
            .into_iter()
            .flatten()
            .flatten()
    };
    if unsettled().next().is_none() {
        return;
    }
    let _turn = take_turn(store);
    for entry in unsettled() {
        match settle(&entry.path()) {
            Ok(leftovers) => leftovers.iter().for_each(|leftover| {
                tracing::warn!("an undo that was cut short has been taken back, but {leftover}");
            }),
            Err(error) => tracing::error!("{error}"),
        }
    }
}

fn settle(own: &Path) -> Result<Vec<String>> {
    // It is written first, so without it nothing has been done.
    let folders = fs::read(own.join(FOLDERS)).ok();
    let folders: Option<Vec<Name>> = folders.and_then(|text| serde_json::from_slice(&text).ok());
    let committed = u64::from(own.join(COMMITTED).exists());
    let mut leftovers = Vec::new();
    for (number, Name(folder)) in folders.into_iter().flatten().enumerate() {
        let journal = journal(own, number, folder);
        if journal.exists() {
            leftovers.extend(journal.settle(committed)?);
        }
    }
    remove_tree(own).cannot("complete the journal")?;
    Ok(leftovers)
}

fn journal(own: &Path, number: usize, workspace: PathBuf) -> Journal {
    let mut staging = std::ffi::OsString::from(".cordon-");
    staging.push(own.file_name().unwrap_or_default());
    Journal {
        folder: own.join(number.to_string()),
        workspace,
        staging: staging.into(),
    }
}
