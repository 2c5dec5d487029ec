//! The sandbox's file tree while it is being planned: grants go in first, then what narrows them.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::path::{Path, PathBuf};

use super::Resolved;
use super::paths::inode;
use crate::plan::{Access, Inode, Mount, MountKind};

#[derive(Debug, Default)]
pub struct Layout(BTreeMap<PathBuf, MountKind>);

impl Layout {
    /// Puts something of the sandbox's own at `path`, unless that place is taken.
    pub fn furnish(&mut self, path: impl Into<PathBuf>, kind: MountKind) {
        self.0.entry(path.into()).or_insert(kind);
    }

    pub fn replace(&mut self, path: &Path, kind: MountKind) {
        self.0.insert(path.to_owned(), kind);
    }

    pub fn link(&mut self, links: &[(PathBuf, PathBuf)]) {
        for (link, target) in links {
            self.furnish(link, MountKind::Link(target.clone()));
        }
    }

    /// Shows a host file. Grants add up, so the wider access wins.
    pub fn grant(&mut self, path: &Path, inode: Inode, access: Access) {
        if self.0.get(path).and_then(MountKind::access) < Some(access) {
            self.replace(path, MountKind::Host(inode, access));
        }
    }

    /// Drops the grants and links that an enclosing grant already provides.
    pub fn simplify(&mut self) {
        for (path, kind) in std::mem::take(&mut self.0) {
            let provided = match (self.access(&path), &kind) {
                (Some(outer), MountKind::Host(_, access)) => outer >= *access,
                (Some(_), MountKind::Link(_)) => true,
                _ => false,
            };
            if !provided {
                self.0.insert(path, kind);
            }
        }
    }

    /// The entry at `path`, or else the nearest above it.
    pub fn covering(&self, path: &Path) -> Option<(&PathBuf, &MountKind)> {
        path.ancestors().find_map(|ancestor| self.0.get_key_value(ancestor))
    }

    pub fn access(&self, path: &Path) -> Option<Access> {
        self.covering(path)?.1.access()
    }

    /// The host's files that have an entry at `path` or beneath it.
    pub fn grants_within(&self, path: &Path) -> impl Iterator<Item = (&PathBuf, Inode)> {
        self.0.iter().filter_map(move |(place, kind)| match kind {
            MountKind::Host(inode, _) if place.starts_with(path) => Some((place, *inode)),
            _ => None,
        })
    }

    /// Where `path` lies deep in a scratch folder, makes the folders that lead to it read-only.
    /// A file written beside a workspace would otherwise seem saved, and vanish.
    pub fn seal_way_to(&mut self, path: &Path) {
        for step in path.ancestors() {
            if let Some(MountKind::Scratch { .. }) = step.parent().and_then(|parent| self.0.get(parent)) {
                self.furnish(step, MountKind::Passage);
            }
        }
    }

    /// Makes `target` and all that is beneath it read-only. It shows nothing that was not visible.
    pub fn protect(&mut self, target: &Resolved) {
        if let (Some(inode), Some(Access::Write)) = (target.inode, self.access(&target.path)) {
            self.pin_parents(&target.path);
            self.replace(&target.path, MountKind::Host(inode, Access::Read));
        }
        for (_, kind) in self.0.iter_mut().filter(|(place, _)| place.starts_with(&target.path)) {
            if let MountKind::Host(_, access) = kind {
                *access = Access::Read;
            }
        }
    }

    /// Takes `target` and all that is beneath it out of view.
    pub fn hide(&mut self, target: &Resolved) {
        self.0.retain(|place, kind| !place.starts_with(&target.path) || kind.access().is_none());
        if let (Some(inode), Some(_)) = (target.inode, self.access(&target.path)) {
            self.0.retain(|place, _| !place.starts_with(&target.path));
            self.pin_parents(&target.path);
            self.replace(&target.path, MountKind::Mask { folder: inode.folder });
        }
    }

    /// Mounts each writable folder above `path` onto itself. A mount point can't be renamed, so a run
    /// can't move `path` to a name that the next run's rules would miss.
    pub fn pin_parents(&mut self, path: &Path) {
        for folder in path.ancestors().skip(1) {
            if let (Some(Access::Write), Some(inode)) = (self.access(folder), inode(folder)) {
                self.furnish(folder, MountKind::Host(inode, Access::Write));
            }
        }
    }

    /// Whether a cache can be mounted at `path`. It takes over the links there, and the read-only grants
    /// if it `shows_host`.
    pub fn vacate(&mut self, path: &Path, shows_host: bool) -> bool {
        let can_go = |kind: &MountKind| match kind {
            MountKind::Host(_, Access::Read) => shows_host,
            MountKind::Link(_) => true,
            _ => false,
        };
        let can_hold = match path.parent().and_then(|parent| self.covering(parent)) {
            None | Some((_, MountKind::Scratch { .. } | MountKind::Passage)) => true,
            Some((_, kind)) => shows_host && kind.access() == Some(Access::Read),
        };
        let within = self
            .0
            .range::<Path, _>((Bound::Included(path), Bound::Unbounded))
            .take_while(|(place, _)| place.starts_with(path));
        let Some(leaving) = within
            .map(|(place, kind)| can_go(kind).then(|| place.clone()))
            .collect::<Option<Vec<_>>>()
            .filter(|_| can_hold)
        else {
            return false;
        };
        self.0.retain(|place, _| !leaving.contains(place));
        true
    }

    /// Forgets the writable entries directly in `folder` that are files, so that they can be replaced.
    pub fn release_files_in(&mut self, folder: &Path) {
        self.0.retain(|place, kind| match kind {
            MountKind::Host(Inode { folder: false, .. }, Access::Write) => place.parent() != Some(folder),
            MountKind::Link(_) => !place.starts_with(folder),
            _ => true,
        });
    }

    pub fn into_mounts(self) -> Vec<Mount> {
        self.0.into_iter().map(|(path, kind)| Mount { path, kind }).collect()
    }
}
