//! Keeps cordon's config, state and secrets out of every sandbox.

use std::path::Path;

use cordon_sandbox::plan::{Access, MountKind};

use super::TreeBuilder;
use crate::api::{Code, Result};
use crate::config::Settings;
use crate::config::file::Config;
use crate::paths::Resolved;

impl TreeBuilder<'_> {
    /// cordon's own folders, and then the other files that no sandbox may see.
    pub(super) fn private_paths(&self) -> Vec<Resolved> {
        let Settings {
            account,
            config,
            catalog,
            ..
        } = &*self.context.settings;
        let folders = Config::own_folders(account).map(Path::to_owned);
        let files = config
            .private_files(account)
            .into_iter()
            .chain(catalog.user_files().cloned());
        let all = folders.into_iter().chain(files);
        all.map(|path| Resolved::near(&account.home.path, &path))
            .collect()
    }

    pub(super) fn hide_own_folders(&mut self, private: &[Resolved]) {
        for folder in private
            .iter()
            .take(Config::own_folders(self.context.account()).len())
        {
            // A workspace in one of them is not hidden but refused, which says more.
            if self.layout.access(&folder.path).is_some() && !self.context.works_in(&folder.path) {
                self.layout.hide(folder);
            }
        }
    }

    /// Refuses a tree that would show one of `private`, or let a run put something in its place.
    pub(super) fn check_privacy(&self, private: &[Resolved]) -> Result<()> {
        let Some(exposed) = private.iter().find(|private| self.exposes(private)) else {
            return Ok(());
        };
        let error = format!(
            "{} is where cordon keeps config, state or a secret, and the profile {} would expose \
             it",
            exposed.path.display(),
            self.context.profile.name
        );
        Err(Code::NotAllowed.because(error).fix(
            "move it outside every root, or into a folder that the profile lists under `hide`",
        ))
    }

    fn exposes(&self, private: &Resolved) -> bool {
        let is_shown = match self.layout.covering(&private.path) {
            // A mask on one file falls off when the host replaces that file.
            Some((_, MountKind::Mask { folder })) => !folder,
            _ if private.inode.is_none() => self.can_write(&private.path),
            Some((_, kind)) => kind.access().is_some() || matches!(kind, MountKind::Overlay(_)),
            None => false,
        };
        let is_redirectable = private.links.iter().any(|(link, _)| self.can_write(link));
        is_shown || is_redirectable || self.layout.grants_within(&private.path)
    }

    fn can_write(&self, path: &Path) -> bool {
        match self.layout.covering(path) {
            // The file operation writes one path, which is no dot entry.
            _ if self.is_home_open && self.context.account().is_dot_path(path) => false,
            // What is written to a view can be applied.
            Some((_, MountKind::Overlay(_))) => true,
            covering => covering.is_some_and(|(_, kind)| kind.access() == Some(Access::Write)),
        }
    }
}
