//! What is the sandbox's own: scratch folders, caches, and the folders that it gets from cordon's
//! state.

use std::path::{Component, Path, PathBuf};

use cordon_sandbox::plan::{Access, Cache, MountKind, Source};

use super::TreeBuilder;
use crate::api::{Code, Result};
use crate::config::{Anchor, PathSpec, is_reserved};
use crate::host;
use crate::paths::Resolved;
use crate::planner::context::{AGENT_STATE, PlanContext};

/// `$HOME` when the real home folder is on show.
const ALTERNATE_HOME: &str = "/run/home";

const CGROUP_FOLDER: &str = "/sys/fs/cgroup";

impl TreeBuilder<'_> {
    pub(super) fn add_state_folders(&mut self, home: &Path) {
        for mount in &self.context.own_mounts {
            self.layout.replace(&mount.path, mount.kind.clone());
        }
        let Some(state) = &self.context.agent_state else {
            return;
        };
        self.layout.replace(
            Path::new(AGENT_STATE),
            MountKind::Private(state.source.clone()),
        );
        // Its usual place gets only a link, and only if that is free: the agent's install may be
        // mounted there.
        let usual = home.join(&state.usual);
        let is_in_scratch = matches!(
            self.layout.covering(&usual),
            Some((_, MountKind::Scratch { .. }))
        );
        if is_in_scratch && !self.layout.has_anything_within(&usual) {
            self.layout
                .replace(&usual, MountKind::Link(AGENT_STATE.into()));
        }
    }

    /// Adds what is the sandbox's own. Returns its `$HOME`.
    pub(super) fn add_own_folders(&mut self) -> PathBuf {
        let PlanContext {
            profile, workspace, ..
        } = self.context;
        let account = self.context.account();
        let scratch = || MountKind::Scratch {
            bytes: profile.limits.tmp_bytes(),
        };
        self.layout.add_if_free("/proc", MountKind::Proc);
        self.layout.add_if_free("/dev", MountKind::Devices);
        self.layout.add_if_free("/dev/shm", scratch());
        self.layout.add_if_free("/tmp", scratch());
        self.layout.link(&account.home.links);
        self.add_setup_folder();
        // Unless the profile shows the host's.
        if self.layout.covering(Path::new(CGROUP_FOLDER)).is_none()
            && !self.layout.has_anything_within(Path::new(CGROUP_FOLDER))
        {
            self.layout
                .replace(Path::new(CGROUP_FOLDER), MountKind::Cgroup);
        }
        // A profile that shows no project still starts its program there, in an empty folder.
        if self.layout.access(&workspace.cwd).is_none() {
            self.layout.add_if_free(&workspace.cwd, MountKind::EmptyDir);
        }

        // The scratch home has the real one's path where it can, so that paths in the user's files
        // stay right.
        let real = &account.home.path;
        let usable =
            !is_reserved(real) && (account.home.is_folder() || self.layout.access(real).is_none());
        if usable
            && self
                .layout
                .covering(real)
                .is_none_or(|(place, _)| place != real)
        {
            self.layout.add_if_free(real, scratch());
            return real.clone();
        }
        // Tool chains are looked for under `$HOME`, so the alternate one links to them.
        let alternate = Path::new(ALTERNATE_HOME);
        self.layout.add_if_free(alternate, scratch());
        let files = &profile.files;
        let specs = files.runtime.iter().chain(&files.read).chain(&files.write);
        let named = specs
            .filter(|spec| spec.anchor == Anchor::Home)
            .map(|spec| real.join(&spec.rest));
        let granted = self
            .context
            .grants
            .iter()
            .map(|(granted, _)| granted.path.clone());
        let mut linked: Vec<PathBuf> = Vec::new();
        for target in named
            .chain(granted)
            .filter(|target| account.is_dot_path(target))
        {
            let overlaps =
                |other: &PathBuf| target.starts_with(other) || other.starts_with(&target);
            if let Ok(rest) = target.strip_prefix(real)
                && host::exists(&target)
                && !linked.iter().any(overlaps)
            {
                self.layout
                    .add_if_free(alternate.join(rest), MountKind::Link(target.clone()));
                linked.push(target);
            }
        }
        alternate.to_owned()
    }

    /// A write beside a root must fail, not land in the scratch home and vanish.
    pub(super) fn close_ways_through_scratch(&mut self) {
        let context = self.context;
        let account = context.account();
        let workspaces = context.workspaces().map(|it| &it.path);
        for path in context
            .roots
            .iter()
            .map(|root| &root.path)
            .chain(workspaces)
        {
            if self
                .layout
                .covering(path)
                .is_some_and(|(_, kind)| !matches!(kind, MountKind::Scratch { .. }))
            {
                self.layout.close_way_to(path);
            }
        }
        // Otherwise a run could move the home folder, and the next would see its dot entries under
        // the new name.
        if self.home_access.is_some() {
            self.layout.pin_parents(&account.home.path);
        }
    }

    /// A cache gives way to whatever else the profile says of its place, and shows nothing that is
    /// `withheld`.
    pub(super) fn place_caches(&mut self, home: &Path, withheld: &[Resolved]) -> Result<()> {
        let context = self.context;
        let installs = &context.profile.installs;
        let folders = installs.folders.iter().filter(|_| context.has_installs);
        let files = &context.profile.files;
        let place = |spec: &PathSpec, home: &Path| match spec.anchor {
            Anchor::Home => home.join(&spec.rest),
            _ => Path::new("/").join(&spec.rest),
        };
        let is_present =
            |spec: &&PathSpec| host::is_folder(&place(spec, &context.account().home.path));
        let present = files.cache_if_present.iter().filter(is_present);
        let caches = files.cache.iter().chain(present).map(|spec| (spec, false));
        let mut specs: Vec<_> = folders.map(|spec| (spec, true)).chain(caches).collect();
        // So that a folder comes before what is in it.
        specs.sort_by_key(|(spec, _)| &spec.rest);
        for (spec, holds_programs) in specs {
            let inside = place(spec, home);
            let is_plain = spec
                .rest
                .components()
                .all(|part| matches!(part, Component::Normal(_)));
            if !matches!(spec.anchor, Anchor::Home | Anchor::Top)
                || !is_plain
                || home.starts_with(&inside)
                || is_reserved(&inside)
            {
                let error = format!(
                    "the profile {} can't have {spec} as a cache",
                    context.profile.name
                );
                return Err(Code::InvalidArgument
                    .because(error)
                    .fix("name a tool's own folder, such as ~/.gradle/caches"));
            }
            let overlaps =
                |path: &Path, other: &Path| path.starts_with(other) || other.starts_with(path);
            let host = context.resolve([spec]).remove(0);
            self.users_folders.push(host.clone());
            // An agent may run on one of uv's Pythons, which an earlier run must not be able to
            // change.
            let mut needed = context.grants.iter().flat_map(|(granted, _)| {
                granted
                    .links
                    .iter()
                    .map(|(link, _)| link)
                    .chain([&granted.path])
            });
            if needed.any(|path| path.starts_with(&host.path)) {
                continue;
            }
            let inside = self.layout.through_links(&inside);
            let is_planted = |link: &Path| {
                context.is_in_a_root(link) || self.layout.access(link) == Some(Access::Write)
            };
            let may_show = !host.links.iter().any(|(link, _)| is_planted(link))
                && !withheld
                    .iter()
                    .any(|withheld| overlaps(&host.path, &withheld.path))
                && !context.account().home.path.starts_with(&host.path);
            let host_copy = host
                .inode
                .filter(|inode| inode.folder && may_show)
                .map(|inode| Source {
                    path: host.path,
                    inode,
                });
            // The host's programs must stay in view.
            if holds_programs && host.inode.is_some() && host_copy.is_none() {
                continue;
            }
            let is_on_show = host_copy.as_ref().is_some_and(|copy| copy.path == inside);
            if self.layout.vacate(&inside, is_on_show) {
                self.layout.replace(
                    &inside,
                    MountKind::Cache(Cache {
                        name: spec.to_string(),
                        host_copy,
                        holds_programs,
                    }),
                );
            }
        }
        for (place, target) in installs.links.iter().filter(|_| context.has_installs) {
            let place = self.layout.through_links(&place.under(home));
            let is_free = self
                .layout
                .covering(&place)
                .is_none_or(|(_, kind)| kind.is_scratch());
            let leads_to = self.layout.covering(&place.with_file_name(target));
            if is_free && matches!(leads_to, Some((_, MountKind::Cache(_)))) {
                self.layout
                    .add_if_free(place, MountKind::Link(target.clone()));
            }
        }
        Ok(())
    }
}
