//! A finished plan, with what the planner has learnt on the way and the supervisor needs to know.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use cordon_sandbox::plan::{Access, Plan};

use super::context::PlanContext;
use super::guards::Guards;
use super::user_config::Dotfiles;
use crate::git::Key;

/// On the `PATH` just before the stubs that they stand in for.
pub const STAND_INS: &str = "/run/setup/stand-ins";
/// Node loads it first.
pub const QUIET_PROXY: &str = "/run/setup/quiet-proxy.cjs";
/// Git runs it in the place of gpg.
pub const SIGNER: &str = "/run/setup/sign";
/// At the end of the `PATH`, in a run that may ask for system packages.
pub const PACKAGE_COMMAND: &str = "/run/setup/bin/cordon-pkg";
/// The authorities that a run trusts, where those are more than the system's. The second is Java's.
pub const TRUST_BUNDLE: &str = "/run/setup/authorities.pem";
pub const TRUST_KEYSTORE: &str = "/run/setup/authorities.jks";

#[derive(PartialEq)]
pub struct Planned {
    pub plan: Arc<Plan>,
    /// The run's `$HOME`.
    pub home: PathBuf,
    pub search_path: Vec<PathBuf>,
    pub(super) dotfiles: Arc<Dotfiles>,
    pub guards: Guards,
    pub git: GitSetup,
    /// Where the run could create something that later runs would take for the user's own.
    pub absent_sources: Vec<PathBuf>,
    /// What the caller should know of the plan.
    pub notes: Vec<String>,
}

impl Planned {
    /// Whether the run writes its workspace on the host. Of a home folder, only the entries can be
    /// written.
    pub fn writes_workspace(&self, context: &PlanContext) -> bool {
        let workspace = &context.workspace.path;
        self.plan.access(workspace) == Some(Access::Write)
            || (*workspace == context.account().home.path && self.plan.writes_host())
    }
}

/// How the run gets its workspaces' repositories.
#[derive(Default, PartialEq)]
pub struct GitSetup {
    pub configs: Vec<ConfigCopy>,
    /// The host's folders of hooks of which the run can write a copy, each with the name in the
    /// set-up folder of what it has written.
    pub hooks: Vec<(PathBuf, String)>,
    /// The folders of hooks that a run could create. Only one that exists can be covered.
    pub missing_hooks: Vec<PathBuf>,
    /// The hooks that git's config defines.
    pub(super) hook_keys: Vec<Key>,
    pub(super) is_read_only: bool,
    /// Whether any config has a word on signatures, or the profile signs.
    pub may_sign: bool,
    /// The keys that the repository's config sets.
    pub(super) keys: BTreeSet<Key>,
    /// The files that it names.
    pub(super) unfollowed: Vec<PathBuf>,
}

/// A config file of which the run gets a scratch copy.
#[derive(PartialEq)]
pub struct ConfigCopy {
    pub path: PathBuf,

    /// Starts at the set-up folder.
    pub copy: PathBuf,
    /// What both held when the run was planned.
    pub text: Vec<u8>,
}
