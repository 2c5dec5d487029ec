//! A running job, up to the completion of its record.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::sys::signal::Signal;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::capture::{Capture, Excerpt};
use super::execution::Execution;
use super::slots::Slot;
use super::spares::Recipe;
use super::{Broker, Call, lock, sleep_for};
use crate::agents::{Loan, LoginFile, Transcript};
use crate::egress::Traffic;
use crate::plan::Program;
use crate::policy::Hindsight;
use crate::review::View;
use crate::sandbox::{Ending, Whom};
use crate::store::{AuditId, disk_usage};
use crate::wire::text::name_of;
use crate::wire::{AuditDetail, DenialKind, JobId, Result, Run, State};

/// Every process is gone by then, so a pipe stays open only if one was passed to another sandbox.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
const STORE_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The jobs that this server is running.
#[derive(Default)]
pub struct Table(Mutex<HashMap<JobId, Handle>>);

struct Handle {
    signals: mpsc::Sender<Signal>,
    result: watch::Receiver<Option<Run>>,
}

pub struct Job {
    broker: Arc<Broker>,
    id: JobId,
    audit: AuditId,
    detail: AuditDetail,
    /// What the record shows while the job runs.
    so_far: Run,
    is_operators: bool,
    timeout: Option<Duration>,
    view: Option<View>,
    signals: mpsc::Receiver<Signal>,
    abandoned: CancellationToken,
    revoked: CancellationToken,
    progress: mpsc::Sender<String>,
    result: watch::Sender<Option<Run>>,
}

pub struct Streams {
    pub stdin: (pipe::Sender, String),
    pub stdout: (pipe::Receiver, Capture),
    pub stderr: (pipe::Receiver, Capture),
    pub hindsight: Hindsight,
    pub transcript: Option<Transcript>,
    pub queued: Option<Queued>,
    /// For the spare that is built when the job has ended.
    pub recipe: Option<Recipe>,
}

/// An agent that starts only when it is its turn with the login.
pub struct Queued {
    pub login: LoginFile,
    pub program: Program,
    pub inside: [OwnedFd; 3],
}

impl Table {
    pub fn signal(&self, id: JobId, signal: i32) {
        if let (Some(job), Ok(signal)) = (lock(&self.0).get(&id), Signal::try_from(signal)) {
            let _ = job.signals.try_send(signal);
        }
    }

    pub fn ids(&self) -> Vec<JobId> {
        lock(&self.0).keys().copied().collect()
    }

    /// Holds the result once there is one.
    pub fn watch(&self, id: JobId) -> Option<watch::Receiver<Option<Run>>> {
        lock(&self.0).get(&id).map(|job| job.result.clone())
    }
}

impl Job {
    /// Enters the job in the table. Returns it with the place where its result will be.
    pub(super) fn new(
        call: &Call,
        id: JobId,
        so_far: Run,
        view: Option<View>,
        timeout: Option<Duration>,
        abandoned: CancellationToken,
    ) -> (Self, watch::Receiver<Option<Run>>) {
        let ((signaller, signals), (result, outcome)) = (mpsc::channel(8), watch::channel(None));
        lock(&call.broker.jobs.0).insert(id, Handle { signals: signaller, result: outcome.clone() });
        call.broker.job_added.notify_one();
        let (broker, audit, detail) = (Arc::clone(&call.broker), call.audit, call.detail.clone());
        let (revoked, progress) = (call.client.caller.revoked.clone(), call.client.progress.clone());
        (
            Self {
                broker,
                id,
                audit,
                detail,
                is_operators: call.client.caller.is_operator(),
                so_far,
                view,
                timeout,
                signals,
                abandoned,
                revoked,
                progress,
                result,
            },
            outcome,
        )
    }

    pub(super) async fn run(mut self, mut execution: Execution, streams: Streams, slot: Slot) {
        let Streams {
            stdin: (mut input, stdin),
            stdout: (out_pipe, mut out),
            stderr: (err_pipe, mut err),
            hindsight,
            mut transcript,
            queued,
            recipe,
        } = streams;
        let (progress, state, mut loan) = (self.progress.clone(), self.broker.store.agent_folder(self.id), None);
        let report = |step: String| drop(progress.try_send(step));
        let follow =
            |bytes: &[u8]| transcript.iter_mut().flat_map(|transcript| transcript.push(bytes)).for_each(report);
        let (ending, stopped_as) = {
            // A command need not read its input, and a broken pipe is how that shows.
            let feed = async move { drop(input.write_all(stdin.as_bytes()).await) };
            let mut transfer = pin!(async { tokio::join!(feed, out.run(out_pipe, follow), err.run(err_pipe, |_| ())) });
            let start = async {
                let Some(Queued { login, program, inside }) = queued else { return Ok(()) };
                loan = Some(
                    login.lend(&state, || report("waiting for another run that uses the same login".into())).await?,
                );
                let started = execution.start(program, inside.each_ref().map(AsFd::as_fd)).await;
                started.map_err(|error| error.explain("the agent"))
            };
            let mut supervision = pin!(self.supervise(&execution, start));
            tokio::select! {
                _ = &mut transfer => supervision.await,
                end = &mut supervision => {
                    let _ = tokio::time::timeout(DRAIN_TIMEOUT, transfer).await;
                    end
                }
            }
        };

        if self.view.is_some() {
            // The kernel lets only one overlay at a time use the view.
            execution.sandbox.destroy().await;
        }
        // Spares pin the caches' layers, which could then not be merged.
        execution.keep_downloads(|| self.broker.spares.clear()).await;
        let (traffic, trouble) = (execution.egress.traffic(), execution.egress.api_health().trouble());
        let (mut run, sandbox) = execution.conclude(&ending, stopped_as.map(|(state, _)| state)).await;
        drop(slot);
        if let (Some((State::Killed, signal)), None) = (stopped_as, &run.signal) {
            run.signal = Some(signal.to_string());
        }
        run.notes.append(&mut self.so_far.notes);
        run.notes.extend(loan.and_then(Loan::settle));
        Excerpt::fill(&mut run, &out.excerpt, &err.excerpt);
        run.denials.extend(hindsight.denials(&err.excerpt.text()));
        if let Err(error) = out.stored.and(err.stored) {
            run.notes
                .push(format!("job_output has only the first part, because the rest could not be stored: {error}"));
        }
        if let Some(transcript) = transcript {
            transcript.conclude(&mut run, trouble);
        }
        self.note_hosts(traffic);
        self.broker.replace(sandbox, recipe);
        self.finish(run).await;
    }

