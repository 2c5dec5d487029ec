//! One command in one sandbox, with its way out to the network. Jobs and `cordon run` are both this.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::outfit::Outfit;
use crate::broker::disk::DiskLimit;
use crate::broker::watch::Safeguards;
use crate::egress::{Egress, Port};
use crate::plan::{Command, Limits, Program};
use crate::policy::Profile;
use crate::sandbox::{Cgroups, Change, Ending, Exit, Launched, Loopback, Sandbox, StartError, Unconfined, Whom};
use crate::store::{CacheLease, Claim};
use crate::wire::{ByteSize, Code, Confinement, Context, Denial, DenialKind, Result, Run, State};

/// How long processes get between TERM and KILL.
const GRACE: Duration = Duration::from_secs(2);
/// How long init gets to do the killing, which lets it report the usage.
const LAST_WORDS: Duration = Duration::from_millis(200);

pub struct Execution {
    pub sandbox: Sandbox,
    pub egress: Egress,
    safeguards: Safeguards,
    disk: Option<DiskLimit>,
    /// Whether the run has been found past `disk`.
    outgrown: AtomicBool,
    lease: Option<CacheLease>,
    cache_limit: Option<Claim>,
    notes: Vec<String>,
    /// The ports that were in use from the start. They matter only to a run that fails.
    obstacles: Vec<Denial>,
    profile: String,
    limits: Limits,
    started: Instant,
}

/// Without a cgroup, only a run that asked for no limit may go on.
pub fn admit_limits(cgroups: &Result<Cgroups>, profile: &Profile, required: bool) -> Result<()> {
    let Err(reason) = cgroups else { return Ok(()) };
    let demand = match profile.limits.needing_cgroup() {
        Some(limit) => format!("the {limit} limit"),
        None if required => "--require-limits".to_owned(),
        None => {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| tracing::warn!("memory and CPU are not limited, for want of a cgroup: {reason}"));
            return Ok(());
        }
    };
    let error = Code::Unavailable.because(format_args!("{demand} needs a cgroup, and there is none: {reason}"));
    Err(error.fix("run cordon in a systemd user session or in a unit with Delegate=yes, or drop the limit"))
}

impl Execution {
    pub async fn prepare(init: Unconfined, outfit: Outfit<'_>) -> Result<Self> {
        Self::new(init.confine(&outfit.planned.plan).await?, outfit)
    }

    /// For a sandbox that this process has launched. Also returns the master side of the command's terminal.
    pub async fn of_child(launched: Launched, outfit: Outfit<'_>) -> Result<(Self, Option<OwnedFd>), StartError> {
        let execution = Self { started: launched.ordered, ..Self::new(launched.adopt(&outfit.planned.plan)?, outfit)? };
        let terminal = execution.sandbox.started().await?;
        Ok((execution, terminal))
    }

    pub(super) fn new((sandbox, loopback): (Sandbox, Loopback), outfit: Outfit<'_>) -> Result<Self> {
        let Outfit { planned, profile, uplink, remotes, ports, lease, cache_limit, safeguards, disk, mut notes } =
            outfit;
        notes.extend(sandbox.cache_trouble.iter().map(|cause| format!("a cache lacks its earlier downloads: {cause}")));
        Ok(Self {
            sandbox,
            obstacles: ports.iter().filter_map(Port::obstacle).collect(),
            egress: Egress::start(loopback, profile, uplink, remotes, ports).cannot("start the proxy")?,
            safeguards,
            disk,
            outgrown: AtomicBool::new(false),
            lease,
            cache_limit,
            notes,
            profile: profile.name.clone(),
            limits: planned.plan.limits,
            started: Instant::now(),
        })
    }

