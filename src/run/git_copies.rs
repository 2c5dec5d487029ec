//! Settles the scratch copies of git's config and hooks when a run has ended: it carries back what
//! is harmless, and says what did not reach the host.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use cordon_policy::git::{Carried, Changes, Entry, MAX_TEXT_BYTES, UserConfig, is_sparse_checkout};
use cordon_policy::paths::read_plain_file;
use cordon_policy::planner::{ConfigCopy, PlanContext, Planned};
use cordon_sandbox::open_no_follow;
use rustix::fs::{CWD, Dir, OFlags};

use crate::api::text::listed;

/// `setup` is the run's set-up folder. Call it when no process of the run is left. Returns notes.
pub fn settle(context: &PlanContext, planned: &Planned, setup: &OwnedFd) -> Vec<String> {
    let mut notes = Vec::new();
    for config in &planned.git.configs {
        notes.extend(settle_config(context, planned, config, setup.as_fd()));
    }
    for (hooks, changes) in &planned.git.hooks {
        let changed = names_in(setup.as_fd(), changes);
        if !changed.is_empty() {
            notes.push(format!(
                "changes in {} did not reach the host, since git there would run them: {}. The \
                 operator can repeat the command on the host",
                hooks.display(),
                listed(&changed)
            ));
        }
    }
    notes
}

fn settle_config(
    context: &PlanContext,
    planned: &Planned,
    config: &ConfigCopy,
    setup: BorrowedFd<'_>,
) -> Vec<String> {
    let name = config.path.display();
    let text = read_plain_file(setup, &config.copy, MAX_TEXT_BYTES).ok();
    if text.as_ref() == Some(&config.text) {
        return Vec::new();
    }
    let Some(mut after) = text.and_then(|text| Entry::parse_all(&text)) else {
        return vec![format!(
            "the run has broken its copy of {name}, so none of its changes reached the host"
        )];
    };
    let before = Entry::parse_all(&config.text).unwrap_or_default();
    move_sparse_keys(planned, config, setup, &before, &mut after);
    let changes = Changes::between(before, after);
    let all = listed(&Vec::from_iter(changes.keys()));
    if all.is_empty() {
        return vec![format!(
            "a change to the comments or layout of {name} did not reach the host"
        )];
    }

    let account = context.account();
    let elsewhere =
        UserConfig::read(&account.home.path, account.config_home()).definitions_with(&config.path);
    let Carried { kept, dropped } = match changes.carry_to(&config.path, &elsewhere) {
        Ok(carried) => carried,
        Err(error) => {
            return vec![format!(
                "changes to {name} did not reach the host ({error}): {all}"
            )];
        }
    };
    let describe = |(key, values): &(_, Vec<Vec<u8>>)| match &values[..] {
        [] => format!("{key} removed"),
        _ => format!("{key} = {}", String::from_utf8_lossy(&values.join(&b' '))),
    };
    let mut notes = Vec::new();
    if !kept.is_empty() {
        notes.push(format!(
            "carried back to {name}: {}",
            listed(&Vec::from_iter(kept.iter().map(describe)))
        ));
    }
    if !dropped.is_empty() {
        notes.push(format!(
            "not carried back to {name}, since git on the host would obey it or the host has \
             changed it too: {}. The operator can set it on the host, and `git -c KEY=VALUE` sets \
             a key for one command",
            listed(&dropped)
        ));
    }
    notes
}

/// `git sparse-checkout` turns on a second config file, and writes its keys there. The host's git
/// will not read that file, so they count as keys of the first.
fn move_sparse_keys(
    planned: &Planned,
    config: &ConfigCopy,
    setup: BorrowedFd<'_>,
    before: &[Entry],
    after: &mut Vec<Entry>,
) {
    let reads_second = |entries: &[Entry]| {
        entries
            .iter()
            .any(|entry| entry.key.parts() == ("extensions", "worktreeconfig"))
    };
    if reads_second(before) || !reads_second(after) {
        return;
    }
    let path = config.path.with_file_name("config.worktree");
    let text = match planned
        .git
        .configs
        .iter()
        .find(|second| second.path == path)
    {
        Some(second) => read_plain_file(setup, &second.copy, MAX_TEXT_BYTES),
        None => read_plain_file(CWD, &path, MAX_TEXT_BYTES),
    };
    let entries = text
        .ok()
        .and_then(|text| Entry::parse_all(&text))
        .unwrap_or_default();
    for entry in entries
        .into_iter()
        .filter(|entry| is_sparse_checkout(&entry.key))
    {
        after.retain(|other| other.key != entry.key);
        after.push(entry);
    }
}

fn names_in(setup: BorrowedFd<'_>, folder: &str) -> Vec<String> {
    let folder = open_no_follow(setup, Path::new(folder), OFlags::RDONLY | OFlags::DIRECTORY);
    let entries = folder
        .and_then(|folder| Ok(Dir::new(folder)?))
        .into_iter()
        .flatten()
        .map_while(Result::ok);
    let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
    names
        .filter(|name| name != "." && name != "..")
        .take(1000)
        .collect()
}
