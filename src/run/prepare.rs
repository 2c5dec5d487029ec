//! Gets a planned run its sandbox and all else that it needs, and starts its command.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Once};
use std::time::Instant;

use cordon_sandbox::Cgroups;
use cordon_sandbox::channel::SignalTarget;
use cordon_sandbox::plan::Command;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use parking_lot::Mutex;

use super::build::{Blueprint, Built, SandboxSource};
use super::disk::DiskLimit;
use super::pool::WarmPool;
use super::safeguards::Safeguards;
use super::spec::{PlannedRun, SharedMount};
use crate::api::{Code, Confinement, Context, Result, Run};
use crate::caches::CacheLease;
use crate::net::{Egress, EgressSpec, Traffic};
use crate::planner::{DenialDetector, PlanContext, Planned, Purpose};
use crate::sandbox::{Launcher, Sandbox, SharedOverlays, StartError, StartOutcome, Unconfined};

/// Gives one process its sandboxes.
pub struct Runner {
    source: Arc<SandboxSource>,
    pub pool: WarmPool,
    /// The reason, if there are none.
    pub cgroups: cordon_sandbox::Result<Cgroups>,
}

/// What a run holds besides its sandbox, and gives back when it ends.
pub(super) struct RunResources {
    pub runner: Arc<Runner>,
    pub context: Arc<PlanContext>,
    pub planned: Arc<Planned>,
    pub safeguards: Option<Safeguards>,
    /// For the warm sandbox that is built when the run has ended, if it is to have one.
    pub next_warm: Option<Blueprint>,
    pub notes: Vec<String>,
}

/// A sandbox that waits for its command.
pub(super) struct Prepared {
    pub resources: RunResources,
    pub built: Built,
    is_warm: bool,
    command: Option<Command>,
    egress_spec: EgressSpec,
    egress: Option<Egress>,
}

/// A command in its sandbox, with its ways out being served.
pub struct Running {
    pub(super) resources: RunResources,
    pub(super) sandbox: Sandbox,
    pub(super) egress: Egress,
    pub(super) lease: Option<CacheLease>,
    pub(super) disk: Option<DiskLimit>,
    /// Whether its caller could have asked for a service.
    pub(super) is_clients: bool,
    pub(super) began: Instant,
    /// The master side of the command's terminal, if it asked for one.
    pub terminal: Option<OwnedFd>,
}

impl Runner {
    /// For a process that runs any number of sandboxes. It starts a launcher.
    pub fn with_launcher(cgroups: cordon_sandbox::Result<Cgroups>) -> Result<Arc<Self>> {
        let launcher = Launcher::start(cgroups.clone().ok())?;
        Ok(Self::new(SandboxSource::Launcher(launcher), cgroups))
    }

    /// For a process that runs one. It must not have started a thread or read a secret yet.
    pub fn for_one_run() -> Result<Arc<Self>> {
        let cgroups = Cgroups::discover();
        let init = Unconfined::as_child(cgroups.as_ref().ok())?;
        // For the run's connections. Init has been cloned, so the command keeps the old limit.
        let _ = getrlimit(Resource::RLIMIT_NOFILE)
            .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
        // What an earlier `cordon run` left when it was killed.
        cgroups.iter().for_each(Cgroups::sweep);
        Ok(Self::new(
            SandboxSource::OwnChild(Mutex::new(Some(init))),
            cgroups,
        ))
    }

    /// One that has no sandbox to give.
    #[cfg(test)]
    pub fn exhausted() -> Arc<Self> {
        Self::new(
            SandboxSource::OwnChild(Mutex::new(None)),
            Err(cordon_sandbox::Error::went_away("none is needed")),
        )
    }

    fn new(source: SandboxSource, cgroups: cordon_sandbox::Result<Cgroups>) -> Arc<Self> {
        Arc::new(Self {
            source: Arc::new(source),
            pool: WarmPool::default(),
            cgroups,
        })
    }

    /// Whether the process goes on after a run, so that work can be left to finish behind the
    /// result.
    pub(super) fn outlasts_runs(&self) -> bool {
        matches!(*self.source, SandboxSource::Launcher(_))
    }

    /// Takes a used sandbox down, and builds another like it.
    pub(super) fn warm_up(&self, used: Sandbox, blueprint: Blueprint) {
        self.pool.replace(used, blueprint, Arc::clone(&self.source));
    }

    /// Returns once every sandbox has ended and every cgroup is removed.
    pub async fn stop(&self) {
        self.pool.clear();
        if let SandboxSource::Launcher(launcher) = &*self.source {
            launcher.stop().await;
        }
    }