    pub async fn start(&self, program: Program, streams: [BorrowedFd<'_>; 3]) -> Result<(), StartError> {
        self.sandbox.start(Command::Program(program), streams).await
    }

    /// Safe to cancel.
    pub async fn ended(&self) -> Ending {
        loop {
            if let Change::Ended(ending) = self.sandbox.changed().await {
                return ending;
            }
        }
    }

    /// Returns when the run has outgrown the profile's `disk`, and so must be ended.
    pub async fn outgrows_disk(&self) {
        match &self.disk {
            Some(disk) => disk.outgrown().await,
            None => std::future::pending().await,
        }
        self.outgrown.store(true, Ordering::Relaxed);
    }

    /// Sends `signal` to every process, and after the grace period KILL.
    pub async fn stop(&self, signal: Signal) -> Ending {
        for (signal, patience) in [(signal, GRACE), (Signal::SIGKILL, LAST_WORDS)] {
            self.sandbox.signal(signal, Whom::Everyone);
            // A stopped process would not act on it.
            self.sandbox.signal(Signal::SIGCONT, Whom::Everyone);
            if let Ok(ending) = tokio::time::timeout(patience, self.ended()).await {
                return ending;
            }
        }
        self.sandbox.kill();
        self.ended().await
    }

    pub fn confinement(&self) -> Confinement {
        Confinement {
            profile: self.profile.clone(),
            enforced: self.sandbox.layers(),
            landlock_abi: self.sandbox.landlock_abi,
        }
    }

    /// The result but for its output, and the empty sandbox. `stopped_as` is the state if the supervisor ended the command.
    pub async fn conclude(mut self, ending: &Ending, stopped_as: Option<State>) -> (Run, Sandbox) {
        let mut run = Run {
            duration_ms: self.started.elapsed().as_millis() as u64,
            usage: Some(ending.usage),
            sandbox: self.confinement(),
            denials: self.limit_denials(ending).collect(),
            ..Run::default()
        };
        self.keep_downloads(|| ()).await;
        if *self.outgrown.get_mut() {
            run.denials.extend(self.disk.map(|disk| disk.denial(&self.profile)));
        }
        let safeguards = self.safeguards;
        run.notes = tokio::task::spawn_blocking(|| safeguards.end()).await.unwrap_or_else(|_| {
            vec!["cordon hit a bug, and can't say whether the run changed files that the host obeys".into()]
        });
        run.notes.extend(self.notes);
        self.egress.stop().await.show_in(&mut run);
        run.denials.retain(|denial| ending.exit != Exit::Code(0) || !self.obstacles.contains(denial));
        let own_end = match ending.exit {
            Exit::Code(code) => {
                run.exit_code = Some(code);
                State::Exited
            }
            Exit::Signal(number) => {
                run.signal =
                    Some(Signal::try_from(number).map_or_else(|_| format!("SIG{number}"), |signal| signal.to_string()));
                State::Killed
            }
        };
        let out_of_memory = ending.hit_memory_limit && ending.exit != Exit::Code(0);
        run.state = stopped_as.unwrap_or(if out_of_memory { State::OutOfMemory } else { own_end });
        if ending.abrupt && run.state == State::Killed && stopped_as.is_none() {
            run.notes.push("the whole sandbox was killed from outside".to_owned());
        }
        (run, self.sandbox)
    }

    /// Before the result is out, so that the caller's next run has them.
    /// `make_way` is called first if there are any.
    pub(super) async fn keep_downloads(&mut self, make_way: impl FnOnce()) {
        let Some(lease) = self.lease.take() else { return };
        // A quick run can end between two measurements.
        if let Some(disk) = &self.disk
            && (*self.outgrown.get_mut() || disk.is_outgrown().await)
        {
            *self.outgrown.get_mut() = true;
            self.cache_limit = None;
        }
        let Some(lease) = lease.end() else { return };
        let limit = self.cache_limit.take();
        make_way();
        self.sandbox.destroy().await;
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || lease.settle(limit.as_ref())).await {
            self.notes.push(format!("what it wrote to the caches may not be kept: {error}"));
        }
    }

    fn limit_denials(&self, ending: &Ending) -> impl Iterator<Item = Denial> {
        let Limits { memory_bytes, pids, .. } = self.limits;
        let limits = [
            (
                ending.hit_memory_limit,
                "memory",
                format!("a process was killed at the limit of {}", ByteSize(memory_bytes)),
                format!("\"{}\"", ByteSize(memory_bytes.saturating_mul(2))),
            ),
            (
                ending.hit_process_limit,
                "pids",
                format!("a fork was refused at the limit of {pids} processes and threads"),
                (pids * 2).to_string(),
            ),
        ];
        limits.into_iter().filter(|(hit, ..)| *hit).map(|(_, limit, what, more)| Denial {
            kind: DenialKind::Limit,
            target: limit.to_owned(),
            hint: format!("{what}; the operator can set `{limit} = {more}` under [limits] in the profile {}, or pass --{limit} {}", self.profile, more.trim_matches('"')),
        })
    }
}
