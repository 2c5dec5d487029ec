//! Gives one process its sandboxes, new or warm.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Once};
use std::time::Duration;

use cordon_policy::planner::{PlanContext, Purpose, ViewLayers};
use cordon_sandbox::plan::{self, Overlay};
use cordon_sandbox::{Cgroups, Holding};
use parking_lot::Mutex;

use super::build::{Builder, Source};
use super::pool::WarmPool;
use super::shared_view::SharedView;
use crate::api::text::listed;
use crate::api::{Code, Result};
use crate::sandbox::{IdleKeeper, Launcher, Unconfined, raise_open_files};

pub struct Runner {
    pub(super) builder: Arc<Builder>,
    pub pool: WarmPool,
    /// The reason, if there are none.
    pub cgroups: cordon_sandbox::Result<Cgroups>,
    /// The workspaces whose caches are about to be measured, each with the time that its runs took.
    pub(super) unmeasured: Mutex<HashMap<PathBuf, Duration>>,
}

impl Runner {
    /// For a process that runs any number of sandboxes. It starts a launcher.
    pub fn with_launcher(cgroups: cordon_sandbox::Result<Cgroups>) -> Result<Arc<Self>> {
        let launcher = Launcher::start(cgroups.clone().ok())?;
        Ok(Self::new(Source::Launcher(launcher), cgroups))
    }

    /// For a process that runs one. It must not have started a thread or read a secret yet.
    pub fn for_one_run() -> Result<Arc<Self>> {
        let cgroups = Cgroups::discover();
        let init = Unconfined::as_child(cgroups.as_ref().ok())?;
        let keeper = IdleKeeper::as_child().ok().map(Box::new);
        // For the run's connections. Init has been cloned, so the command keeps the old limit.
        let _ = raise_open_files();
        // What an earlier `cordon run` left when it was killed.
        cgroups.iter().for_each(Cgroups::sweep);
        Ok(Self::new(
            Source::OwnChildren(Some(init).into(), keeper.into()),
            cgroups,
        ))
    }

    /// One that has no sandbox to give.
    #[cfg(test)]
    pub fn exhausted() -> Arc<Self> {
        Self::new(
            Source::OwnChildren(None.into(), None.into()),
            Err(cordon_sandbox::Error::went_away("none is needed")),
        )
    }

    fn new(source: Source, cgroups: cordon_sandbox::Result<Cgroups>) -> Arc<Self> {
        Arc::new(Self {
            builder: Arc::new(Builder::new(source)),
            pool: WarmPool::default(),
            cgroups,
            unmeasured: Mutex::default(),
        })
    }

    /// One that runs any number of sandboxes, also in a process that was to run only one.
    pub fn for_many(self: &Arc<Self>) -> Result<Arc<Self>> {
        match self.outlasts_runs() {
            true => Ok(Arc::clone(self)),
            false => Self::with_launcher(self.cgroups.clone()),
        }
    }

    /// A read-only overlay of `lower`, attached nowhere. It blocks.
    pub fn lay(&self, lower: Vec<plan::Source>) -> Result<OwnedFd> {
        let overlay = Holding::New(Overlay { lower, upper: None });
        let owned = self
            .builder
            .next_keeper()?
            .hold(vec![(String::new(), overlay)], None)?;
        let tree = owned.keeper.copies()?.remove("");
        tree.ok_or_else(|| Code::Unavailable.because(listed(&owned.keeper.failures)))
    }

    /// It blocks.
    pub fn share_view(&self, view: &ViewLayers) -> Result<SharedView> {
        SharedView::mount(self.builder.next_keeper()?, &view.overlays)
    }

    /// Whether the process goes on after a run, so that work can be left to finish behind the
    /// result.
    pub(super) fn outlasts_runs(&self) -> bool {
        matches!(self.builder.source, Source::Launcher(_))
    }

    /// Returns once every sandbox has ended and every cgroup is removed.
    pub async fn stop(&self) {
        self.pool.clear();
        if let Source::Launcher(launcher) = &self.builder.source {
            launcher.stop().await;
        }
    }

    /// Without a cgroup, only a run that asked for no limit may go on.
    pub(super) fn admit_limits(&self, context: &PlanContext) -> Result<()> {
        let Err(reason) = &self.cgroups else {
            return Ok(());
        };
        let demand = match context.profile.limits.needing_cgroup() {
            // `status` and `doctor` need their helpers to say that this is what is wrong.
            _ if context.purpose == Purpose::Helper => return Ok(()),
            Some(limit) => format!("the {limit} limit"),
            None if context.settings.require_limits => "--require-limits".to_owned(),
            None => {
                static WARNED: Once = Once::new();
                WARNED.call_once(|| {
                    tracing::warn!("memory and CPU are not limited, for want of a cgroup: {reason}")
                });
                return Ok(());
            }
        };
        let error = Code::Unavailable.because(format_args!(
            "{demand} needs a cgroup, and there is none: {reason}"
        ));
        Err(error.fix(
            "run cordon in a systemd user session or in a unit with Delegate=yes, or drop the \
             limit",
        ))
    }
}
