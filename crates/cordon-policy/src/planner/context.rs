//! All that shapes one sandbox: where the call works, under which profile, and what it brings from
//! cordon's state.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::Metadata;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordon_sandbox::plan::{Access, Listener, ListenerRole, Mount, Overlay, Source};

use super::remembered;
use crate::api::{Code, Result};
use crate::config::file::Config;
use crate::config::{
    Account, Anchor, HostRule, PathSpec, Profile, Roots, Settings, Standing, Workspace,
};
use crate::git::outermost_repositories;
use crate::host;
use crate::paths::{Resolved, open_parent};

/// Above the ports that the kernel hands out, and those that dev servers like.
const FIRST_SERVICE_PORT: u16 = 61080;

/// Where an agent finds its state.
pub const AGENT_STATE: &str = "/run/agent";

#[derive(Clone)]
pub struct PlanContext {
    pub settings: Arc<Settings>,
    /// With the rules of its projects.
    pub profile: Arc<Profile>,
    /// Without them.
    pub chosen_profile: Arc<Profile>,
    pub standing: Standing,
    /// The roots of this call. A token can narrow the server's.
    pub roots: Roots,
    pub workspace: Workspace,
    /// The further projects that count as its workspace.
    pub also: Vec<Workspace>,
    /// The start folder as the caller has named it, links and all.
    pub named_cwd: PathBuf,
    /// Whether the caller has chosen where it works. If not, it writes no repository but the root's
    /// own.
    pub has_cwd: bool,
    pub purpose: Purpose,
    /// Whether it gets the programs that the workspace's runs have installed. Those are code.
    pub has_installs: bool,
    /// Whether it is an MCP server beside an agent. That gets neither a project's grants nor what
    /// runs have put in a cache.
    pub is_mcp_server: bool,
    /// Whether hints can name the flags of `cordon run`. A model can pass none.
    pub takes_flags: bool,
    /// Leaves out what the profile reads or writes beyond `roots`.
    pub only_roots: bool,
    /// Further grants from the operator: flags, or an agent's own files.
    pub grants: Vec<(Resolved, Access)>,
    pub view: Option<ViewLayers>,
    pub agent_state: Option<AgentFolder>,
    /// Whether the broker answers for an agent's API under its real name.
    pub has_named_relay: bool,
    /// Further folders from cordon's state, each at a place of its own under `/run`.
    pub own_mounts: Vec<Mount>,
    /// Its projects' system packages: folders in cordon's state that never change, each laid out like `/`.
    pub packages: Vec<PathBuf>,
    /// The ports that the profile publishes and that are in use on the host.
    pub taken_ports: Vec<SocketAddr>,
}

#[derive(Clone, PartialEq)]
pub enum Purpose {
    /// A program of the caller's choosing.
    Program,
    /// A program that cordon runs for its own ends, such as git. It gets no cache.
    Helper,
    /// A helper that looks at the host. It also gets the profile's `[host]`.
    HostTool,
    /// A file operation gets no runtime, scratch folder or network.
    ReadFile,
    WriteFile(PathBuf),
}

/// The overlays of a review run.
#[derive(Clone)]
pub struct ViewLayers {
    /// The view's folder in cordon's state.
    pub folder: PathBuf,
    /// Each with the host's folder that it covers.
    pub overlays: Vec<(PathBuf, Overlay)>,
    /// The paths whose content the view lacks, since they were hidden when it began.
    pub hidden: Vec<PathBuf>,
    /// What it holds outside bulk, by paths that are absolute or start at the workspace. A rule may
    /// match one that the host no longer has.
    pub paths: Arc<[PathBuf]>,
}

/// A conversation's private state.
#[derive(Clone)]
pub struct AgentFolder {
    pub source: Source,
    /// Its usual place beneath the home folder.
    pub usual: PathBuf,
}

impl ViewLayers {
    /// Where the entry that the view has at `path` is in cordon's state, and what it is. It may be
    /// one in the lower layer that a run has removed.
    pub fn find(&self, path: &Path) -> Option<(PathBuf, Metadata)> {
        let mut overlays = self.overlays.iter();
        let (inner, overlay) = overlays
            .find_map(|(folder, overlay)| Some((path.strip_prefix(folder).ok()?, overlay)))?;
        let layers = overlay
            .upper
            .iter()
            .map(|(upper, _)| upper)
            .chain(&overlay.lower);
        layers
            .map(|layer| layer.path.join(inner))
            .find_map(|place| {
                open_parent(&place).ok()?;
                let found = host::entry(&place).ok()?;
                Some((place, found))
            })
            // That marks a removal.
            .filter(|(_, found)| !found.file_type().is_char_device())
    }
}

impl Purpose {
    pub fn is_program(&self) -> bool {
        matches!(self, Self::Program | Self::Helper | Self::HostTool)
    }
}

