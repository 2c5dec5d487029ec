//! A plan with what its supervisor needs to know, and the folders that the supervisor may add from cordon's state.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use super::Workspace;
use crate::plan::{Access, Mount, MountKind, Overlay, Plan, Source};
use crate::policy::{Guards, TrackedHidden};

const AGENT_STATE: &str = "/run/agent";

#[derive(Clone)]
pub struct Planned {
    /// For a program, its first two addresses are `proxy` and `relay`; listed loopback ports follow.
    pub plan: Plan,
    pub home: PathBuf,
    pub workspace: Workspace,
    pub guards: Guards,
    pub tracked_hidden: Vec<TrackedHidden>,
    /// What the caller should know of the plan.
    pub notes: Vec<String>,
    /// Not yet among the mounts.
    pub caches: Vec<Cache>,
    /// For a review run, the folder of its view.
    pub view: Option<PathBuf>,
}

#[derive(Clone, PartialEq)]
pub struct Cache {
    /// As the profile writes it.
    pub name: String,
    pub inside: PathBuf,
    pub host_copy: Option<Source>,
}

impl Planned {
    pub fn proxy(&self) -> SocketAddr {
        self.plan.listen[0]
    }

    pub fn relay(&self) -> SocketAddr {
        self.plan.listen[1]
    }

    /// Gives an agent `folder` for its state, and returns the path that it has inside.
    ///
    /// It is only linked from `usual`, its place under `$HOME`: the agent's install may be mounted there.
    pub fn add_agent_state(&mut self, folder: Source, usual: &Path) -> &'static Path {
        let (inside, link) = (Path::new(AGENT_STATE), self.home.join(usual));
        let in_scratch = self.plan.covering(&link).is_some_and(|mount| matches!(mount.kind, MountKind::Scratch { .. }));
        if in_scratch && !self.plan.leads_on(&link) {
            self.plan.mount(&link, MountKind::Link(inside.to_owned()));
        }
        self.plan.mount(inside, MountKind::Private(folder));
        inside
    }

    pub fn writes_host(&self) -> bool {
        self.plan.mounts.iter().any(|mount| mount.kind.access() == Some(Access::Write))
    }

    /// Puts an overlay on each of these folders, and makes every other path of the host read-only.
    /// What the profile protects or hides within them stays so.
    pub fn put_under_review(&mut self, overlays: Vec<(&Path, Overlay)>) {
        self.plan.mounts.retain_mut(|Mount { path, kind }| match kind {
            MountKind::Host(_, access @ Access::Write) => {
                *access = Access::Read;
                !overlays.iter().any(|(folder, _)| path.starts_with(folder))
            }
            _ => true,
        });
        for (folder, overlay) in overlays {
            self.plan.mount(folder, MountKind::Overlay(overlay));
        }
    }
}
