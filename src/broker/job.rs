//! A job: one program in one sandbox, from its record's creation to its completion.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::sys::signal::Signal;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::call::shorten;
use super::capture::{Capture, Excerpt};
use super::execution::{Execution, admit_limits};
use super::site::Site;
use super::slots::Slot;
use super::{Broker, Call, lock};
use crate::agents::Transcript;
use crate::egress::Relay;
use crate::plan::Program;
use crate::policy::Planned;
use crate::sandbox::{Ending, Whom};
use crate::store::{AuditId, JobRecord, OutputWriter, disk_usage};
use crate::wire::text::{abridged, name_of};
use crate::wire::{AuditDetail, Code, Context, JobId, Result, Run, Span, State, Stream, Timestamp};

/// Every process is gone by then, so a pipe stays open only if one was passed to another sandbox.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
const SUMMARY_BYTES: usize = 200;

/// The jobs that this server is running.
#[derive(Default)]
pub struct Table(Mutex<HashMap<JobId, Handle>>);

struct Handle {
    signals: mpsc::Sender<Signal>,
    result: watch::Receiver<Option<Run>>,
}

#[derive(Clone, Copy, Default)]
pub struct Timing {
    /// Ends the work.
    pub timeout: Option<Span>,
    /// Ends only the call. Without one, the call waits for the work.
    pub wait: Option<Duration>,
}

/// All that it takes to start a job.
pub struct Launch {
    pub planned: Planned,
    pub program: Program,
    pub stdin: Vec<u8>,
    /// The command or prompt, for the list of jobs.
    pub summary: String,
    pub relay: Option<Relay>,
    pub transcript: Option<Transcript>,
}

struct Job {
    broker: Arc<Broker>,
    id: JobId,
    audit: AuditId,
    detail: AuditDetail,
    notes: Vec<String>,
    timeout: Option<Duration>,
    signals: mpsc::Receiver<Signal>,
    abandoned: CancellationToken,
    revoked: CancellationToken,
    progress: mpsc::Sender<String>,
    result: watch::Sender<Option<Run>>,
}

struct Streams {
    stdin: (pipe::Sender, Vec<u8>),
    stdout: (pipe::Receiver, Capture),
    stderr: (pipe::Receiver, Capture),
    transcript: Option<Transcript>,
}

impl Table {
    pub fn signal(&self, id: JobId, signal: i32) {
        if let (Some(job), Ok(signal)) = (lock(&self.0).get(&id), Signal::try_from(signal)) {
            let _ = job.signals.try_send(signal);
        }
    }

    /// Holds the result once there is one.
    pub fn watch(&self, id: JobId) -> Option<watch::Receiver<Option<Run>>> {
        lock(&self.0).get(&id).map(|job| job.result.clone())
    }
}

impl Call {
    /// Starts a job, and waits for it for as long as `timing` says.
    pub(super) async fn run_job(&mut self, site: &Site<'_>, launch: Launch, timing: Timing) -> Result<Run> {
        let (timeout, notes) = effective_timeout(site, timing)?;
        let slot = self.take_slot(site, timing).await?;
        let id = self.broker.store.fresh_job_id()?;
        let (execution, streams) = self.start(id, site, launch, &notes).await?;

        let ((signaller, signals), (result, mut outcome)) = (mpsc::channel(8), watch::channel(None));
        lock(&self.broker.jobs.0).insert(id, Handle { signals: signaller, result: outcome.clone() });
        let abandoned = CancellationToken::new();
        let job = Job {
            broker: Arc::clone(&self.broker),
            id,
            audit: self.audit,
            detail: self.detail.clone(),
            notes,
            timeout,
            signals,
            abandoned: abandoned.clone(),
            revoked: self.client.caller.revoked.clone(),
            progress: self.client.progress.clone(),
            result,
        };
        self.broker.work.spawn(job.run(execution, streams, slot));
        self.audit_delegated = true;

        // Until the caller has the job's id, any way out of this call ends the job.
        let tie = abandoned.drop_guard();
        tokio::select! {
            biased;
            _ = outcome.changed() => {}
            () = self.client.cancel.cancelled() => {
                drop(tie);
                let _ = outcome.changed().await;
            }
            () = sleep_for(timing.wait) => {
                let run = self.history()?.status(id)?;
                tie.disarm();
                return Ok(run);
            }
        }
        let run = outcome.borrow().clone();
        run.ok_or_else(|| Code::Internal.because("cordon lost track of the job, and ended it"))
    }

