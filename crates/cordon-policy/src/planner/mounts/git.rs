//! Lets git write where it must, without the host's git obeying what it has written.
//!
//! `guard_git` has made the config and the hooks read-only. These steps put scratch copies in their
//! place.

use std::path::Path;

use cordon_sandbox::plan::{Access, Inode, ListenerRole, MountKind, SETUP_FOLDER};
use rustix::fs::CWD;

use super::TreeBuilder;
use crate::api::text::name_for;
use crate::config::Workspace;
use crate::git::{Entry, Key, MAX_TEXT_BYTES, Repository, UserConfig, read_text};
use crate::host;
use crate::paths::{self, read_plain_file};
use crate::planner::guards::Guards;
use crate::planner::planned::{ConfigCopy, GitSetup, SIGNER};
use crate::planner::user_config::{Dotfiles, unfollowed_in};

/// In a git folder, these are git's own, as its `path.c` and `gitrepository-layout` list them. A
/// filter keeps its files beside them.
const GITS_OWN: &str = "HEAD branches common commondir config config.worktree hooks index info logs lost-found \
    modules objects packed-refs refs reftable remotes rr-cache shallow svn worktrees";

impl TreeBuilder<'_> {
    /// Those of the workspaces. One whose git folder lies elsewhere is granted nothing, since a run
    /// can write the `.git` that names it. But where the profile shows that folder, it is guarded
    /// like any other.
    pub(super) fn repositories(&self) -> Vec<Repository> {
        let of = |workspace: &Workspace| {
            let elsewhere = || {
                Repository::of_work_tree(&workspace.path)
                    .filter(|found| found.common != found.top.join(".git"))
            };
            workspace.repository.clone().or_else(elsewhere)
        };
        self.context.workspaces().filter_map(of).collect()
    }

    pub(super) fn set_up_git(
        &mut self,
        repository: &Repository,
        guards: &Guards,
        dotfiles: &Dotfiles,
        git: &mut GitSetup,
    ) {
        let Some(access) = self.layout.access(&repository.common) else {
            return;
        };
        // A view's git folder is its own.
        let needs_copies = access == Access::Write && self.context.view.is_none();
        // Many machines define Git LFS for every repository. Where it is used, it has left a
        // folder.
        let is_other_filter =
            |key: &Key| key.section == "filter" && key.subsection.as_deref() != Some(b"lfs");
        let mut has_filter = dotfiles.git_keys.iter().any(is_other_filter);
        for folder in repository.git_folders() {
            let hooks = folder.join("hooks");
            let has_own_hooks = folder == repository.common || folder != repository.own;
            if has_own_hooks
                && needs_copies
                && self.layout.access(&hooks) == Some(Access::Write)
                && host::entry(&hooks).is_err()
            {
                git.missing_hooks.push(hooks);
            }
            for path in ["config", "config.worktree"].map(|name| folder.join(name)) {
                // Neither what is hidden, nor what a link leads to.
                let Some((_, MountKind::Host(..))) = self.layout.covering(&path) else {
                    continue;
                };
                let Ok(text) = read_plain_file(CWD, &path, MAX_TEXT_BYTES) else {
                    continue;
                };
                let Some(entries) = Entry::parse_all(&text) else {
                    continue;
                };
                has_filter |= entries.iter().any(|entry| entry.key.section == "filter");
                git.keys
                    .extend(entries.iter().map(|entry| entry.key.clone()));
                git.unfollowed.extend(unfollowed_in(
                    &path,
                    &entries,
                    &self.context.account().home.path,
                ));
                if needs_copies && self.guarded_only_for_git(&path, guards).is_some() {
                    let copy = Path::new("configs").join(git.configs.len().to_string());
                    let place = Path::new(SETUP_FOLDER).join(&copy);
                    self.layout.replace(
                        &place,
                        MountKind::Copy {
                            content: text.clone(),
                            executable: false,
                        },
                    );
                    self.layout.replace(&path, MountKind::Redirect(place));
                    git.configs.push(ConfigCopy { path, copy, text });
                }
            }
        }

        let hooks = repository.common.join("hooks");
        if access == Access::Read {
            git.is_read_only = true;
            if has_filter || uses_filter(repository) {
                self.make_room_for_filters(&repository.common);
            }
        } else if let Some(inode) = self
            .guarded_only_for_git(&hooks, guards)
            .filter(|inode| inode.folder && needs_copies)
        {
            let changes = format!("hooks-{}", git.hooks.len());
            git.hooks.push((hooks.clone(), changes.clone()));
            self.layout
                .replace(&hooks, MountKind::TempOverlay { inode, changes });
        }
    }

    /// Also for a run that may not sign, so that an attempt gets a denial.
    pub(super) fn place_signer(&mut self, dotfiles: &Dotfiles, git: &mut GitSetup) {
        let is_on_signing = |key: &Key| key.section == "gpg" || key.parts().1 == "gpgsign";
        git.may_sign =
            self.context.profile.signs() || dotfiles.git_keys.union(&git.keys).any(is_on_signing);
        if git.may_sign {
            let port = self.context.address_of(ListenerRole::Proxy).port();
            let script = include_str!("../sign.sh").replace("PORT", &port.to_string());
            let (content, executable) = (script.into_bytes(), true);
            self.layout.replace(
                Path::new(SIGNER),
                MountKind::Copy {
                    content,
                    executable,
                },
            );
        }
    }

    /// `core.hooksPath` does not turn these off, and cordon's own git must run none.
    pub(super) fn hook_keys(&self, repository: &Repository) -> Vec<Key> {
        let account = self.context.account();
        let users = UserConfig::read(&account.home.path, account.config_home());
        let configs = [&repository.common, &repository.own].map(|folder| folder.join("config"));
        let keys = configs
            .iter()
            .flat_map(|config| users.definitions_with(config));
        keys.filter(|key| key.parts() == ("hook", "command"))
            .collect()
    }

    /// Git takes a work tree that it can't see for gone. An empty `.git` in its place is enough to
    /// keep it from trying to prune that.
    pub(super) fn show_other_work_trees(&mut self, repository: &Repository) {
        if self.layout.access(&repository.common).is_none() {
            return;
        }
        for top in repository.linked_work_trees() {
            let is_out_of_view = match self.layout.covering(&top.join(".git")) {
                Some((_, kind)) => kind.is_scratch() || *kind == MountKind::EmptyDir,
                None => true,
            };
            // A run can write where a work tree is said to be, and must learn nothing by that.
            let is_linked = Repository::of_work_tree(&top)
                .is_some_and(|other| other.common == repository.common);
            if is_out_of_view && is_linked {
                self.layout.close_way_to(&top);
                self.place_file(&top.join(".git"), b"");
            }
        }
    }

    /// The file at `path`, if `guard_git` has made it read-only and the profile has no rule for it.
    fn guarded_only_for_git(&self, path: &Path, guards: &Guards) -> Option<Inode> {
        let has_rule = guards.covering(path).is_some()
            || guards
                .all
                .iter()
                .any(|guard| guard.target.path.starts_with(path));
        match self.layout.covering(path)? {
            (place, MountKind::Host(inode, Access::Read)) if place == path && !has_rule => {
                Some(*inode)
            }
            _ => None,
        }
    }

    /// Even `git status` runs filters, and one such as Git LFS writes in the git folder.
    fn make_room_for_filters(&mut self, folder: &Path) {
        let Some(inode) = paths::inode(folder) else {
            return;
        };
        self.layout.replace(
            folder,
            MountKind::TempOverlay {
                inode,
                changes: format!("filters-{}", name_for(folder)),
            },
        );
        // So that a commit still fails, instead of being lost.
        for path in host::entries(folder)
            .into_iter()
            .filter(|path| GITS_OWN.split_whitespace().any(|name| path.ends_with(name)))
        {
            if let Some(inode) = paths::inode(&path) {
                self.layout
                    .add_if_free(path, MountKind::Host(inode, Access::Read));
            }
        }
    }
}

/// Looks only where that is quick.
fn uses_filter(repository: &Repository) -> bool {
    let attributes = [
        repository.top.join(".gitattributes"),
        repository.common.join("info/attributes"),
    ];
    let names_one = |text: Vec<u8>| memchr::memmem::find(&text, b"filter=").is_some();
    host::is_folder(&repository.common.join("lfs"))
        || attributes
            .iter()
            .filter_map(|file| read_text(file))
            .any(names_one)
}
