//! From a command that has ended to its result: giving back what the run held, and saying what it
//! ran into.

use std::sync::Arc;

use cordon_policy::planner::{DenialDetector, PlanContext};
use cordon_sandbox::channel::Exit;
use cordon_sandbox::plan::Limits;
use nix::sys::signal::Signal;

use super::running::Running;
use crate::api::{ByteSize, Denial, DenialKind, Run, State};
use crate::blocking::unblock;
use crate::net::Traffic;
use crate::sandbox::Ending;
use crate::workspace::caches::Destination;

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
    /// `stop` is why the supervisor has ended it, if it has.
    pub(super) async fn conclude(
        mut self,
        ending: &Ending,
        stop: Option<(State, Signal)>,
        mut outgrew_disk: bool,
    ) -> Outcome {
        let mut run = Run {
            duration_ms: self.began.elapsed().as_millis() as u64,
            usage: Some(ending.usage),
            ..self.status()
        };
        set_state(&mut run, ending, stop);
        if ending.left_processes && stop.is_none() {
            let advice = if self.run.job.is_some() && !self.run.context.takes_flags {
                "; to keep a server for later calls, start it by exec with `service: true`"
            } else {
                ""
            };
            run.notes.push(format!(
                "the command left processes running, and they were killed{advice}"
            ));
        }
        let plan = Arc::clone(&self.run.planned.plan);
        if plan.has_overlay() {
            // The kernel lets only one overlay at a time use a view.
            self.sandbox.destroy().await;
        }
        if let Some(disk) = &self.disk {
            // A quick run can end between two measurements.
            outgrew_disk = outgrew_disk || disk.is_outgrown().await;
        }
        run.denials = limit_denials(ending, outgrew_disk, &plan.limits, &self.run.context);

        if let Some(safeguards) = self.safeguards.take() {
            let setup_folder = self.sandbox.setup_folder.take();
            run.notes
                .splice(..0, unblock(|| safeguards.end(setup_folder)).await);
        }

        let detector = self.denial_detector();
        let api_trouble = self.egress.api_health().trouble();
        let traffic = self.egress.stop().await;
        traffic.show_in(&mut run);
        let limit = traffic.out_of_tokens.as_ref();
        // The refusal may have made it exit before cordon could end it.
        if limit.is_some() && run.state == State::Exited {
            set_state(&mut run, ending, Some((State::Killed, Signal::SIGTERM)));
        }
        let api_trouble = limit.map(|denial| denial.hint.clone()).or(api_trouble);

        let has_written_caches =
            self.layer.is_some() && matches!(self.spec.caches, Some((_, Destination::Layer)));
        if self.is_pooled {
            self.runner.pool.replace(
                self.sandbox,
                self.layer,
                self.spec,
                Arc::clone(&self.runner.builder),
            );
        } else {
            drop((self.sandbox, self.layer));
        }
        if has_written_caches {
            self.runner
                .bound_caches(self.run.context, self.began.elapsed())
                .await;
        }

        Outcome {
            run,
            exit: ending.exit,
            traffic,
            api_trouble,
            detector,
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
            "its view and its workspace's caches grew by more than {} while it ran; {how}",
            ByteSize(bytes)
        );
        denials.push(Denial::new(DenialKind::Limit, "disk", hint));
    }
    denials
}
