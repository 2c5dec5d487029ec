//! Keeps a server's plans, and the workspaces that it has found, until something that they were
//! made from has changed.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use super::{PlanContext, Planned, Purpose};
use crate::api::Result;
use crate::config::{Account, Roots, Settings, Standing, Workspace};
use crate::host::{self, Basis, Memo};

static PLANS: Memo<Key, Arc<Planned>> = Memo::new();
static WORKSPACES: Memo<(Roots, PathBuf), Workspace> = Memo::new();

/// For tests: each remembered plan is compared with a new one.
static IS_CHECKED: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("CORDON_CHECK_PLANS").is_some());
/// The kernel queues an event a moment after the change that it tells of.
const EVENT_DELAY: Duration = Duration::from_millis(200);

/// All that a plan depends on, but for the host's files.
#[derive(PartialEq)]
struct Key {
    settings: SettingsId,
    profile: String,
    roots: Roots,
    standing: Standing,
    workspaces: Vec<Workspace>,
    purpose: Purpose,
    switches: [bool; 5],
    packages: Vec<PathBuf>,
    taken_ports: Vec<SocketAddr>,
}

/// Tells one loading of the settings from another, without keeping its secrets in memory.
pub(super) struct SettingsId(Weak<Settings>);

impl SettingsId {
    pub fn of(settings: &Arc<Settings>) -> Self {
        Self(Arc::downgrade(settings))
    }
}

impl PartialEq for SettingsId {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

impl Key {
    /// `None` for a plan that is unlikely to come again.
    fn of(context: &PlanContext) -> Option<Self> {
        // Every field is named, so that a new one can't be overlooked.
        let PlanContext {
            settings,
            profile,
            chosen_profile: _,
            standing,
            roots,
            workspace,
            also,
            named_cwd: _,
            has_cwd,
            purpose,
            has_installs,
            is_mcp_server,
            takes_flags,
            only_roots,
            grants,
            view,
            agent_state,
            has_named_relay,
            own_mounts,
            packages,
            taken_ports,
        } = context;
        let is_usual = settings.has_made(profile)
            && !matches!(purpose, Purpose::WriteFile(_))
            && !is_mcp_server
            && grants.is_empty()
            && view.is_none()
            && agent_state.is_none()
            && own_mounts.is_empty();
        is_usual.then(|| Self {
            settings: SettingsId::of(settings),
            profile: profile.name.clone(),
            roots: roots.clone(),
            standing: standing.clone(),
            workspaces: [workspace].into_iter().chain(also).cloned().collect(),
            purpose: purpose.clone(),
            switches: [
                *has_cwd,
                *has_installs,
                *takes_flags,
                *only_roots,
                *has_named_relay,
            ],
            packages: packages.clone(),
            taken_ports: taken_ports.clone(),
        })
    }
}

/// It can look at the file system, and walk all the roots. So it does not belong on the event loop.
pub fn plan(context: &PlanContext) -> Result<Arc<Planned>> {
    if let Some(planned) = remembered_plan(context) {
        return Ok(planned);
    }
    let (planned, basis) = host::record(|| Planned::new(context));
    let planned = Arc::new(planned?);
    if let Some(key) = Key::of(context) {
        PLANS.keep(key, Arc::clone(&planned), basis);
    }
    Ok(planned)
}

/// What [`plan`] would give, if that takes no look at the file system.
pub fn remembered_plan(context: &PlanContext) -> Option<Arc<Planned>> {
    let (planned, basis) = PLANS.find(&Key::of(context)?)?;
    (!*IS_CHECKED || is_confirmed(context, &planned, &basis)).then_some(planned)
}

/// # Panics
///
/// If a new plan differs, and no event says why.
fn is_confirmed(context: &PlanContext, planned: &Planned, basis: &Basis) -> bool {
    if host::unrecorded(|| Planned::new(context)).is_ok_and(|new| new == *planned) {
        return true;
    }
    std::thread::sleep(EVENT_DELAY);
    assert!(!basis.holds(), "a remembered plan is stale");
    false
}

pub(super) fn workspace(roots: &Roots, cwd: &Path, account: &Account) -> Result<Workspace> {
    if let Some(workspace) = remembered_workspace(roots, cwd) {
        return Ok(workspace);
    }
    let (workspace, basis) = host::record(|| roots.workspace(cwd, account));
    workspace
        .inspect(|found| WORKSPACES.keep((roots.clone(), cwd.to_owned()), found.clone(), basis))
}

/// The workspace of a call in `cwd`, if finding it takes no look at the file system.
pub fn remembered_workspace(roots: &Roots, cwd: &Path) -> Option<Workspace> {
    Some(WORKSPACES.find(&(roots.clone(), cwd.to_owned()))?.0)
}