impl PlanContext {
    /// For a program that starts in `cwd`.
    pub fn in_folder(
        settings: &Arc<Settings>,
        profile: Arc<Profile>,
        roots: Roots,
        cwd: &Path,
    ) -> Result<Self> {
        let workspace = remembered::workspace(&roots, cwd, &settings.account)?;
        Ok(Self::in_workspace(settings, profile, roots, cwd, workspace))
    }

    /// The same for a `workspace` that is known to be that of `cwd`.
    pub fn in_workspace(
        settings: &Arc<Settings>,
        profile: Arc<Profile>,
        roots: Roots,
        cwd: &Path,
        workspace: Workspace,
    ) -> Self {
        let context = Self::new(settings, profile, roots, workspace, Purpose::Program);
        Self {
            named_cwd: cwd.components().collect(),
            ..context
        }
    }

    /// For work on the file at `path`, which holds no links and need not exist.
    pub fn at_file(
        settings: &Arc<Settings>,
        profile: Arc<Profile>,
        roots: Roots,
        path: &Path,
        purpose: Purpose,
    ) -> Result<Self> {
        let workspace = roots.workspace_of_file(path, &settings.account)?;
        Ok(Self::new(settings, profile, roots, workspace, purpose))
    }

    /// For a program that sees no project's files and no hosts.
    pub fn without_data(settings: &Arc<Settings>, profile: &Profile) -> Result<Self> {
        let roots = &settings.roots;
        Self::at_file(
            settings,
            profile.without_data().into(),
            roots.clone(),
            roots.first(),
            Purpose::Helper,
        )
    }

    fn new(
        settings: &Arc<Settings>,
        profile: Arc<Profile>,
        roots: Roots,
        workspace: Workspace,
        purpose: Purpose,
    ) -> Self {
        let mut this = Self {
            settings: Arc::clone(settings),
            chosen_profile: Arc::clone(&profile),
            profile,
            standing: Standing::default(),
            also: Vec::new(),
            roots,
            named_cwd: workspace.cwd.clone(),
            workspace,
            has_cwd: true,
            purpose,
            has_installs: true,
            is_mcp_server: false,
            takes_flags: false,
            only_roots: false,
            grants: Vec::new(),
            view: None,
            agent_state: None,
            has_named_relay: false,
            own_mounts: Vec::new(),
            packages: Vec::new(),
            taken_ports: Vec::new(),
        };
        this.find_projects();
        this
    }

    /// The one that it starts in comes first.
    pub fn workspaces(&self) -> impl Iterator<Item = &Workspace> {
        [&self.workspace].into_iter().chain(&self.also)
    }

    /// Whether one of its workspaces is or lies in `folder`.
    pub fn works_in(&self, folder: &Path) -> bool {
        self.workspaces().any(|it| it.path.starts_with(folder))
    }

    /// Whether it may ask for system packages.
    pub fn adds_packages(&self) -> bool {
        self.profile.adds_packages() && self.takes_grants()
    }

    pub fn account(&self) -> &Account {
        &self.settings.account
    }

    /// `granted` is the access to the workspace that the profile gives.
    pub fn require_whole_workspace(&self, granted: Option<Access>) -> Result<()> {
        if granted == Some(Access::Write) {
            return Ok(());
        }
        let error = format!(
            "review needs a profile that writes the whole workspace, and {} does not",
            self.profile.name
        );
        Err(Code::NotAllowed.because(error).fix("use another profile"))
    }

    /// The end of a hint, for a reader who can pass `flag`.
    pub fn or_pass(&self, flag: impl Display) -> String {
        if self.takes_flags {
            format!(", or pass {flag}")
        } else {
            String::new()
        }
    }

    /// Finds the workspace again. While a run has waited, its folder may have become part of a
    /// repository.
    pub fn refresh_workspace(&mut self) -> Result<()> {
        if self.follows_host() {
            let find =
                |old: &Workspace| remembered::workspace(&self.roots, &old.cwd, self.account());
            let also = self.also.iter().map(find).collect::<Result<_>>()?;
            (self.workspace, self.also) = (find(&self.workspace)?, also);
            self.find_projects();
        }
        Ok(())
    }

    /// Whether [`Self::refresh_workspace`] is known to change nothing.
    pub fn has_fresh_workspace(&self) -> bool {
        !self.follows_host()
            || self.workspaces().all(|known| {
                remembered::remembered_workspace(&self.roots, &known.cwd).as_ref() == Some(known)
            })
    }

    /// A view stays with its workspace, and its `cwd` may exist only in the view.
    fn follows_host(&self) -> bool {
        self.view.is_none() && self.purpose == Purpose::Program
    }

