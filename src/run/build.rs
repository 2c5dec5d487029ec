//! From a plan to a confined sandbox that waits for its command. Warm ones and new ones are built
//! alike.

use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use cordon_policy::planner::{PlanContext, Planned};
use cordon_sandbox::plan::{Limits, Plan};
use parking_lot::Mutex;

use super::shared_view::SharedView;
use crate::api::{Code, Result};
use crate::blocking::unblock;
use crate::sandbox::{IdleKeeper, Launcher, Loopback, Sandbox, Unconfined};
use crate::workspace::caches::{CacheMounts, Destination, Layer, LayerSpec};

pub struct Builder {
    pub source: Source,
    /// Each lasts for as long as a run or a warm sandbox has it.
    layers: Mutex<Vec<Weak<Layer>>>,
}

/// Where a process gets its inits and keepers from.
pub enum Source {
    Launcher(Launcher),
    /// `cordon run` has cloned these before it started a thread, and needs no others.
    OwnChildren(Mutex<Option<Unconfined>>, Mutex<Option<Box<IdleKeeper>>>),
}

/// All that a sandbox is built from.
#[derive(Clone, PartialEq)]
pub struct SandboxSpec {
    pub plan: Arc<Plan>,
    /// A plan without caches is the same for any workspace.
    pub caches: Option<(LayerSpec, Destination)>,
}

/// A confined sandbox that waits for its command, with what it holds.
pub struct IdleSandbox {
    pub sandbox: Sandbox,
    pub loopback: Loopback,
    pub layer: Option<Arc<Layer>>,
    /// Where its writes to the caches land on the disk.
    pub written: Vec<PathBuf>,
    /// The caches' folders that it lacks, since they were empty.
    pub left_out: Vec<PathBuf>,
    pub notes: Vec<String>,
}

impl SandboxSpec {
    pub fn new(context: &PlanContext, planned: &Planned, is_view_shared: bool) -> Self {
        let destination = || match &context.view {
            _ if context.is_mcp_server => Destination::Nowhere,
            Some(view) => Destination::View {
                folder: view.folder.clone(),
                is_shared: is_view_shared,
            },
            None if planned.writes_workspace(context) => Destination::Layer,
            None => Destination::Nowhere,
        };
        Self {
            plan: Arc::clone(&planned.plan),
            caches: LayerSpec::of(context, &planned.plan).map(|layer| (layer, destination())),
        }
    }
}

impl Builder {
    pub fn new(source: Source) -> Self {
        Self {
            source,
            layers: Mutex::default(),
        }
    }

    /// Those of `streams` that are files can be opened again inside.
    pub async fn build(
        self: &Arc<Self>,
        spec: &SandboxSpec,
        view: Option<Arc<SharedView>>,
        streams: &[BorrowedFd<'_>],
    ) -> Result<IdleSandbox> {
        // First, so that init can start on what no plan affects.
        let init = self.next_init(&spec.plan.limits)?;
        let this = Arc::clone(self);
        let own = spec.clone();
        let (caches, of_view) = unblock(move || {
            let caches = own
                .caches
                .map(|(layer, destination)| this.mount_caches(layer, &own.plan, &destination));
            (caches.transpose(), view.map(|view| view.copies(&own.plan)))
        })
        .await;
        let mut notes = Vec::new();
        // A run can do without its caches.
        let caches =
            caches.inspect_err(|error| notes.push(format!("this run has no caches: {error}")));
        let (layer, mounts) = caches.unwrap_or_default().unzip();
        let CacheMounts {
            folders,
            mut shared,
            written,
            left_out,
            trouble,
        } = mounts.unwrap_or_default();
        shared.extend(of_view.transpose()?.into_iter().flatten());

        let (sandbox, loopback) = init.confine(&spec.plan, folders, shared, streams).await?;
        let trouble = trouble.as_ref().or(sandbox.enforced.cache_trouble.as_ref());
        notes.extend(trouble.map(|cause| format!("a cache lacks its earlier downloads: {cause}")));
        Ok(IdleSandbox {
            sandbox,
            loopback,
            layer,
            written,
            left_out,
            notes,
        })
    }

    fn mount_caches(
        &self,
        spec: LayerSpec,
        plan: &Plan,
        destination: &Destination,
    ) -> Result<(Arc<Layer>, CacheMounts)> {
        let held = Vec::from_iter(self.layers.lock().iter().filter_map(Weak::upgrade));
        let is_usable = |layer: &Arc<Layer>| layer.spec == spec && layer.refresh();
        let layer = match held.into_iter().rfind(is_usable) {
            Some(layer) => layer,
            None => {
                let layer = Arc::new(Layer::open(spec, || self.next_keeper())?);
                let mut layers = self.layers.lock();
                layers.retain(|other| other.strong_count() > 0);
                layers.push(Arc::downgrade(&layer));
                layer
            }
        };
        let mounts = layer.mounts_for(plan, destination)?;
        Ok((layer, mounts))
    }

    fn next_init(&self, limits: &Limits) -> Result<Unconfined> {
        match &self.source {
            Source::Launcher(launcher) => Unconfined::from_launcher(launcher, limits),
            Source::OwnChildren(init, _) => init
                .lock()
                .take()
                .ok_or_else(|| Code::Internal.because("this process has no further sandbox")),
        }
    }

    pub(super) fn next_keeper(&self) -> Result<IdleKeeper> {
        match &self.source {
            Source::Launcher(launcher) => IdleKeeper::from_launcher(launcher),
            Source::OwnChildren(_, keeper) => keeper
                .lock()
                .take()
                .map(|keeper| *keeper)
                .ok_or_else(|| Code::Unavailable.because("no keeper could be started")),
        }
    }
}
