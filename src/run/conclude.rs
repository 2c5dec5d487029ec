//! From a command that has ended to its result: giving back what the run held, and saying what it
//! ran into.

use std::sync::Arc;
use std::time::Duration;

use cordon_sandbox::channel::Exit;
use cordon_sandbox::plan::Limits;
use nix::sys::signal::Signal;

use super::prepare::{RunResources, Running};
use crate::api::{ByteSize, Denial, DenialKind, Run, State};
use crate::blocking::{sleep_for, unblock};
use crate::caches::CacheLease;
use crate::net::Traffic;
use crate::planner::{DenialDetector, PlanContext};
use crate::sandbox::Ending;
use crate::store::{Bound, Claim};

/// How long a caller who wants the run over waits for its downloads to be kept. That then goes on
/// without them.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(1);

/// How a run went, but for its output.
pub struct Outcome {
    pub run: Run,
    pub exit: Exit,
    pub traffic: Traffic,
    /// What went wrong with an agent's last request to its API.
    pub api_trouble: Option<String>,
    detector: DenialDetector,
}

impl Outcome {
    /// Adds the denials that show only in the command's output.
    pub fn read_errors(&mut self, errors: &str) {
        // Servers often log to standard output.
        let wanted = self
            .traffic
            .wanted_ports(&[errors, &self.run.stdout].join("\n"));
        self.run.add_denials(wanted);
        self.run.add_denials(self.detector.denials(errors));
    }
}

impl Running {
    /// `stop` is why the supervisor has ended it, if it has. `stop_requested` returns when the
    /// caller wants it over.
    pub(super) async fn conclude(
        mut self,
        ending: &Ending,
        stop: Option<(State, Signal)>,
        mut outgrew_disk: bool,
        stop_requested: impl Future<Output = ()>,
    ) -> Outcome {
        let mut run = Run {
            duration_ms: self.began.elapsed().as_millis() as u64,
            usage: Some(ending.usage),
            ..self.status()
        };
        set_state(&mut run, ending, stop);
        if ending.left_processes && stop.is_none() {
            let advice = if self.is_clients {
                "; to keep a server for later calls, start it by exec with `service: true`"
            } else {
                ""
            };
            run.notes.push(format!(
                "the command left processes running, and they were killed{advice}"
            ));
        }
        let plan = Arc::clone(&self.resources.planned.plan);
        if plan.has_overlay() {
            // The kernel lets only one overlay at a time use a view.
            self.sandbox.destroy().await;
        }
        if let Some(disk) = &self.disk {
            // A quick run can end between two measurements.
            outgrew_disk = outgrew_disk || disk.is_outgrown().await;
        }
        run.denials = limit_denials(ending, outgrew_disk, &plan.limits, &self.resources.context);

        let safeguards = self.resources.safeguards.take();
        let lease = self.lease.take();
        let setup_folder = self.sandbox.setup_folder.take();
        if safeguards.is_some() || lease.is_some() {
            let (notes, written) = unblock(|| {
                (
                    safeguards.map(|safeguards| safeguards.end(setup_folder)),
                    lease.and_then(CacheLease::end),
                )
            })
            .await;
            run.notes.splice(..0, notes.into_iter().flatten());
            if let Some(lease) = written {
                run.notes.extend(
                    self.keep_downloads(lease, outgrew_disk, stop_requested)
                        .await,
                );
            }
        }

        let detector = self.denial_detector();
        let api_trouble = self.egress.api_health().trouble();
        let traffic = self.egress.stop().await;
        traffic.show_in(&mut run);

        let resources = self.resources;
        if let Some(blueprint) = resources.next_warm {
            resources.runner.warm_up(self.sandbox, blueprint);
        }

        Outcome {
            run,
            exit: ending.exit,
            traffic,
            api_trouble,
            detector,
        }
    }

    /// Before the result is out, so that the caller's next run has them. Returns a note if they may
    /// be lost.
    async fn keep_downloads(
        &self,
        lease: CacheLease,
        is_too_much: bool,
        stop_requested: impl Future<Output = ()>,
    ) -> Option<String> {
        let RunResources {
            runner,
            context,
            planned,
            ..
        } = &self.resources;
        // A run that can't write its workspace must not reach later runs through a cache either.
        let limit = (planned.writes_workspace(context) && !is_too_much)
            .then(|| Claim::new(Bound::CacheBytes, &context.settings.config));
        // Warm sandboxes pin the layers, which could then not be merged. And an upper layer must
        // not move while mounted.
        runner.pool.clear();
        self.sandbox.destroy().await;
        let give_up = async {
            stop_requested.await;
            sleep_for(runner.outlasts_runs().then_some(SETTLE_TIMEOUT)).await;
        };
        tokio::select! {
            biased;
            kept = unblock(move || lease.settle(limit.as_ref())) => {
                kept.err().map(|error| format!("what it wrote to the caches may not be kept: {error}"))
            }
            () = give_up => Some("what it wrote to the caches is still being stored".into()),
        }
    }
}

fn set_state(run: &mut Run, ending: &Ending, stop: Option<(State, Signal)>) {
    run.state = match ending.exit {
        Exit::Code(code) => {
            run.exit_code = Some(code);
            State::Exited
        }
        Exit::Signal(number) => {
            run.signal = Some(
                Signal::try_from(number)
                    .map_or_else(|_| format!("SIG{number}"), |signal| signal.to_string()),
            );
            State::Killed
        }
    };
    match stop {
        Some((state, signal)) => {
            run.state = state;
            // It has caught the signal, and exited by itself.
            if state == State::Killed && run.signal.is_none() {
                run.signal = Some(signal.to_string());
            }
        }
        None if ending.hit_memory_limit && ending.exit != Exit::Code(0) => {
            run.state = State::OutOfMemory
        }
        None if ending.abrupt => run
            .notes
            .push("the whole sandbox was killed from outside".to_owned()),
        None => {}
    }
}

fn limit_denials(
    ending: &Ending,
    outgrew_disk: bool,
    limits: &Limits,
    context: &PlanContext,
) -> Vec<Denial> {
    let profile = &context.profile.name;
    let how = |key: &str, value: String| {
        format!("the operator can set `{key} = {value}` under [limits] in the profile {profile}")
    };
    let twice = |bytes: u64| ByteSize(bytes.saturating_mul(2));
    let mut denials = Vec::new();
    if ending.hit_memory_limit {
        let more = twice(limits.memory_bytes);
        let how = how("memory", format!("\"{more}\""));
        let hint = format!(
            "a process was killed at the limit of {}; {how}{}",
            ByteSize(limits.memory_bytes),
            context.or_pass(format_args!("--memory {more}"))
        );
        denials.push(Denial::new(DenialKind::Limit, "memory", hint));
    }
    if ending.hit_process_limit {
        let more = limits.pids * 2;
        let how = how("pids", more.to_string());
        let hint = format!(
            "a fork was refused at the limit of {} processes and threads; {how}{}",
            limits.pids,
            context.or_pass(format_args!("--pids {more}"))
        );
        denials.push(Denial::new(DenialKind::Limit, "pids", hint));
    }
    if let Some(bytes) = limits.disk_bytes.filter(|_| outgrew_disk) {
        let how = how("disk", format!("\"{}\"", twice(bytes)));
        let hint = format!(
            "the run added more than {} to its view and caches; {how}",
            ByteSize(bytes)
        );
        denials.push(Denial::new(DenialKind::Limit, "disk", hint));
    }
    denials
}
