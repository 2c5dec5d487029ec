//! Lets git write where it must, without the host's git obeying what it has written.
//!
//! `guard_git` has made the config and the hooks read-only. These steps put scratch copies in their
//! place.

use std::path::Path;

use rustix::fs::CWD;

use super::{TreeBuilder, entries};
use crate::git::{Entry, Key, MAX_TEXT_BYTES, Repository, read_text};
use crate::paths::{self, read_plain_file};
use crate::plan::{Access, Inode, MountKind, SETUP_FOLDER};
use crate::planner::dotfiles::{Dotfiles, unfollowed_in};
use crate::planner::guards::Guards;
use crate::planner::planned::{ConfigCopy, GitSetup, HOOK_CHANGES};

/// In a git folder, these are git's own. A filter keeps its files beside them.
const GITS_OWN: [&str; 13] = [
    "HEAD",
    "branches",
    "config",
    "hooks",
    "index",
    "info",
    "logs",
    "modules",
    "objects",
    "packed-refs",
    "refs",
    "reftable",
    "worktrees",
];

impl TreeBuilder<'_> {
    /// The workspace's. One whose git folder lies elsewhere is granted nothing, since a run can
    /// write the `.git` that names it. But where the profile shows that folder, it is guarded like
    /// any other.
    pub(super) fn repository(&self) -> Option<Repository> {
        let workspace = &self.context.workspace;
        let elsewhere = || {
            Repository::of_work_tree(&workspace.path)
                .filter(|found| found.common != found.top.join(".git"))
        };
        workspace.repository.clone().or_else(elsewhere)
    }

    pub(super) fn set_up_git(&mut self, guards: &Guards, dotfiles: &Dotfiles, git: &mut GitSetup) {
        let Some(repository) = &self.repository() else {
            return;
        };
        let Some(access) = self.layout.access(&repository.common) else {
            return;
        };
        // Many machines define Git LFS for every repository. Where it is used, it has left a
        // folder.
        let is_other_filter =
            |key: &Key| key.section == "filter" && key.subsection.as_deref() != Some(b"lfs");
        let mut has_filter = dotfiles.git_keys.iter().any(is_other_filter);
        for folder in repository.git_folders() {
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
                if access == Access::Write && self.guarded_only_for_git(&path, guards).is_some() {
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
            .filter(|inode| inode.folder)
        {
            self.layout.replace(
                &hooks,
                MountKind::Throwaway {
                    inode,
                    changes: HOOK_CHANGES.into(),
                },
            );
            git.hooks = Some(hooks);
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
            MountKind::Throwaway {
                inode,
                changes: "filters".into(),
            },
        );
        // So that a commit still fails, instead of being lost.
        for path in entries(folder).filter(|path| GITS_OWN.iter().any(|name| path.ends_with(name)))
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
    repository.common.join("lfs").is_dir()
        || attributes
            .iter()
            .filter_map(|file| read_text(file))
            .any(names_one)
}
