//! The sandbox's file tree while it is being planned: grants go in first, then what narrows them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use cordon_sandbox::plan::{Access, Inode, MAX_LINKS, Mount, MountKind};

use crate::host;
use crate::paths::{Resolved, inode, without_dots};

#[derive(Debug, Default)]
pub struct Layout(BTreeMap<Key, Mount>);

/// A path's components, each followed by a NUL. These sort as the paths do, and compare far faster.
type Key = Vec<u8>;

fn key(path: &Path) -> Key {
    let mut key = Vec::with_capacity(path.as_os_str().len() + 2);
    for component in path {
        key.extend_from_slice(component.as_encoded_bytes());
        key.push(0);
    }
    key
}

/// The keys of `path` and of all that is beneath it.
fn within(path: &Path) -> Range<Key> {
    let start = key(path);
    let mut end = key(path);
    end.pop();
    end.push(1);
    start..end
}

impl Layout {
    /// Puts something of the sandbox's own at `path`, unless that place is taken.
    pub fn add_if_free(&mut self, path: impl Into<PathBuf>, kind: MountKind) {
        let path = path.into();
        self.0.entry(key(&path)).or_insert(Mount { path, kind });
    }

    pub fn replace(&mut self, path: &Path, kind: MountKind) {
        self.0.insert(
            key(path),
            Mount {
                path: path.to_owned(),
                kind,
            },
        );
    }

    pub fn link(&mut self, links: &[(PathBuf, PathBuf)]) {
        for (link, target) in links {
            self.add_if_free(link, MountKind::Link(target.clone()));
        }
    }

    /// Shows a host file. Grants add up, so the wider access wins.
    pub fn grant(&mut self, path: &Path, inode: Inode, access: Access) {
        if self.at(path).and_then(MountKind::access) < Some(access) {
            self.replace(path, MountKind::Host(inode, access));
        }
    }

    /// Drops the grants and links that an enclosing grant already provides.
    pub fn simplify(&mut self) {
        for (key, mount) in std::mem::take(&mut self.0) {
            let provided = match (
                self.nearest(&key).and_then(|outer| outer.kind.access()),
                &mount.kind,
            ) {
                (Some(outer), MountKind::Host(_, access)) => outer >= *access,
                (Some(_), MountKind::Link(_)) => true,
                _ => false,
            };
            if !provided {
                self.0.insert(key, mount);
            }
        }
    }

    pub fn at(&self, path: &Path) -> Option<&MountKind> {
        self.0.get(&key(path)).map(|mount| &mount.kind)
    }

    fn nearest(&self, key: &[u8]) -> Option<&Mount> {
        (0..key.len())
            .rev()
            .filter(|end| key[*end] == 0)
            .find_map(|end| self.0.get(&key[..=end]))
    }

    /// The entry at `path`, or else the nearest above it.
    pub fn covering(&self, path: &Path) -> Option<(&PathBuf, &MountKind)> {
        self.nearest(&key(path))
            .map(|mount| (&mount.path, &mount.kind))
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        self.0.values().map(|mount| mount.path.clone()).collect()
    }

    /// Where something at `path` would be, given the planned links among the folders above it.
    pub fn through_links(&self, path: &Path) -> PathBuf {
        let mut path = path.to_owned();
        for _ in 0..MAX_LINKS {
            let Some((link, MountKind::Link(target))) =
                path.parent().and_then(|parent| self.covering(parent))
            else {
                break;
            };
            let rest = path.strip_prefix(link).unwrap_or(&path);
            path = without_dots(&link.with_file_name(target).join(rest));
        }
        path
    }

    pub fn access(&self, path: &Path) -> Option<Access> {
        self.covering(path)?.1.access()
    }

    /// Whether a file of the host's has an entry at `path` or beneath it.
    pub fn grants_within(&self, path: &Path) -> bool {
        self.0
            .range(within(path))
            .any(|(_, mount)| matches!(mount.kind, MountKind::Host(..)))
    }

    pub fn has_anything_within(&self, path: &Path) -> bool {
        self.0.range(within(path)).next().is_some()
    }

