//! One job's record, from its creation to its final state.

use std::fmt::Display;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cordon_policy::redact::Redactor;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::net::UnixStream;
use tokio::sync::{mpsc, watch};

use super::input::{Deliveries, Inbox};
use super::notifier::Subject;
use super::streams::Streams;
use super::table::{Handle, Jobs};
use crate::api::text::name_of;
use crate::api::{
    AgentReport, AuditDetail, Denial, DenialKind, JobId, Redacted, Result, Run, State,
};
use crate::blocking::unblock;
use crate::net::{Tokens, Traffic};
use crate::run::{Failure, RunSpec, Running, Stop, Supervisor};
use crate::store::{AuditId, CallRecord, CheckpointRecord, JobRecord, Store, disk_usage};

/// How long a result waits to be stored. After that it is served from memory meanwhile.
const STORE_TIMEOUT: Duration = Duration::from_secs(1);
const STORE_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How often an agent's report so far is stored at most.
const REPORT_INTERVAL: Duration = Duration::from_millis(500);
const MAX_EARLY_DENIALS: usize = 8;

/// What a capability adds to a job: an agent its conversation, review its view, a checkpoint the
/// state before it.
pub trait Extension: Send {
    /// Called before the run is planned. It calls `waiting` with a reason if it has to wait for
    /// long.
    fn before_plan<'a>(
        &'a mut self,
        _spec: &'a mut RunSpec,
        _waiting: &'a (dyn Fn(&str) + Sync),
    ) -> BoxFuture<'a, Result<()>> {
        std::future::ready(Ok(())).boxed()
    }

    /// May read the command's output as it comes, and talk with it.
    fn attend<'a>(&'a mut self, _streams: &'a mut Streams<'_>) -> BoxFuture<'a, ()> {
        std::future::ready(()).boxed()
    }

    /// Whether [`Self::before_plan`] counts towards the job's time-out.
    fn is_timed(&self) -> bool {
        true
    }

    /// Whether it keeps files in the job's folder.
    fn has_files(&self) -> bool {
        false
    }

    /// Adds to the result, when no process of the run is left.
    fn finish<'a>(
        self: Box<Self>,
        run: &'a mut Run,
        api_trouble: Option<&'a str>,
    ) -> BoxFuture<'a, ()>;

    /// Called instead of `finish` if the run was refused, so that the job is removed.
    fn abandon(self: Box<Self>) -> BoxFuture<'static, ()> {
        std::future::ready(()).boxed()
    }
}

pub struct NewJob {
    pub record: JobRecord,
    /// The record of its call, which the job completes.
    pub audit: CallRecord,
    pub detail: AuditDetail,
    /// The state of its workspace, if that is known already.
    pub checkpoint: Option<CheckpointRecord>,
    pub timeout: Option<Duration>,
    pub redactor: Arc<Redactor>,
    pub extensions: Vec<Box<dyn Extension>>,
    pub is_service: bool,
    pub takes_input: bool,
    pub has_terminal: bool,
    pub subject: Subject,
    /// Whether someone at a shell waits for it. They must get their prompt back even if the result
    /// can't be stored.
    pub is_attended: bool,
}

pub struct Job {
    pub supervisor: Supervisor,
    pub record: Record,
    pub(super) extensions: Vec<Box<dyn Extension>>,
    pub(super) deliveries: Option<Deliveries>,
    /// Those who want to attach to its terminal.
    pub(super) visitors: Option<mpsc::Receiver<UnixStream>>,
}

/// Keeps what others see of a job up to date, in memory at once and in the database soon after.
pub struct Record {
    pub id: JobId,
    pub(super) jobs: Arc<Jobs>,
    pub audit: AuditId,
    detail: AuditDetail,
    redactor: Arc<Redactor>,
    status: watch::Sender<Run>,
    /// Those that its error output has shown so far.
    early_denials: Vec<Denial>,
    report_stored: Instant,
    tokens: Tokens,
    subject: Subject,
    is_attended: bool,
}

