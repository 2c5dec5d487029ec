//! Where one call works, and under which profile: all that the planner needs to know.

use std::path::{Path, PathBuf};

use super::Settings;
use crate::policy::{Planned, Planner, Profile, Purpose, Roots, Workspace};
use crate::wire::{Code, Result};

pub struct Site<'a> {
    pub settings: &'a Settings,
    pub profile: &'a Profile,
    pub roots: Roots,
    pub workspace: Workspace,
    pub only_roots: bool,
}

impl<'a> Site<'a> {
    /// For a program that starts in `cwd`, by default the first root.
    pub fn at(settings: &'a Settings, profile: &'a Profile, roots: Roots, cwd: Option<&str>) -> Result<Self> {
        let cwd = absolute(settings, &roots, cwd.unwrap_or_default())?;
        Self::in_folder(settings, profile, roots, &cwd)
    }

    pub fn in_folder(settings: &'a Settings, profile: &'a Profile, roots: Roots, cwd: &Path) -> Result<Self> {
        let workspace = roots.workspace(cwd, &settings.account)?;
        Ok(Self { settings, profile, roots, workspace, only_roots: false })
    }

    /// For an operation on `path`, which holds no links.
    pub fn of_file(settings: &'a Settings, profile: &'a Profile, roots: Roots, path: &Path) -> Result<Self> {
        let workspace = roots.workspace_of_file(path, &settings.account)?;
        Ok(Self { settings, profile, roots, workspace, only_roots: false })
    }

    pub fn planner(&self) -> Planner<'_> {
        Planner {
            account: &self.settings.account,
            config: &self.settings.config,
            catalog: &self.settings.catalog,
            all_roots: &self.settings.roots,
            roots: &self.roots,
            workspace: &self.workspace,
            profile: self.profile,
            extra: &[],
            only_roots: self.only_roots,
        }
    }

    pub fn plan(&self, purpose: Purpose<'_>) -> Result<Planned> {
        let files = &self.profile.files;
        if !files.hide.is_empty() || !files.protect.is_empty() {
            // Such rules walk the tree, and other calls must not wait for that.
            return tokio::task::block_in_place(|| self.planner().plan(purpose));
        }
        self.planner().plan(purpose)
    }
}

impl Settings {
    /// Refuses, before any call comes, a root that would put one of cordon's own files in a sandbox.
    pub fn check_privacy(&self, profile: &str) -> Result<()> {
        self.roots.iter().try_for_each(|root| {
            let site = Site::of_file(self, self.profile(profile)?, self.roots.clone(), &root.path)?;
            site.planner().plan(Purpose::Fixed).map(drop)
        })
    }
}

/// A caller's path, with `~` expanded and a relative one started at the first root.
pub fn absolute(settings: &Settings, roots: &Roots, path: &str) -> Result<PathBuf> {
    if path.contains('\0') {
        return Err(Code::InvalidArgument.because("a path can't hold a NUL character"));
    }
    if path.len() >= libc::PATH_MAX as usize {
        return Err(Code::TooLarge.because(format_args!("a path must be shorter than {} bytes", libc::PATH_MAX)));
    }
    Ok(settings.account.absolute(path, roots.first()))
}
