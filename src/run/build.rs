//! From a plan to a confined sandbox that waits for its command. Warm ones and new ones are built
//! alike.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use cordon_sandbox::plan::{CacheLayers, Limits, Plan};
use parking_lot::Mutex;

use super::disk::DiskLimit;
use crate::api::{Code, Result};
use crate::blocking::unblock;
use crate::caches::{CacheLease, Caches};
use crate::planner::PlanContext;
use crate::sandbox::{Launcher, Loopback, Sandbox, Unconfined};

/// Where a process gets its sandboxes from.
pub enum SandboxSource {
    Launcher(Launcher),
    /// `cordon run` has cloned one init before it started a thread, and needs no other.
    OwnChild(Mutex<Option<Unconfined>>),
}

/// All that a sandbox is built from.
#[derive(Clone, PartialEq)]
pub struct Blueprint {
    pub plan: Arc<Plan>,
    /// Whose caches it gets. A plan without caches is the same for any workspace.
    cache_owner: Option<CacheOwner>,
}

#[derive(Clone, PartialEq)]
struct CacheOwner {
    state_folder: PathBuf,
    workspace: PathBuf,
    view: Option<PathBuf>,
}

pub struct Built {
    pub sandbox: Sandbox,
    /// Taken when its network is served.
    pub loopback: Option<Loopback>,
    pub lease: Option<CacheLease>,
    pub disk: Option<DiskLimit>,
    pub notes: Vec<String>,
}

impl SandboxSource {
    pub fn next_init(&self, limits: &Limits) -> Result<Unconfined> {
        match self {
            Self::Launcher(launcher) => Unconfined::from_launcher(launcher, limits),
            Self::OwnChild(child) => child
                .lock()
                .take()
                .ok_or_else(|| Code::Internal.because("this process has no further sandbox")),
        }
    }
}

impl Blueprint {
    pub fn new(context: &PlanContext, plan: &Arc<Plan>) -> Self {
        let cache_owner = plan.caches().next().map(|_| CacheOwner {
            state_folder: context.account().state_folder.clone(),
            workspace: context.workspace.path.clone(),
            view: context.view.as_ref().map(|view| view.folder.clone()),
        });
        Self {
            plan: Arc::clone(plan),
            cache_owner,
        }
    }

    /// `shared` are overlays of the plan's that are mounted already. Those of `streams` that are
    /// files can be opened again inside.
    pub async fn build(
        &self,
        source: &SandboxSource,
        shared: Vec<(PathBuf, OwnedFd)>,
        streams: &[BorrowedFd<'_>],
    ) -> Result<Built> {
        // First, so that init can start on what no plan affects.
        let init = source.next_init(&self.plan.limits)?;
        let this = self.clone();
        let (lease, layers, disk, mut notes) = unblock(move || {
            let mut notes = Vec::new();
            let (lease, layers) = this.lease_caches(&mut notes).unzip();
            let layers = layers.unwrap_or_default();
            let disk = DiskLimit::new(&this.plan, &layers);
            (lease, layers, disk, notes)
        })
        .await;
        let (sandbox, loopback) = init.confine(&self.plan, layers, shared, streams).await?;
        notes.extend(
            sandbox
                .enforced
                .cache_trouble
                .iter()
                .map(|cause| format!("a cache lacks its earlier downloads: {cause}")),
        );
        Ok(Built {
            sandbox,
            loopback: Some(loopback),
            lease,
            disk,
            notes,
        })
    }

    /// A run can do without its caches, so a failure is only a note.
    fn lease_caches(&self, notes: &mut Vec<String>) -> Option<(CacheLease, CacheLayers)> {
        let CacheOwner {
            state_folder,
            workspace,
            view,
        } = self.cache_owner.as_ref()?;
        let lease = || {
            let mut lease = Caches::new(state_folder).lease(workspace, view.as_deref())?;
            let layers = lease.layers(self.plan.caches())?;
            io::Result::Ok((lease, layers))
        };
        let note = |error: &io::Error| {
            notes.push(format!(
                "this run has no caches, as {} can't be used: {error}",
                state_folder.display()
            ))
        };
        lease().inspect_err(note).ok()
    }
}
