//! What the profile and the operator let a sandbox see of the host.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use cordon_sandbox::plan::{Access, MountKind};
use gix_ignore::glob::wildmatch;
use gix_ignore::glob::wildmatch::Mode;

use super::TreeBuilder;
use crate::api::{Code, Result};
use crate::config::is_reserved;
use crate::host;
use crate::paths;
use crate::paths::Resolved;

const SYSTEM_BUS: &str = "/run/dbus/system_bus_socket";

impl TreeBuilder<'_> {
    pub(super) fn grant_data(&mut self, most: Access) -> Result<()> {
        let context = self.context;
        let writes = context.resolve(&context.profile.files.write);
        let reads = context.resolve(&context.profile.files.read);
        let grants = writes
            .iter()
            .map(|path| (path, Access::Write))
            .chain(reads.iter().map(|path| (path, Access::Read)));
        for (target, access) in grants {
            let writable = |link: &Path| {
                writes
                    .iter()
                    .any(|write| link.starts_with(&write.path) && !self.is_spared(write, link))
            };
            // A run could have made such a link, and would then choose what is granted.
            if target
                .links
                .iter()
                .any(|(link, _)| context.is_in_a_root(link) || writable(link))
            {
                continue;
            }
            if !context.only_roots
                || context
                    .roots
                    .holding(&target.path, context.account())
                    .is_some()
            {
                self.grant(target, access.min(most))?;
                continue;
            }
            // The grant is wider than the roots, so it shrinks to those that it holds.
            for root in context
                .roots
                .iter()
                .filter(|root| root.path.starts_with(&target.path))
            {
                self.grant(root, access.min(most))?;
            }
        }
        for (target, access) in &context.grants {
            self.grant(target, *access)?;
        }
        self.data = self.layout.paths();
        // A root that is named through a link can be reached by that name inside too.
        for root in context.roots.iter() {
            self.layout.link(&root.links);
        }
        // Git needs a linked worktree's folder just as it needs the work tree.
        for workspace in context.workspaces() {
            if let Some(repository) = &workspace.repository
                && let Some(access) = self.widest_access(&workspace.path)
            {
                self.grant(&Resolved::new(&repository.common), access)?;
            }
        }
        Ok(())
    }

    pub(super) fn grant_runtime(&mut self) -> Result<()> {
        let context = self.context;
        let runtime = context.resolve(&context.profile.files.runtime);
        for target in runtime.iter().filter(|target| target.inode.is_some()) {
            let planted = |link: &Path| {
                context.is_in_a_root(link) || self.layout.access(link) == Some(Access::Write)
            };
            if target.links.iter().any(|(link, _)| planted(link)) {
                continue;
            }
            match target.inode {
                // A home folder beneath /opt or /usr stays covered by the scratch one.
                Some(inode)
                    if context.account().home.path.starts_with(&target.path)
                        && !is_reserved(&target.path) =>
                {
                    self.layout.grant(&target.path, inode, Access::Read);
                }
                _ => self.grant(target, Access::Read)?,
            }
        }
        self.users_folders.extend(runtime);
        Ok(())
    }

    /// Whether `path` is among the dot entries that a grant of the home folder leaves out.
    fn is_spared(&self, grant: &Resolved, path: &Path) -> bool {
        self.context.account().home.path.starts_with(&grant.path)
            && self.context.account().is_dot_path(path)
    }

    fn widest_access(&self, path: &Path) -> Option<Access> {
        path.ancestors()
            .filter_map(|ancestor| self.layout.access(ancestor))
            .max()
    }

    pub(super) fn grant(&mut self, target: &Resolved, access: Access) -> Result<()> {
        let account = self.context.account();
        let path = &target.path;
        let Some(inode) = target.inode else {
            return Ok(());
        };
        if is_reserved(path) {
            let error = Code::NotAllowed.because(format_args!(
                "a sandbox has its own {}, and can't be given the host's",
                path.display()
            ));
            return Err(error.fix("name the folders that the command needs"));
        }
        self.layout.link(&target.links);
        // Root needs no capability to read /etc/shadow, so it gets only the listed entries.
        if account.uid.is_root() && path == Path::new("/etc") {
            let names = matches_in_etc(&self.context.profile.files.etc_for_root);
            let listed = names.iter().map(|name| Resolved::beneath(path, name));
            return listed
                .filter(|entry| entry.path != *path)
                .try_for_each(|entry| self.grant(&entry, Access::Read));
        }
        // The home folder is never mounted whole: its dot entries hold the user's credentials.
        if *path != account.home.path {
            self.layout.grant(path, inode, access);
        }
        if account.home.path.starts_with(path) && account.home.is_folder() {
            self.grant_home(access);
        }
        Ok(())
    }

    /// Shows the home folder's entries one by one, without the dot entries, in a folder that is
    /// read-only.
    fn grant_home(&mut self, access: Access) {
        let account = self.context.account();
        self.home_access = self.home_access.max(Some(access));
        self.layout.replace(&account.home.path, MountKind::EmptyDir);
        for path in host::entries(&account.home.path)
            .into_iter()
            .filter(|path| !account.is_dot_path(path))
        {
            match (host::read_link(&path), paths::inode(&path)) {
                (Ok(target), _) => self.layout.add_if_free(path, MountKind::Link(target)),
                (_, Some(inode)) => self.layout.grant(&path, inode, access),
                _ => {}
            }
        }
    }

    pub(super) fn show_host(&mut self) {
        let host = &self.context.profile.host;
        if let (
            Some(true),
            Resolved {
                path,
                inode: Some(inode),
                ..
            },
        ) = (host.proc, Resolved::new(Path::new("/proc")))
        {
            self.layout
                .replace(&path, MountKind::Host(inode, Access::Read));
        }
        if let (
            Some(true),
            Resolved {
                path,
                inode: Some(inode),
                ..
            },
        ) = (host.bus, Resolved::new(Path::new(SYSTEM_BUS)))
        {
            self.layout.replace(&path, MountKind::Socket(inode));
        }
    }

    /// A file tool may create or replace an entry of the home folder, which takes the folder
    /// itself.
    pub(super) fn open_home_for(&mut self, path: &Path) {
        let account = self.context.account();
        let home = &account.home;
        let at_top = path.parent() == Some(&home.path)
            || self
                .layout
                .covering(path)
                .is_some_and(|(place, _)| *place == home.path);
        let is_narrowed =
            self.layout.access(path) != Some(Access::Write) && host::entry(path).is_ok();
        if !at_top
            || is_narrowed
            || account.is_dot_path(path)
            || self.home_access != Some(Access::Write)
        {
            return;
        }
        let Some(inode) = home.inode else { return };
        let withheld: Vec<_> = host::entries(&home.path)
            .into_iter()
            .filter(|entry| self.layout.access(entry).is_none())
            .collect();
        self.is_home_open = true;
        self.layout.release_files_in(&home.path);
        self.layout
            .replace(&home.path, MountKind::Host(inode, Access::Write));
        for entry in withheld {
            self.layout.hide(&Resolved {
                inode: paths::inode(&entry),
                path: entry,
                links: Vec::new(),
            });
        }
    }
}

/// Those of `patterns` whose first part is in `/etc`, with each `*` in that part filled in.
fn matches_in_etc(patterns: &[PathBuf]) -> Vec<PathBuf> {
    let etc = Path::new("/etc");
    let present = host::list(etc, &host::Names::All).unwrap_or_default();
    let mut found = Vec::new();
    for pattern in patterns {
        let mut parts = pattern.strip_prefix(etc).unwrap_or(pattern).iter();
        let first = parts.next().unwrap_or_default().as_encoded_bytes();
        let fits = |name: &&OsString| {
            wildmatch(first.into(), name.as_encoded_bytes().into(), Mode::empty())
        };
        let names = present.iter().map(|(name, _)| name).filter(fits);
        found.extend(names.map(|name| Path::new(name).join(parts.as_path())));
    }
    found
}