impl Job {
    /// Records it, and enters it in the table. It must then be given to [`Self::finish`] or
    /// [`Self::abandon`].
    pub async fn add(jobs: &Arc<Jobs>, new: NewJob) -> Result<Self> {
        let NewJob {
            record,
            audit,
            detail,
            checkpoint,
            timeout,
            redactor,
            extensions,
            is_service,
            takes_input,
            has_terminal,
            subject,
            is_attended,
        } = new;
        let (inbox, deliveries) = Inbox::new();
        let (door, visitors) = has_terminal.then(|| mpsc::channel(8)).unzip();
        let id = record.id;
        let detail = AuditDetail {
            job_id: Some(id),
            profile: detail.profile,
            ..AuditDetail::running()
        };
        let supervisor = Supervisor::new(timeout);
        let (status, watcher) = watch::channel(record.run.clone());
        // In the table first, so that whoever finds the record can also reach the job.
        jobs.insert(
            id,
            Handle {
                owner: record.owner.clone(),
                controller: supervisor.controller(),
                is_service,
                inbox: takes_input.then_some(inbox),
                door,
                status: watcher,
            },
        );
        let stored = detail.clone();
        let add = move |store: &Store| {
            Ok((
                store.add_job(&record, &audit, &stored, checkpoint.as_ref())?,
                store.fresh_job_id(),
            ))
        };
        let audit = match jobs.writer.submit(add).await {
            Ok((audit, next_id)) => {
                jobs.fresh_ids.lock().extend(next_id);
                audit
            }
            Err(error) => {
                remove(jobs, id, extensions).await;
                return Err(error);
            }
        };

        let record = Record {
            id,
            jobs: Arc::clone(jobs),
            audit,
            detail,
            redactor,
            status,
            early_denials: Vec::new(),
            report_stored: Instant::now(),
            tokens: Tokens::default(),
            subject,
            is_attended,
        };
        Ok(Self {
            supervisor,
            record,
            extensions,
            deliveries: Some(deliveries),
            visitors,
        })
    }

    /// Lets its extensions do what must come before the plan.
    pub async fn prepare(
        &mut self,
        spec: &mut RunSpec,
        waiting: &(dyn Fn(&str) + Sync),
    ) -> Result<(), Failure> {
        for extension in &mut self.extensions {
            let is_timed = extension.is_timed();
            let step = extension.before_plan(spec, waiting);
            match is_timed {
                true => self.supervisor.set_up(step).await?,
                false => self.supervisor.set_up_untimed(step).await?,
            }
        }
        Ok(())
    }

    /// Removes a job whose run was refused. Its call reports why.
    pub async fn abandon(self) {
        remove(&self.record.jobs, self.record.id, self.extensions).await;
    }

    pub async fn finish(self, mut run: Run, api_trouble: Option<&str>) -> Run {
        let has_only_output = !self.extensions.iter().any(|it| it.has_files());
        for extension in self.extensions {
            if AssertUnwindSafe(extension.finish(&mut run, api_trouble))
                .catch_unwind()
                .await
                .is_err()
            {
                run.notes.push(
                    "cordon hit a bug while it completed this result; report it with the log"
                        .into(),
                );
            }
        }
        self.record.complete(run, has_only_output).await
    }
}

async fn remove(jobs: &Jobs, id: JobId, extensions: Vec<Box<dyn Extension>>) {
    for extension in extensions {
        extension.abandon().await;
    }
    // If this fails too, the record shows as interrupted once the server has gone.
    let _ = jobs.writer.submit(move |store| store.remove_job(id)).await;
    jobs.remove(id);
}

impl Record {
    pub fn watch(&self) -> watch::Receiver<Run> {
        self.status.subscribe()
    }

    pub fn so_far(&self) -> Run {
        self.status.borrow().clone()
    }

    /// The result of a job whose command has not run, for want of a sandbox or because it was ended
    /// first.
    pub fn not_started(&self, failure: Result<Stop>) -> Run {
        match failure {
            Ok(stop) => stop.before_start(self.so_far()),
            Err(error) => Run {
                state: State::Killed,
                notes: vec![format!("it did not start: {error}")],
                ..self.so_far()
            },
        }
    }

    /// So that it shows while the job runs, and is not lost in a crash.
    pub fn update(&mut self, running: &Running) {
        let traffic = running.traffic();
        let mut run = Run {
            job_id: Some(self.id),
            agent: self.so_far().agent,
            ..running.status()
        };
        run.denials.clone_from(&self.early_denials);
        traffic.show_in(&mut run);
        self.note_traffic(traffic);
        self.publish(run);
    }

    /// The session is stored at once, so that the job can be resumed after a crash.
    pub fn set_report(&mut self, report: &AgentReport) {
        let mut run = self.so_far();
        let before = run.agent.replace(report.clone()).unwrap_or_default();
        let has_begun = before.session_id.is_none() && report.session_id.is_some();
        self.tokens.show_in(&mut run);
        if run.agent.as_ref() == Some(&before) {
            return;
        }
        if has_begun || self.report_stored.elapsed() > REPORT_INTERVAL {
            self.report_stored = Instant::now();
            self.publish(run);
        } else if let Ok(run) = Redacted::copy(&self.redactor, &run) {
            self.status.send_replace(run);
        }
    }

