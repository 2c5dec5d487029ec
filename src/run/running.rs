//! A run that has its sandbox, from just before its command starts.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use cordon_policy::planner::{DenialDetector, Purpose};
use cordon_sandbox::channel::SignalTarget;
use cordon_sandbox::plan::{Command, Plan};
use nix::sys::signal::Signal;

use super::build::{IdleSandbox, SandboxSpec};
use super::disk::DiskLimit;
use super::pool::{WarmPool, WarmSandbox};
use super::runner::Runner;
use super::safeguards::Safeguards;
use super::spec::PlannedRun;
use crate::api::{Confinement, Context, Result, Run};
use crate::blocking::unblock;
use crate::net::{Egress, EgressSpec, Traffic};
use crate::sandbox::{Sandbox, StartError, StartOutcome};
use crate::workspace::caches::Layer;

/// Its guards are kept up, and its ways out are served.
pub struct Running {
    pub(super) runner: Arc<Runner>,
    /// Its context and its plan, among others.
    pub(super) run: EgressSpec,
    pub(super) spec: SandboxSpec,
    pub(super) sandbox: Sandbox,
    pub(super) safeguards: Option<Safeguards>,
    pub(super) egress: Egress,
    pub(super) layer: Option<Arc<Layer>>,
    pub(super) disk: Option<DiskLimit>,
    /// Whether a warm sandbox like it is built when it has ended.
    pub(super) is_pooled: bool,
    pub(super) began: Instant,
    was_warm: bool,
    notes: Vec<String>,
    /// The master side of the command's terminal, if it asked for one.
    pub terminal: Option<OwnedFd>,
}

/// An [`IdleSandbox`], with what has to be begun just before its command.
type Guarded = (IdleSandbox, Option<Safeguards>, Option<DiskLimit>);

impl Running {
    /// Also returns the command, for [`Self::start`].
    pub(super) async fn new(
        runner: &Arc<Runner>,
        run: PlannedRun,
        streams: &[BorrowedFd<'_>],
        began: Instant,
    ) -> Result<(Self, Command)> {
        let PlannedRun {
            run,
            command,
            shared_view,
            mut notes,
        } = run;
        runner.admit_limits(&run.context)?;
        let spec = SandboxSpec::new(&run.context, &run.planned, shared_view.is_some());
        let is_frequent = !matches!(run.context.purpose, Purpose::Helper | Purpose::HostTool)
            && run.uplink.is_none();
        let is_pooled = runner.outlasts_runs() && is_frequent && WarmPool::suits(&spec.plan);

        let mut warm = None;
        while is_pooled
            && warm.is_none()
            && let Some(candidate) = runner.pool.take(&spec).await
        {
            warm = guard_warm(&run, candidate).await?;
        }
        let was_warm = warm.is_some();
        let (idle, safeguards, disk) = match warm {
            Some(warm) => warm,
            None => guard_new(&run, runner.builder.build(&spec, shared_view, streams)).await?,
        };
        notes.extend(idle.notes);
        // Before the command, whose first act may be to connect.
        let egress = Egress::start(&run, idle.loopback).await;
        let this = Self {
            runner: Arc::clone(runner),
            egress: egress.cannot("serve the sandbox's network")?,
            run,
            spec,
            sandbox: idle.sandbox,
            safeguards,
            layer: idle.layer,
            disk,
            is_pooled,
            began,
            was_warm,
            notes,
            terminal: None,
        };
        Ok((this, command))
    }

    pub(super) async fn start(
        &mut self,
        mut command: Command,
        streams: [BorrowedFd<'_>; 3],
    ) -> Result<(), StartError> {
        loop {
            command = match self.sandbox.start(command, streams).await? {
                StartOutcome::Running(terminal) => {
                    self.terminal = terminal;
                    return Ok(());
                }
                StartOutcome::Unread(command) if self.was_warm => command,
                StartOutcome::Unread(_) => return Err(self.sandbox.cause_of_death().into()),
            };
            // A warm sandbox has died while it waited, so a new one takes its place.
            let (idle, safeguards, disk) =
                guard_new(&self.run, self.runner.builder.build(&self.spec, None, &[])).await?;
            let egress = Egress::start(&self.run, idle.loopback).await;
            self.egress = egress.cannot("serve the sandbox's network")?;
            self.safeguards = safeguards;
            self.sandbox = idle.sandbox;
            self.layer = idle.layer;
            self.disk = disk;
            self.was_warm = false;
        }
    }

    /// Its result so far.
    pub fn status(&self) -> Run {
        let sandbox = Confinement {
            profile: self.run.context.profile.name.clone(),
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
            notes: self.notes.clone(),
            ..Run::working_in(self.run.context.also.iter().map(|it| &*it.path))
        }
    }

    pub fn denial_detector(&self) -> DenialDetector {
        DenialDetector {
            context: Arc::clone(&self.run.context),
            planned: Arc::clone(&self.run.planned),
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

/// `None` if the host has changed since it was built.
async fn guard_warm(run: &EgressSpec, warm: WarmSandbox) -> Result<Option<Guarded>> {
    let (context, planned) = (Arc::clone(&run.context), Arc::clone(&run.planned));
    unblock(move || {
        let Some(idle) = warm.if_current(&planned.plan) else {
            return Ok(None);
        };
        guard(idle, Safeguards::begin(&context, &planned)?, &planned.plan).map(Some)
    })
    .await
}

async fn guard_new(
    run: &EgressSpec,
    build: impl Future<Output = Result<IdleSandbox>>,
) -> Result<Guarded> {
    let (context, planned) = (Arc::clone(&run.context), Arc::clone(&run.planned));
    let (safeguards, idle) = tokio::join!(
        unblock(move || Safeguards::begin(&context, &planned)),
        build
    );
    let (safeguards, idle) = (safeguards?, idle?);
    let plan = Arc::clone(&run.planned.plan);
    unblock(move || guard(idle, safeguards, &plan)).await
}

fn guard(
    mut idle: IdleSandbox,
    mut safeguards: Option<Safeguards>,
    plan: &Plan,
) -> Result<Guarded> {
    if let Some(safeguards) = &mut safeguards {
        safeguards.enter(&mut idle.sandbox)?;
    }
    let disk = DiskLimit::new(plan, &idle.written);
    Ok((idle, safeguards, disk))
}
