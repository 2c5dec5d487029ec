//! Adds a project's own system packages to the system folders that the profile shows. The host's
//! files always win, so no package can stand in for one of them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordon_sandbox::plan::{Access, ListenerRole, MountKind, Source};

use super::TreeBuilder;
use crate::host;
use crate::paths::{Resolved, inode};
use crate::planner::guards::later::LaterMatches;
use crate::planner::guards::{Guard, Guards};
use crate::planner::planned::PACKAGE_COMMAND;

/// A layer has its own, which lists the host's libraries too.
const LINKER_CACHE: &str = "/etc/ld.so.cache";

impl TreeBuilder<'_> {
    pub(super) fn add_packages(&mut self, guards: &Guards) {
        if self.context.packages.is_empty() {
            return;
        }
        self.add_layers_to(Path::new("/usr"));
        self.add_layers_to(Path::new("/opt"));
        // Things are often mounted in /etc, and the kernel then makes no overlay of it as a whole.
        let etc = Path::new("/etc");
        let entries = self.in_layers(etc).into_iter();
        let entries = entries.flat_map(|folder| host::entries(&folder.path));
        let places = BTreeSet::from_iter(entries.filter_map(|it| Some(etc.join(it.file_name()?))));
        for place in places.iter().filter(|it| *it != Path::new(LINKER_CACHE)) {
            if host::entry(place).is_err() {
                self.take_apart(etc);
            }
            self.add_layers_to(place);
        }

        self.hide_in_layers(guards);

        let cache = Path::new(LINKER_CACHE);
        if self.layout.access(cache).is_some() && host::is_file(cache) {
            let layers = Vec::from_iter(self.in_layers(cache).into_iter().take(1));
            if !layers.is_empty() {
                self.layout
                    .replace(cache, MountKind::Layered { host: None, layers });
            }
        }
    }

    /// The guards have been matched against the host's files only.
    fn hide_in_layers(&mut self, guards: &Guards) {
        let context = self.context;
        let named = guards.all.iter().filter(|it| it.hides());
        let mut hidden = BTreeSet::from_iter(named.map(|it| it.target.path.clone()));
        let rules = LaterMatches::new(&Arc::new(context.clone()));
        for tree in rules.trees() {
            for layer in self.in_layers(&tree) {
                let files = host::files_beneath(&layer.path);
                let files = Vec::from_iter(
                    files.filter_map(|it| Some(tree.join(it.strip_prefix(&layer.path).ok()?))),
                );
                let paths = BTreeSet::from_iter(files.iter().flat_map(|it| it.ancestors()));
                let matches = paths
                    .into_iter()
                    .filter_map(|it| rules.guard_at(it.to_owned()));
                hidden.extend(matches.filter(Guard::hides).map(|it| it.target.path));
            }
        }
        for path in hidden {
            let is_shown = matches!(
                self.layout.covering(&path),
                Some((_, MountKind::Layered { .. }))
            );
            let found = self
                .in_layers(&path)
                .into_iter()
                .next()
                .filter(|_| is_shown);
            if let Some(found) = found.filter(|it| Resolved::new(&it.path).links.is_empty()) {
                self.layout.remove_within(&path, |_| true);
                self.layout.replace(
                    &path,
                    MountKind::Mask {
                        folder: found.inode.folder,
                    },
                );
            }
        }
    }

    /// Returns the folder that it lies in.
    pub(super) fn place_package_command(&mut self) -> Option<PathBuf> {
        self.context.adds_packages().then_some(())?;
        let port = self.context.address_of(ListenerRole::Proxy).port();
        let script = include_str!("../cordon-pkg.sh").replace("PORT", &port.to_string());
        let (content, executable) = (script.into_bytes(), true);
        let place = Path::new(PACKAGE_COMMAND);
        self.layout.replace(
            place,
            MountKind::Copy {
                content,
                executable,
            },
        );
        place.parent().map(Path::to_owned)
    }

    fn add_layers_to(&mut self, place: &Path) {
        let mut layers = self.in_layers(place);
        let Some(first) = layers.first().cloned() else {
            return;
        };
        layers.retain(|layer| layer.inode.folder);
        let kind = match (self.layout.covering(place), inode(place)) {
            (Some((_, MountKind::Host(_, Access::Read))), Some(host))
                if host.folder && !layers.is_empty() =>
            {
                MountKind::Layered {
                    host: Some(host),
                    layers,
                }
            }
            (None, host)
                if host.is_none_or(|it| it.folder) && !self.layout.has_anything_within(place) =>
            {
                match host::read_link(&first.path) {
                    Ok(target) => MountKind::Link(target),
                    Err(_) if layers.is_empty() => MountKind::Layered {
                        host: None,
                        layers: vec![first],
                    },
                    Err(_) => MountKind::Layered { host: None, layers },
                }
            }
            _ => return,
        };
        self.layout.replace(place, kind);
    }

    /// What each layer has at `place`.
    fn in_layers(&self, place: &Path) -> Vec<Source> {
        let rest = place.strip_prefix("/").unwrap_or(place);
        let source = |path: PathBuf| {
            let inode = (&host::entry(&path).ok()?).into();
            Some(Source { path, inode })
        };
        let layers = self.context.packages.iter();
        layers.filter_map(|top| source(top.join(rest))).collect()
    }

    /// Shows the entries of the host's `folder` one by one, so that others can stand beside them.
    fn take_apart(&mut self, folder: &Path) {
        if !matches!(
            self.layout.at(folder),
            Some(MountKind::Host(_, Access::Read))
        ) {
            return;
        }
        self.layout
            .remove_within(folder, |mount| mount.path == folder);
        for path in host::entries(folder) {
            match (host::read_link(&path), inode(&path)) {
                (Ok(target), _) => self.layout.add_if_free(path, MountKind::Link(target)),
                (_, Some(inode)) => self
                    .layout
                    .add_if_free(path, MountKind::Host(inode, Access::Read)),
                _ => {}
            }
        }
    }
}