    async fn take_slot(&self, site: &Site<'_>, timing: Timing) -> Result<Slot> {
        admit_limits(&self.broker.cgroups, site.profile, self.settings.require_limits)?;
        let patience = timing.wait.unwrap_or_default().max(self.patience(None));
        self.unless_cancelled(self.broker.slots.acquire(self.settings.config.jobs.max_running.get(), patience)).await?
    }

    async fn start(
        &mut self,
        id: JobId,
        site: &Site<'_>,
        launch: Launch,
        notes: &[String],
    ) -> Result<(Execution, Streams)> {
        let Launch { planned, program, stdin, summary, relay, transcript } = launch;
        let (broker, redactor) = (Arc::clone(&self.broker), &site.settings.redactor);
        let init = broker.launcher.launch(&planned.plan.limits)?;
        let mut execution = self.unless_cancelled(Execution::prepare(init, planned, site.profile, relay)).await??;
        let ((input, stdout, stderr), inside) = pipes().cannot("make pipes for the command")?;

        let record = JobRecord {
            id,
            owner: self.client.caller.owner.clone(),
            client: self.client.caller.name.clone(),
            tool: self.tool.name.clone(),
            command: abridged(&shorten(&summary, redactor), SUMMARY_BYTES).into_owned(),
            cwd: program.cwd.clone(),
            server: Some(broker.id),
            started: Timestamp::now(),
            run: Run { job_id: Some(id), sandbox: execution.confinement(), notes: notes.to_vec(), ..Run::default() },
        };
        let detail = AuditDetail { job_id: Some(id), outcome: name_of(State::Running), ..self.detail.clone() };
        broker.store.add_job(&record, self.audit, &detail)?;

        let name = program.name.to_string_lossy().into_owned();
        if let Err(error) = execution.start(program, inside.each_ref().map(AsFd::as_fd)).await {
            broker.store.remove_job(id)?;
            return Err(error.explain(&name));
        }
        self.detail = detail;
        let capture = |stream| {
            let writer = OutputWriter::new(broker.store.job_folder(id), stream, site.profile.limits.output_bytes());
            Capture::new(writer, Arc::clone(redactor))
        };
        let (stdout, stderr) = ((stdout, capture(Stream::Stdout)), (stderr, capture(Stream::Stderr)));
        Ok((execution, Streams { stdin: (input, stdin), stdout, stderr, transcript }))
    }
}

impl Job {
    async fn run(mut self, execution: Execution, streams: Streams, slot: Slot) {
        let Streams {
            stdin: (mut input, stdin),
            stdout: (out_pipe, mut out),
            stderr: (err_pipe, mut err),
            mut transcript,
        } = streams;
        let progress = self.progress.clone();
        let follow = |bytes: &[u8]| {
            for step in transcript.iter_mut().flat_map(|transcript| transcript.push(bytes)) {
                let _ = progress.try_send(step);
            }
        };
        let (ending, stopped_as) = {
            // A command need not read its input, and a broken pipe is how that shows.
            let feed = async move { drop(input.write_all(&stdin).await) };
            let mut transfer =
                std::pin::pin!(async { tokio::join!(feed, out.run(out_pipe, follow), err.run(err_pipe, |_| ())) });
            let mut supervision = std::pin::pin!(self.supervise(&execution));
            tokio::select! {
                _ = &mut transfer => supervision.await,
                end = &mut supervision => {
                    let _ = tokio::time::timeout(DRAIN_TIMEOUT, transfer).await;
                    end
                }
            }
        };

        let (mut run, traffic) = execution.conclude(&ending, stopped_as.map(|(state, _)| state));
        drop(slot);
        run.job_id = Some(self.id);
        if let (Some((State::Killed, signal)), None) = (stopped_as, &run.signal) {
            run.signal = Some(signal.to_string());
        }
        run.notes.append(&mut self.notes);
        Excerpt::fill(&mut run, &out.excerpt, &err.excerpt);
        if let Err(error) = out.stored.and(err.stored) {
            run.notes
                .push(format!("job_output has only the first part, because the rest could not be stored: {error}"));
        }
        if let Some(transcript) = transcript {
            transcript.conclude(&mut run);
        }
        self.detail.hosts_reached = traffic.reached.into_iter().collect();
        self.detail.hosts_refused = traffic.refused.into_keys().collect();
        self.record(run).await;
    }

