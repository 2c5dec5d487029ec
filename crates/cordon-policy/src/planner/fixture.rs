//! A scratch home folder, for tests that need a [`PlanContext`].
#![allow(
    clippy::disallowed_methods,
    clippy::new_without_default,
    clippy::unwrap_used
)]

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use nix::unistd::Uid;
use tempfile::TempDir;

use super::PlanContext;
use crate::config::{Account, Overrides, Scope, Settings};
use crate::paths::Resolved;

/// The folders of a scratch home. Each holds a file `file`. `Work` is the root, and `Work/app` a
/// repository.
pub const FOLDERS: [&str; 8] = [
    "Work",
    "Work/app",
    "Work/app/src",
    "Work/app/src/deep",
    "Work/notes",
    "data",
    "data/inner",
    ".secrets",
];

pub struct Machine {
    _top: TempDir,
    pub home: PathBuf,
}

impl Machine {
    pub fn new() -> Self {
        let top = tempfile::tempdir().unwrap();
        let home = top.path().canonicalize().unwrap().join("home");
        for folder in FOLDERS
            .into_iter()
            .chain(["Work/app/.git/hooks", ".config/cordon/profiles"])
        {
            fs::create_dir_all(home.join(folder)).unwrap();
            fs::write(home.join(folder).join("file"), "").unwrap();
        }
        fs::write(home.join("Work/app/.git/config"), "").unwrap();
        fs::write(
            home.join(".config/cordon/config.toml"),
            "roots = ['~/Work']",
        )
        .unwrap();
        Self { _top: top, home }
    }

    /// For a run that starts in `cwd`, under a profile with this `[files]` table.
    pub fn context(&self, files: &str, cwd: &str) -> PlanContext {
        let config_folder = self.home.join(".config/cordon");
        fs::write(
            config_folder.join("profiles/own.toml"),
            format!("[files]\n{files}"),
        )
        .unwrap();
        let state_folder = self.home.join(".local/state/cordon");
        let account = Account {
            uid: Uid::effective(),
            home: Resolved::new(&self.home),
            config_folder,
            state_folder,
        };
        let scope = Scope::OneProfile {
            name: "own",
            with_secrets: false,
        };
        let settings = Settings::load_for(account, &Overrides::default(), scope).unwrap();
        let profile = Arc::clone(settings.profile("own").unwrap());
        PlanContext::in_folder(
            &settings,
            profile,
            settings.roots.clone(),
            &self.home.join(cwd),
        )
        .unwrap()
    }
}
