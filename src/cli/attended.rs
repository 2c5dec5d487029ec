//! A run that the operator attends at a shell: `cordon run`, an interactive agent, or a login.
//!
//! A command is a job, and audited, only under review or with checkpoints. An agent always is.
//! Its output is never stored.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cordon_policy::config::Settings;
use cordon_policy::planner;
use cordon_sandbox::channel::Exit;
use futures_util::FutureExt;
use serde_json::json;
use tokio::sync::mpsc;

use super::operator::Operator;
use super::output::print;
use super::terminal::Watch;
use super::{small_runtime, terminal};
use crate::api::{Code, Confinement, JobId, Result, Run, Span};
use crate::review::ViewChoice;
use crate::run::{Failure, Outcome, RunSpec, Runner, Running, Supervisor};
use crate::sandbox::StartError;
use crate::server::Role;
use crate::tools::{AgentPart, add_job};

pub struct Attended {
    /// It has cloned this run's init.
    pub runner: Arc<Runner>,
    pub spec: RunSpec,
    pub watch: Watch,
    pub timeout: Option<Span>,
}

/// What makes an attended run a job.
pub struct AsJob {
    /// What the audit log calls the command.
    pub name: &'static str,
    pub summary: String,
    pub viewing: Viewing,
    pub agent: Option<AgentPart>,
}

pub enum Viewing {
    Chosen(ViewChoice),
    /// A view that is still to be opened.
    Resumed(JobId),
}

impl Viewing {
    pub fn is_review(&self) -> bool {
        !matches!(self, Self::Chosen(ViewChoice::None))
    }
}

impl Attended {
    /// Whether its profile makes it a review run, whatever the flags say.
    pub fn must_be_reviewed(&self) -> Result<bool> {
        let context = &self.spec.context;
        Ok(context.profile.demands_review() && planner::plan(context)?.plan.writes_host())
    }

    pub fn run(self) -> Result<(Run, Exit), StartError> {
        let runtime = small_runtime()?;
        let profile = self.spec.context.profile.name.clone();
        let mut supervisor = Supervisor::new(self.timeout.and_then(Span::unless_zero));
        let outcome = runtime.block_on(self.attend(&mut supervisor, |_| ()));
        // A name look-up that hangs must not hold up the exit.
        runtime.shutdown_background();
        match outcome {
            Ok(outcome) => Ok((outcome.run, outcome.exit)),
            Err(Failure::Stopped(stop)) => {
                let so_far = Run {
                    sandbox: Confinement {
                        profile,
                        ..Confinement::default()
                    },
                    ..Run::default()
                };
                Ok((stop.before_start(so_far), Exit::Signal(stop.signal as i32)))
            }
            Err(Failure::Start(error)) => Err(error),
        }
    }

    /// `settings` are all of them, as a job needs.
    pub fn run_as_job(
        mut self,
        settings: Arc<Settings>,
        as_job: AsJob,
    ) -> Result<(Run, Exit), StartError> {
        let operator = Operator::start(settings, self.runner.cgroups.clone(), Role::JobCommand)?;
        let timeout = self.timeout.and_then(Span::unless_zero);
        let mut spec = self.spec;
        let arguments = json!({ "command": as_job.summary, "review": as_job.viewing.is_review() });
        let (mut job, spec) = operator.call(as_job.name, arguments, |call| {
            async move {
                let viewing = match as_job.viewing {
                    Viewing::Resumed(view) => {
                        ViewChoice::Again(call.broker.views().open(view).await?.into())
                    }
                    Viewing::Chosen(choice) => choice,
                };
                let (progress, mut steps) = mpsc::channel::<String>(1);
                let unheard = std::mem::replace(&mut call.client.progress, progress);
                let shown = tokio::spawn(async move {
                    let mut has_shown = false;
                    while let Some(step) = steps.recv().await {
                        print::step(&step);
                        has_shown = true;
                    }
                    has_shown
                });
                let job = add_job(
                    call,
                    &mut spec,
                    &as_job.summary,
                    viewing,
                    timeout,
                    as_job.agent,
                )
                .await;
                call.client.progress = unheard;
                if shown.await.is_ok_and(|has_shown| has_shown) {
                    print::step("");
                }
                let job = job?;
                // The job completes the record.
                call.audit = None;
                Ok((job, spec))
            }
            .boxed()
        })?;
        self.spec = spec;

        operator.block_on(async {
            let has_shown = AtomicBool::new(false);
            let show = |step: &str| {
                has_shown.store(true, Ordering::Relaxed);
                print::step(step);
            };
            let prepared = job.prepare(&mut self.spec, &show).await;
            has_shown.into_inner().then(|| print::step(""));
            let attend = async {
                prepared?;
                self.attend(&mut job.supervisor, |running| job.record.update(running))
                    .await
            };
            match attend.await {
                Ok(outcome) => {
                    job.record.note_traffic(outcome.traffic);
                    Ok((job.finish(outcome.run, None).await, outcome.exit))
                }
                Err(Failure::Stopped(stop)) => {
                    let run = job.record.not_started(Ok(stop));
                    Ok((
                        job.finish(run, None).await,
                        Exit::Signal(stop.signal as i32),
                    ))
                }
                Err(Failure::Start(error)) => {
                    job.finish_refused(Code::Unavailable.because(&error)).await;
                    Err(error)
                }
            }
        })
    }

    async fn attend(
        self,
        supervisor: &mut Supervisor,
        on_change: impl FnMut(&Running),
    ) -> Result<Outcome, Failure> {
        terminal::run(&self.runner, self.spec, self.watch, supervisor, on_change).await
    }
}
