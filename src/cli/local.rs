//! Where a command that was typed in a project's folder works, and under which profile.

use std::path::{Path, PathBuf};

use crate::policy::{Account, Catalog, Config, Planner, Profile, Roots, Workspace};
use crate::wire::{Context, Result};

pub struct Local {
    pub account: Account,
    pub config: Config,
    pub profile: Profile,
    pub roots: Roots,
    catalog: Catalog,
    workspace: Workspace,
}

impl Local {
    /// The one root is the repository of `cwd`, or else that folder.
    pub fn find(config: Option<&Path>, profile: &str, cwd: Option<PathBuf>) -> Result<Self> {
        let account = Account::current()?;
        let config = Config::load(config, &account)?;
        let catalog = config.catalog()?;
        let profile = catalog.get(profile)?;
        let cwd = cwd.map_or_else(std::env::current_dir, Ok).cannot("find the current folder")?;
        let roots = Roots::around(&cwd, &account)?;
        let workspace = roots.workspace(&cwd, &account)?;
        Ok(Self { account, config, profile, roots, catalog, workspace })
    }

    pub fn planner(&self) -> Planner<'_> {
        let Self { account, config, profile, roots, catalog, workspace } = self;
        Planner { account, config, catalog, all_roots: roots, roots, workspace, profile, extra: &[], only_roots: false }
    }
}