    /// Removes the entries at `path` and beneath it that `goes` picks.
    pub fn remove_within(&mut self, path: &Path, goes: impl Fn(&Mount) -> bool) {
        self.0
            .extract_if(within(path), |_, mount| goes(mount))
            .for_each(drop);
    }

    /// Where `path` lies deep in a scratch folder, makes the folders that lead to it read-only.
    /// A file written beside a workspace would otherwise seem saved, and vanish.
    pub fn close_way_to(&mut self, path: &Path) {
        for step in path.ancestors() {
            if let Some(MountKind::Scratch { .. }) =
                step.parent().and_then(|parent| self.at(parent))
            {
                self.add_if_free(step, MountKind::EmptyDir);
            }
        }
    }

    /// Keeps a run from renaming, removing or replacing the entry at `path`. A link is not
    /// followed.
    pub fn pin(&mut self, path: &Path) {
        if let (Ok(found), Some(Access::Write)) = (host::entry(path), self.access(path)) {
            self.pin_parents(path);
            let access = if found.is_dir() {
                Access::Write
            } else {
                Access::Read
            };
            self.add_if_free(path, MountKind::Host(Inode::from(&found), access));
        }
    }

    /// Makes `target` and all that is beneath it read-only. It shows nothing that was not visible.
    pub fn protect(&mut self, target: &Resolved) {
        if let (Some(inode), Some(Access::Write)) = (target.inode, self.access(&target.path)) {
            self.pin_parents(&target.path);
            self.replace(&target.path, MountKind::Host(inode, Access::Read));
        }
        self.make_read_only(&target.path);
    }

    /// Takes writing away from each grant at `path` or beneath it.
    pub fn make_read_only(&mut self, path: &Path) {
        for (_, mount) in self.0.range_mut(within(path)) {
            if let MountKind::Host(_, access) = &mut mount.kind {
                *access = Access::Read;
            }
        }
    }

    /// Takes `target` and all that is beneath it out of view.
    pub fn hide(&mut self, target: &Resolved) {
        self.remove_within(&target.path, |mount| mount.kind.access().is_some());
        // If an outer grant still shows it, only a mask can cover it.
        if let (Some(inode), Some(_)) = (target.inode, self.access(&target.path)) {
            self.remove_within(&target.path, |_| true);
            self.pin_parents(&target.path);
            self.replace(
                &target.path,
                MountKind::Mask {
                    folder: inode.folder,
                },
            );
        }
    }

    /// Mounts each writable folder above `path` onto itself. A mount point can't be renamed, so a
    /// run can't move `path` to a name that the next run's rules would miss.
    pub fn pin_parents(&mut self, path: &Path) {
        for folder in path.ancestors().skip(1) {
            if self.at(folder).is_none()
                && self.access(folder) == Some(Access::Write)
                && let Some(inode) = inode(folder)
            {
                self.add_if_free(folder, MountKind::Host(inode, Access::Write));
            }
        }
    }

    /// Whether a cache can be mounted at `path`. It takes over the links there, and the read-only
    /// grants if it `shows_host`.
    pub fn vacate(&mut self, path: &Path, shows_host: bool) -> bool {
        let can_go = |kind: &MountKind| match kind {
            MountKind::Host(_, Access::Read) => shows_host,
            MountKind::Link(_) => true,
            _ => false,
        };
        let can_hold = match path.parent().and_then(|parent| self.covering(parent)) {
            None | Some((_, MountKind::Scratch { .. } | MountKind::EmptyDir)) => true,
            Some((_, kind)) => shows_host && kind.access() == Some(Access::Read),
        };
        let is_possible = can_hold
            && self
                .0
                .range(within(path))
                .all(|(_, mount)| can_go(&mount.kind));
        self.remove_within(path, |_| is_possible);
        is_possible
    }

    /// Forgets the writable entries directly in `folder` that are files, so that they can be
    /// replaced.
    pub fn release_files_in(&mut self, folder: &Path) {
        self.remove_within(folder, |mount| match mount.kind {
            MountKind::Host(Inode { folder: false, .. }, Access::Write) => {
                mount.path.parent() == Some(folder)
            }
            MountKind::Link(_) => true,
            _ => false,
        });
    }

    pub fn into_mounts(self) -> Vec<Mount> {
        self.0.into_values().collect()
    }
}