    /// Waits for the command to end, or for a reason to end it.
    async fn supervise(
        &mut self,
        execution: &Execution,
        start: impl Future<Output = Result<()>>,
    ) -> (Ending, Option<(State, Signal)>) {
        let (state, signal) = {
            let mut work = pin!(async {
                start.await?;
                Result::<_>::Ok(execution.ended().await)
            });
            let (mut deadline, mut api_lost) =
                (pin!(sleep_for(self.timeout)), pin!(execution.egress.api_health().lost()));
            let mut traffic = execution.egress.watch_traffic();
            let mut outgrown = pin!(execution.outgrows_disk());
            loop {
                tokio::select! {
                    biased;
                    outcome = &mut work => match outcome {
                        Ok(ending) => return (ending, None),
                        Err(error) => {
                            self.so_far.notes.push(error.message);
                            break (State::Killed, Signal::SIGKILL);
                        }
                    },
                    () = self.broker.stopping.cancelled() => break (State::Interrupted, Signal::SIGTERM),
                    () = self.abandoned.cancelled() => break (State::Cancelled, Signal::SIGTERM),
                    () = self.revoked.cancelled() => break (State::Cancelled, Signal::SIGTERM),
                    () = &mut deadline => break (State::TimedOut, Signal::SIGTERM),
                    () = &mut outgrown => break (State::Killed, Signal::SIGKILL),
                    () = &mut api_lost => break (State::Killed, Signal::SIGTERM),
                    Some(signal) = self.signals.recv() => match signal {
                        Signal::SIGTERM | Signal::SIGKILL => break (State::Killed, signal),
                        other => execution.sandbox.signal(other, Whom::Command),
                    },
                    Ok(()) = traffic.changed() => self.record_hosts(execution.egress.traffic()),
                }
            }
        };
        (execution.stop(signal).await, Some((state, signal)))
    }

    fn note_hosts(&mut self, traffic: Traffic) {
        self.so_far.denials.clear();
        traffic.show_in(&mut self.so_far);
        self.detail.hosts_reached = traffic.reached.into_iter().collect();
        let refused = traffic.refused.into_values().filter(|denial| denial.kind != DenialKind::Publish);
        self.detail.hosts_refused = refused.map(|denial| denial.target).collect();
    }

    /// So that they show while the job runs, and are not lost in a crash.
    fn record_hosts(&mut self, traffic: Traffic) {
        self.note_hosts(traffic);
        let (broker, redactor) = (&self.broker, &self.broker.settings().redactor);
        let update = || {
            let run = redactor.copy(&self.so_far)?;
            broker.store.update_job(self.id, &run, broker.id, self.audit, &redactor.copy(&self.detail)?)
        };
        if let Err(error) = update() {
            tracing::warn!("{error}");
        }
    }

    /// For a job that its caller attends: the next signal that someone wants it to get.
    pub async fn next_signal(&mut self) -> Option<Signal> {
        self.signals.recv().await
    }

    /// Stores the result before anyone sees it. On a full disk it is served from memory until there is room.
    pub async fn finish(mut self, mut run: Run) -> Run {
        run.job_id = Some(self.id);
        if let Some(view) = self.view.take() {
            self.broker.leave_view(view, &mut run).await;
        }
        let (broker, redactor) = (&self.broker, &self.broker.settings().redactor);
        let run = redactor.copy(&run).unwrap_or_else(|error| Run {
            job_id: run.job_id,
            state: run.state,
            exit_code: run.exit_code,
            usage: run.usage,
            sandbox: run.sandbox,
            notes: vec![error.message],
            ..Run::default()
        });
        let detail = AuditDetail {
            outcome: name_of(run.state),
            job_id: run.job_id,
            exit_code: run.exit_code,
            ..redactor.copy(&self.detail).unwrap_or_default()
        };
        let bytes = disk_usage(&broker.store.job_folder(self.id));
        let store = || broker.store.finish_job(self.id, &run, bytes, self.audit, &detail);

        if let Err(error) = store() {
            tracing::error!("{} has ended, but is not recorded yet: {error}", self.id);
            let mut for_now = run.clone();
            for_now.notes.push(format!("this result is not stored yet: {error}"));
            self.result.send_replace(Some(for_now.clone()));
            // A command of the operator's must return, so that they can make room.
            if self.is_operators {
                return for_now;
            }
            while store().is_err() && !broker.stopping.is_cancelled() {
                broker.stopping.run_until_cancelled(tokio::time::sleep(STORE_RETRY_INTERVAL)).await;
            }
        }
        broker.note_growth(bytes + (run.stdout.len() + run.stderr.len()) as u64);
        self.result.send_replace(Some(run.clone()));
        lock(&broker.jobs.0).remove(&self.id);
        run
    }
}