    /// For a job that is running.
    pub fn add_denials(&mut self, mut denials: Vec<Denial>) {
        denials.retain(|new| {
            self.early_denials
                .iter()
                .all(|known| known.target != new.target)
        });
        denials.truncate(MAX_EARLY_DENIALS - self.early_denials.len());
        if !denials.is_empty() {
            let mut run = self.so_far();
            run.add_denials(denials.clone());
            self.early_denials.extend(denials);
            self.publish(run);
        }
    }

    /// Adds those that were in the part of the output that the result leaves out.
    pub fn keep_denials_in(&mut self, run: &mut Run) {
        run.add_denials(self.early_denials.drain(..));
    }

    fn publish(&mut self, mut run: Run) {
        self.tokens.show_in(&mut run);
        let (Ok(run), Ok(detail)) = (
            Redacted::copy(&self.redactor, &run),
            Redacted::copy(&self.redactor, &self.detail),
        ) else {
            return;
        };
        let before = self.status.send_replace(run.clone());
        self.subject.tell_of_requests(&self.jobs, &before, &run);
        let Self { id, audit, .. } = *self;
        let server = self.jobs.server;
        drop(self.jobs.writer.submit(move |store| {
            store
                .update_job(id, &run, server, audit, &detail)
                .inspect_err(|error| tracing::warn!("{error}"))
        }));
    }

    pub fn note_traffic(&mut self, traffic: Traffic) {
        self.tokens = traffic.tokens;
        self.detail.hosts_reached = traffic.reached.into_iter().collect();
        let refused = traffic
            .refused
            .into_values()
            .filter(|denial| denial.kind != DenialKind::Publish);
        self.detail.hosts_refused = refused.map(|denial| denial.target).collect();
    }

    /// Stores the result before anyone sees it, unless the database is locked or the disk is full.
    async fn complete(self, mut run: Run, has_only_output: bool) -> Run {
        let Self {
            id, jobs, audit, ..
        } = &self;
        self.tokens.show_in(&mut run);
        let run = self.redacted(run);
        self.subject.tell_of_end(jobs, &run);
        let detail = AuditDetail {
            outcome: name_of(run.state),
            job_id: run.job_id,
            exit_code: run.exit_code,
            ..Redacted::copy(&self.redactor, &self.detail).unwrap_or_default()
        };
        let folder = jobs.store.job_folder(*id);
        // A result that is not cut short shows all that is stored, which saves measuring that.
        let bytes = match &run.cursor {
            Some(end) if has_only_output && !run.truncated && run.screen.is_none() => {
                end.stdout + end.stderr
            }
            _ => unblock(move || disk_usage(&folder)).await,
        };
        let store = || {
            let id = *id;
            let audit = *audit;
            let run = run.clone();
            let detail = detail.clone();
            jobs.writer
                .submit(move |store| store.finish_job(id, &run, bytes, audit, &detail))
        };
        let serve_from_memory = |cause: &dyn Display| {
            let mut for_now = run.clone();
            for_now
                .notes
                .push(format!("this result is not stored yet: {cause}"));
            self.status.send_replace(for_now);
        };

        let mut attempt = pin!(store());
        let mut stored = match tokio::time::timeout(STORE_TIMEOUT, &mut attempt).await {
            Ok(stored) => stored,
            Err(_) => {
                serve_from_memory(&"the database is busy");
                attempt.await
            }
        };
        if let Err(error) = &stored {
            tracing::error!("{id} has ended, but is not recorded yet: {error}");
            serve_from_memory(error);
            if self.is_attended {
                return self.so_far();
            }
        }
        while stored.is_err() && !jobs.stopping.is_cancelled() {
            jobs.stopping
                .run_until_cancelled(tokio::time::sleep(STORE_RETRY_INTERVAL))
                .await;
            stored = store().await;
        }
        jobs.stored_bytes
            .send_modify(|total| *total += bytes + (run.stdout.len() + run.stderr.len()) as u64);
        self.status.send_replace(run.clone());
        jobs.remove(*id);
        run
    }

    /// If that fails, all but how it ended is withheld.
    fn redacted(&self, run: Run) -> Run {
        let run = Run {
            job_id: Some(self.id),
            ..run
        };
        Redacted::copy(&self.redactor, &run).unwrap_or_else(|error| Run {
            job_id: run.job_id,
            state: run.state,
            exit_code: run.exit_code,
            usage: run.usage,
            sandbox: run.sandbox,
            notes: vec![error.message],
            ..Run::default()
        })
    }
}