    pub(super) fn listeners(&self) -> Vec<Listener> {
        let own = [ListenerRole::Proxy, ListenerRole::ApiRelay].map(|role| Listener {
            role,
            address: self.address_of(role),
        });
        let with_role = |role| move |address| Listener { role, address };
        let listed = self
            .listed_loopback()
            .into_iter()
            .map(with_role(ListenerRole::HostLoopback));
        let taken = self
            .taken_ports
            .iter()
            .copied()
            .map(with_role(ListenerRole::TakenPort));
        own.into_iter().chain(listed).chain(taken).collect()
    }

    /// Where the proxy or the API relay listens: on the first ports that the profile has no use
    /// for.
    pub fn address_of(&self, role: ListenerRole) -> SocketAddr {
        let listed = self.listed_loopback();
        let is_published = |port| {
            self.profile
                .network
                .publish
                .iter()
                .any(|published| published.get() == port)
        };
        let address = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let mut free = (FIRST_SERVICE_PORT..u16::MAX)
            .filter(|port| !listed.contains(&address(*port)) && !is_published(*port));
        address(
            free.nth(usize::from(role == ListenerRole::ApiRelay))
                .unwrap_or(u16::MAX),
        )
    }

    fn listed_loopback(&self) -> BTreeSet<SocketAddr> {
        let addresses = self.profile.allowed_hosts().filter_map(HostRule::address);
        addresses
            .filter(|address| address.ip().is_loopback())
            .collect()
    }

    pub(super) fn must_trust_broker(&self) -> bool {
        self.has_named_relay || !self.profile.credentials.is_empty()
    }

    /// Whether the run must trust more authorities than the system does.
    pub(super) fn has_own_trust(&self) -> bool {
        let is_wider = self.must_trust_broker() || !self.settings.trust.is_only_the_systems();
        self.purpose == Purpose::Program && is_wider
    }

    /// The paths that `spec` stands for in this call.
    pub fn expand(&self, spec: &PathSpec) -> Vec<PathBuf> {
        self.anchors(spec)
            .into_iter()
            .map(|anchor| anchor.join(&spec.rest))
            .collect()
    }

    /// These hold no links.
    fn anchors(&self, spec: &PathSpec) -> Vec<&Path> {
        match spec.anchor {
            Anchor::Top => vec![Path::new("/")],
            Anchor::Home => vec![&self.account().home.path],
            Anchor::Workspace => self.workspaces().map(|it| &*it.path).collect(),
            Anchor::Roots => self.roots.iter().map(|root| root.path.as_path()).collect(),
        }
    }

    /// The repositories beneath each of its roots that is none itself. It goes only where
    /// `may_enter` says.
    pub fn projects(&self, may_enter: &dyn Fn(&Path) -> bool) -> Vec<PathBuf> {
        let account = self.account();
        let is_in_repository = |root: &Path| {
            root.parent()
                .and_then(|above| account.repository_holding(above))
                .is_some()
        };
        let roots = self.roots.iter().map(|root| &*root.path);
        let plain = roots.filter(|root| {
            *root == account.home.path || (account.is_plain_root(root) && !is_in_repository(root))
        });
        let may_enter =
            |folder: &Path| self.roots.holding(folder, account).is_some() && may_enter(folder);
        plain
            .flat_map(|root| outermost_repositories(root, &may_enter))
            .collect()
    }

    /// Whether some run of this server could have put something at `path`.
    pub fn is_in_a_root(&self, path: &Path) -> bool {
        self.settings.roots.holding(path, self.account()).is_some()
    }

    /// Whether `path`, which holds no links, is one of cordon's own files or a secret that its
    /// config names.
    pub fn is_private(&self, path: &Path) -> bool {
        let folders = Config::own_folders(self.account()).map(Path::to_owned);
        let mut all = folders
            .into_iter()
            .chain(self.settings.config.private_files(self.account()));
        all.any(|private| path.starts_with(Resolved::new(&private).path))
    }

    pub(super) fn resolve<'a>(
        &self,
        specs: impl IntoIterator<Item = &'a PathSpec>,
    ) -> Vec<Resolved> {
        specs
            .into_iter()
            .flat_map(|spec| {
                self.anchors(spec)
                    .into_iter()
                    .map(|anchor| Resolved::beneath(anchor, &spec.rest))
            })
            .collect()
    }

    /// The roots that `hide` and `protect` go by. The config's count too where a flag or
    /// `cordon run` names others.
    pub(super) fn guarded_roots(&self) -> Vec<PathBuf> {
        let configured = self
            .settings
            .config
            .roots
            .iter()
            .map(|root| Resolved::new(&self.settings.config.path(root, self.account())));
        let mut roots: Vec<_> = configured
            .chain(self.settings.roots.iter().cloned())
            .map(|root| root.path)
            .collect();
        roots.sort();
        roots.dedup();
        roots
    }
}