    /// Waits for the command to end, or for a reason to end it.
    async fn supervise(&mut self, execution: &Execution) -> (Ending, Option<(State, Signal)>) {
        let mut deadline = std::pin::pin!(sleep_for(self.timeout));
        let (state, signal) = loop {
            tokio::select! {
                biased;
                ending = execution.ended() => return (ending, None),
                () = self.broker.stopping.cancelled() => break (State::Interrupted, Signal::SIGTERM),
                () = self.abandoned.cancelled() => break (State::Cancelled, Signal::SIGTERM),
                () = self.revoked.cancelled() => break (State::Cancelled, Signal::SIGTERM),
                () = &mut deadline => break (State::TimedOut, Signal::SIGTERM),
                Some(signal) = self.signals.recv() => match signal {
                    Signal::SIGTERM | Signal::SIGKILL => break (State::Killed, signal),
                    other => execution.sandbox.signal(other, Whom::Command),
                },
            }
        };
        (execution.stop(signal).await, Some((state, signal)))
    }

    /// Stores the result before anyone sees it. On a full disk it is served from memory until there is room.
    async fn record(mut self, run: Run) {
        let (broker, redactor) = (&self.broker, &self.broker.settings().redactor);
        let mut run = redactor.value(run);
        self.detail =
            redactor.value(AuditDetail { outcome: name_of(run.state), exit_code: run.exit_code, ..self.detail });
        let bytes = disk_usage(&broker.store.job_folder(self.id));
        let store = |run: &Run| broker.store.finish_job(self.id, run, bytes, self.audit, &self.detail);

        if let Err(error) = store(&run) {
            tracing::error!("{} has ended, but is not recorded yet: {error}", self.id);
            let clean = run.clone();
            run.notes.push(format!("this result is not stored yet: {error}"));
            self.result.send_replace(Some(run));
            run = clean;
            while store(&run).is_err() && !broker.stopping.is_cancelled() {
                broker.stopping.run_until_cancelled(tokio::time::sleep(Duration::from_secs(1))).await;
            }
        }
        broker.note_growth(bytes + (run.stdout.len() + run.stderr.len()) as u64);
        self.result.send_replace(Some(run));
        lock(&broker.jobs.0).remove(&self.id);
    }
}

fn effective_timeout(site: &Site<'_>, timing: Timing) -> Result<(Option<Duration>, Vec<String>)> {
    let (limits, mut notes) = (&site.profile.limits, Vec::new());
    let wanted = match timing.timeout {
        Some(Span(Duration::ZERO)) => {
            return Err(Code::InvalidArgument
                .because("`timeout` must be more than 0")
                .fix("leave it out for the default"));
        }
        Some(Span(timeout)) => Some(timeout),
        None if timing.wait == Some(Duration::ZERO) => None,
        None => limits.timeout(),
    };
    let timeout = wanted.into_iter().chain(limits.max_timeout()).min();
    if let (Some(asked), Some(given)) = (timing.timeout, timeout.map(Span))
        && asked > given
    {
        notes.push(format!("the timeout of {asked} was cut to the profile's max_timeout of {given}"));
    }
    Ok((timeout, notes))
}

/// Without a duration, for ever.
pub async fn sleep_for(duration: Option<Duration>) {
    match duration {
        Some(Duration::ZERO) => {}
        Some(duration) => tokio::time::sleep(duration).await,
        None => std::future::pending().await,
    }
}

type Outside = (pipe::Sender, pipe::Receiver, pipe::Receiver);

/// Pipes rather than sockets, so that the command can open `/dev/stdout`.
pub(super) fn pipes() -> std::io::Result<(Outside, [OwnedFd; 3])> {
    let ((stdin, input), (output, stdout), (errors, stderr)) = (std::io::pipe()?, std::io::pipe()?, std::io::pipe()?);
    let receiver = |end: std::io::PipeReader| pipe::Receiver::from_owned_fd(end.into());
    let outside = (pipe::Sender::from_owned_fd(input.into())?, receiver(output)?, receiver(errors)?);
    Ok((outside, [stdin.into(), stdout.into(), stderr.into()]))
}
