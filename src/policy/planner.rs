//! Turns a profile and a workspace into a [`Plan`].

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use super::paths::Anchor;
use super::profile::ExtraSyscall;
use super::tree::Tree;
use super::{Account, Catalog, Config, HostRule, PathSpec, Planned, Profile, Resolved, Roots, Workspace, tree};
use crate::plan::{Access, Plan};
use crate::wire::{Code, Result};

/// Above the ports that the kernel hands out, and those that dev servers like.
const FIRST_SERVICE_PORT: u16 = 61080;

pub struct Planner<'a> {
    pub account: &'a Account,
    pub config: &'a Config,
    pub catalog: &'a Catalog,
    /// Every root, whoever the caller. Runs write there, so links in them are never trusted.
    pub all_roots: &'a Roots,
    /// The roots of this call.
    pub roots: &'a Roots,
    pub workspace: &'a Workspace,
    pub profile: &'a Profile,
    /// Further grants from the operator: flags, or an agent's own files.
    pub extra: &'a [(Resolved, Access)],
    /// Leaves out what the profile reads or writes beyond `roots`.
    pub only_roots: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose<'a> {
    Program,
    /// A program of cordon's own choosing, which gets the profile's `[host]` and no cache.
    Fixed,
    /// A file operation gets no runtime, scratch folder or network.
    ReadFile,
    WriteFile(&'a Path),
}

impl Planner<'_> {
    pub fn plan(&self, purpose: Purpose<'_>) -> Result<Planned> {
        if purpose == Purpose::Program {
            self.profile.admit_any_program()?;
        }
        let network = &self.profile.network;
        let is_hosts = |port: &&NonZeroU16| {
            network.allow.iter().any(|rule| rule.address() == Some((Ipv4Addr::LOCALHOST, port.get()).into()))
        };
        if let Some(port) = network.publish.iter().find(is_hosts) {
            let error = format!("the profile {} both publishes port {port} and allows the host's", self.profile.name);
            return Err(Code::InvalidArgument.because(error).fix("take it out of `allow` or of `publish`"));
        }
        let Tree { mounts, home, guards, tracked_hidden, caches, notes } = tree::lay_out(self, purpose)?;
        let plan = Plan {
            mounts,
            listen: if matches!(purpose, Purpose::Program | Purpose::Fixed) { self.addresses() } else { Vec::new() },
            door: purpose == Purpose::Program && !self.profile.network.publish.is_empty(),
            limits: self.profile.limits.for_cgroup(),
            allow_ptrace: self.profile.syscalls.allow.contains(&ExtraSyscall::Ptrace),
        };
        Ok(Planned { plan, home, workspace: self.workspace.clone(), guards, tracked_hidden, caches, notes, view: None })
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        let rules = self.profile.network.allow.iter();
        let mut listed: Vec<_> =
            rules.filter_map(HostRule::address).filter(|address| address.ip().is_loopback()).collect();
        listed.sort_unstable();
        listed.dedup();
        let candidates = (FIRST_SERVICE_PORT..u16::MAX).map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
        let is_published = |port| self.profile.network.publish.iter().any(|published| published.get() == port);
        let services: Vec<_> =
            candidates.filter(|address| !listed.contains(address) && !is_published(address.port())).take(2).collect();
        [services, listed].concat()
    }

    /// The paths that `spec` stands for in this call.
    pub fn expand(&self, spec: &PathSpec) -> Vec<PathBuf> {
        self.anchors(spec).into_iter().map(|anchor| anchor.join(&spec.rest)).collect()
    }

    /// These hold no links.
    fn anchors(&self, spec: &PathSpec) -> Vec<&Path> {
        match spec.anchor {
            Anchor::Top => vec![Path::new("/")],
            Anchor::Home => vec![&self.account.home.path],
            Anchor::Workspace => vec![&self.workspace.path],
            Anchor::Roots => self.roots.iter().map(|root| root.path.as_path()).collect(),
        }
    }

    /// Whether some run of this server could have put something at `path`.
    pub fn is_in_a_root(&self, path: &Path) -> bool {
        self.all_roots.holding(path, self.account).is_some()
    }

    /// Whether `path`, which holds no links, is one of cordon's own files or a secret that its config names.
    pub fn is_private(&self, path: &Path) -> bool {
        let folders = Config::own_folders(self.account).map(Path::to_owned);
        let mut all = folders.into_iter().chain(self.config.private_files(self.account));
        all.any(|private| path.starts_with(Resolved::new(&private).path))
    }

    pub(super) fn resolve(&self, specs: &[PathSpec]) -> Vec<Resolved> {
        specs
            .iter()
            .flat_map(|spec| self.anchors(spec).into_iter().map(|anchor| Resolved::beneath(anchor, &spec.rest)))
            .collect()
    }

    /// The roots that `hide` and `protect` go by. The config's count too where a flag or `cordon run` names others.
    pub(super) fn guarded_roots(&self) -> Vec<PathBuf> {
        let configured = self.config.roots.iter().map(|root| Resolved::new(&self.config.path(root, self.account)));
        let mut roots: Vec<_> = configured.chain(self.all_roots.iter().cloned()).map(|root| root.path).collect();
        roots.sort();
        roots.dedup();
        roots
    }
}
