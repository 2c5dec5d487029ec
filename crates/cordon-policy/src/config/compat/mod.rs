//! The settings of the servers that cordon can stand in for, turned into its own.

mod command_server;
mod omarchy;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub use command_server::Extras;
pub use omarchy::COMMANDS as OMARCHY_COMMANDS;
use secrecy::SecretString;

use super::commands::Commands;
use super::machines::Machine;
use super::patterns::Pattern;
use super::{AccessLevel, Account, Config, Profile};
use crate::api::Result;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
pub enum Compat {
    Omarchy,
    Stoat,
    Sympathy,
    CommandServer,
}

/// What of those settings has no place in a [`Config`].
#[derive(Default)]
pub struct DropIn {
    pub kind: Option<Compat>,
    pub token: Option<SecretString>,
    /// Where a command starts unless its caller says.
    pub start_folder: Option<PathBuf>,
    /// Takes the place of the config's list.
    pub commands: Option<Commands>,
    /// Whether `commands` is that server's own list, for want of settings.
    pub is_built_in: bool,
    /// By the same names as `commands`.
    pub extras: BTreeMap<String, Extras>,
    /// Folders that hold that server's secrets.
    hidden: Vec<PathBuf>,
}

impl DropIn {
    pub fn load(kind: Option<Compat>, config: &mut Config, account: &Account) -> Result<Self> {
        let settings = match kind {
            Some(Compat::Omarchy) => omarchy::load(config, account)?,
            Some(Compat::CommandServer) => command_server::load(config, account)?,
            // Theirs are in hosts.toml.
            Some(Compat::Stoat | Compat::Sympathy) | None => Self::default(),
        };
        Ok(Self { kind, ..settings })
    }

    /// The most that any client may do on `machine`.
    pub fn access_on(&self, machine: &Machine) -> AccessLevel {
        let is_stoats = self.kind == Some(Compat::Stoat) && machine.has_entry;
        machine.access.unwrap_or(if is_stoats {
            AccessLevel::Manage
        } else {
            AccessLevel::Exec
        })
    }

    /// Whether `system_run` sends a command's errors where its output goes.
    pub fn merges_output(&self) -> bool {
        self.kind == Some(Compat::Omarchy)
    }

    pub fn adjust(&self, profile: &mut Profile) {
        profile
            .files
            .hide
            .extend(self.hidden.iter().map(|folder| Pattern::literal(folder)));
        if self.kind == Some(Compat::Omarchy) && profile.name == "command" {
            profile.files.write.extend("$roots".parse());
        }
    }
}

/// Without the spaces and quotes that people leave around a value.
fn bare(text: &str) -> &str {
    text.trim().trim_matches(['"', '\'']).trim()
}

/// Expands `~`, `$HOME` and `${HOME}`, and starts a relative path at the current folder.
fn path(text: &str, account: &Account) -> PathBuf {
    let text = bare(text)
        .replacen("${HOME}", "~", 1)
        .replacen("$HOME", "~", 1);
    account.absolute(text, &std::env::current_dir().unwrap_or_default())
}