    /// Without a cgroup, only a run that asked for no limit may go on.
    fn admit_limits(&self, context: &PlanContext) -> Result<()> {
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

    pub(super) async fn prepare(
        self: &Arc<Self>,
        run: PlannedRun,
        streams: &[BorrowedFd<'_>],
    ) -> Result<Prepared> {
        let PlannedRun {
            context,
            planned,
            command,
            egress,
            shared_view,
            notes,
        } = run;
        self.admit_limits(&context)?;
        let blueprint = Blueprint::new(&context, &planned.plan);
        let is_frequent = !matches!(context.purpose, Purpose::Helper | Purpose::HostTool)
            && egress.uplink.is_none();
        let is_pooled = self.outlasts_runs() && is_frequent && WarmPool::suits(&planned.plan);

        let build = async {
            if is_pooled && let Some(warm) = self.pool.take(&blueprint).await {
                return Result::<_>::Ok((warm, true));
            }
            let shared = match &shared_view {
                Some(view) => self.copy_mounts(view, &context).await?,
                None => Vec::new(),
            };
            Ok((blueprint.build(&self.source, shared, streams).await?, false))
        };
        let (safeguards, built) = tokio::join!(Safeguards::begin(&context, &planned), build);
        let (safeguards, (built, is_warm)) = (safeguards?, built?);
        let next_warm = is_pooled.then_some(blueprint);
        let resources = RunResources {
            runner: Arc::clone(self),
            context,
            planned,
            safeguards,
            next_warm,
            notes,
        };
        Ok(Prepared {
            resources,
            built,
            is_warm,
            command: Some(command),
            egress_spec: egress,
            egress: None,
        })
    }

    async fn copy_mounts(
        &self,
        view: &SharedMount,
        context: &PlanContext,
    ) -> Result<Vec<(PathBuf, OwnedFd)>> {
        let mount = || async {
            let keeper = self.source.next_init(&context.profile.limits.for_plan())?;
            let overlays = context.view.iter().flat_map(|view| view.overlays.clone());
            SharedOverlays::mount(keeper, overlays.collect()).await
        };
        view.get_or_try_init(mount).await?.copies().await
    }
}

impl Prepared {
    /// Returns the master side of the command's terminal, if it asked for one.
    pub async fn start(
        &mut self,
        streams: [BorrowedFd<'_>; 3],
    ) -> Result<Option<OwnedFd>, StartError> {
        let mut command = self
            .command
            .take()
            .ok_or_else(|| Code::Internal.because("a sandbox was started twice"))?;
        loop {
            if let Some(safeguards) = &mut self.resources.safeguards {
                safeguards.enter(&mut self.built.sandbox).await?;
            }
            // Before the command, whose first act may be to connect.
            if let Some(loopback) = self.built.loopback.take() {
                let egress = Egress::start(&self.egress_spec, loopback).await;
                self.egress = Some(egress.cannot("serve the sandbox's network")?);
            }
            match (
                self.built.sandbox.start(command, streams).await?,
                &self.resources.next_warm,
            ) {
                (StartOutcome::Running(terminal), _) => return Ok(terminal),
                // A warm sandbox has died while it waited, so a new one takes its place.
                (StartOutcome::Unread(unread), Some(blueprint)) if self.is_warm => {
                    command = unread;
                    self.built = blueprint
                        .build(&self.resources.runner.source, Vec::new(), &[])
                        .await?;
                    self.is_warm = false;
                }
                (StartOutcome::Unread(_), _) => {
                    return Err(self.built.sandbox.cause_of_death().into());
                }
            }
        }
    }

    /// `None` if its command has certainly not been sent.
    pub fn into_running(self, began: Instant, terminal: Option<OwnedFd>) -> Option<Running> {
        let Self {
            mut resources,
            built,
            egress_spec,
            egress,
            ..
        } = self;
        resources.notes.extend(built.notes);
        Some(Running {
            is_clients: egress_spec.job.is_some() && !resources.context.takes_flags,
            resources,
            sandbox: built.sandbox,
            egress: egress?,
            lease: built.lease,
            disk: built.disk,
            began,
            terminal,
        })
    }
}

impl Running {
    /// Its result so far.
    pub fn status(&self) -> Run {
        let sandbox = Confinement {
            profile: self.resources.context.profile.name.clone(),
            enforced: self
                .sandbox
                .enforced
                .layers
                .iter()
                .copied()
                .map(Into::into)
                .collect(),
            landlock_abi: self.sandbox.enforced.landlock_abi,
        };
        Run {
            sandbox,
            notes: self.resources.notes.clone(),
            ..Run::default()
        }
    }

    pub fn denial_detector(&self) -> DenialDetector {
        DenialDetector {
            context: Arc::clone(&self.resources.context),
            planned: Arc::clone(&self.resources.planned),
        }
    }

    pub fn traffic(&self) -> Traffic {
        self.egress.traffic()
    }

    /// Sends `signal` to every process.
    pub fn signal_all(&self, signal: Signal) {
        self.sandbox.signal(signal, SignalTarget::Everyone);
    }
}
