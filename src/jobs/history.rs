//! Reading and signalling jobs, whichever process runs them. The job tools and `cordon job` are
//! both this.

use std::sync::Arc;
use std::time::Duration;

use cordon_policy::redact::{MARGIN_BYTES, Redactor};
use nix::sys::signal::Signal;
use tokio::sync::watch;

use super::following::{self, Awaited};
use super::input::{Input, has_ended};
use super::screen::Screen;
use super::table::{Handle, Jobs};
use crate::blocking::{sleep_for, unblock};
use crate::fileops::{PAGE_BYTES, fitting};

use crate::api::{
    AgentReport, Code, Context, Cursor, JobId, JobList, JobSummary, OutputPage, Result, Review,
    Run, State, Stream,
};
use crate::store::{ControlMessage, JobFilter, JobRecord, Log, OutputReader, Store, Visible};

pub const PAGE_JOBS: usize = 100;
/// How often another process's job is looked at.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A request that is older than the wait may be getting its answer just now.
const ANSWER_GRACE: Duration = Duration::from_secs(2);
const REQUEST_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Long enough for TERM, the grace period and KILL.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);
/// Other signals need not end the job, so they get only a moment.
const SIGNAL_TIMEOUT: Duration = Duration::from_millis(500);

/// The jobs that one caller may see. What is not `async` here reads the disk, so a server goes
/// through [`Self::read`].
#[derive(Clone)]
pub struct History {
    pub store: Arc<Store>,
    visible: Visible,
    /// This process's own jobs. What it knows of them is newer than their records.
    jobs: Option<Arc<Jobs>>,
    redactor: Option<Arc<Redactor>>,
}

impl History {
    /// Every job, for the operator.
    pub fn whole(store: &Arc<Store>) -> Self {
        Self {
            store: Arc::clone(store),
            visible: Visible::default(),
            jobs: None,
            redactor: None,
        }
    }

    pub fn of_client(jobs: &Arc<Jobs>, visible: Visible, redactor: Arc<Redactor>) -> Self {
        Self {
            store: Arc::clone(&jobs.store),
            visible,
            jobs: Some(Arc::clone(jobs)),
            redactor: Some(redactor),
        }
    }

    /// Does `read` off the event loop.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let this = self.clone();
        unblock(move || read(&this)).await
    }

    /// Someone else's job is as absent as one that never was.
    pub fn record(&self, id: JobId) -> Result<JobRecord> {
        // Looked up first: a job leaves the table only after its record is complete.
        let handle = self.handle(id);
        let mut record = self
            .store
            .job(id)?
            .filter(|job| self.visible.includes(job))
            .ok_or_else(|| {
                Code::NotFound
                    .because(format_args!(
                        "there is no job {id}, or it is past retention"
                    ))
                    .fix("see the list of jobs")
            })?;
        if let Some(handle) = handle.filter(|_| record.server.is_some()) {
            record.run = handle.status.borrow().clone();
        }
        record.run.review = self.review(&record);
        if record.run.state == State::Running {
            record.run.duration_ms = record.started.elapsed_ms();
        } else {
            // The record of an interrupted job is as it was while that ran.
            record.run.listening.clear();
            record.run.requests.clear();
            if let Some(agent) = record
                .run
                .agent
                .as_mut()
                .filter(|agent| agent.steerable.is_some())
            {
                agent.steerable = None;
                agent.failed = true;
            }
        }
        Ok(record)
    }

    /// A job that the caller may not only see, but act on.
    pub fn own_record(&self, id: JobId) -> Result<JobRecord> {
        let record = self.record(id)?;
        if !self.visible.owns(&record.owner) {
            return Err(Code::AccessDenied.because(format_args!(
                "{id} is another client's job, so it can only be read"
            )));
        }
        Ok(record)
    }

    fn handle(&self, id: JobId) -> Option<Handle> {
        self.jobs.as_ref()?.get(id)
    }

    /// Returns when the job has ended or `timeout` has passed. The job is not affected.
    pub async fn wait(&self, id: JobId, timeout: Option<Duration>) -> Result<Run> {
        self.wait_with(id, std::future::pending(), None, timeout)
            .await
    }

    /// Also returns when the output has what is `awaited`, or the job has a new request for the
    /// operator. Only the output after `since` counts.
    pub async fn wait_for(
        &self,
        id: JobId,
        awaited: Awaited,
        since: Option<Cursor>,
        timeout: Option<Duration>,
    ) -> Result<Run> {
        self.read(move |history| history.check_cursor(id, since))
            .await?;
        let folder = self.store.job_folder(id);
        let output = following::follow(folder, awaited, since.unwrap_or_default(), None);
        let event = async {
            tokio::select! { outcome = output => outcome, () = self.new_request(id) => Ok(()) }
        };
        self.wait_with(id, event, since, timeout).await
    }

    async fn new_request(&self, id: JobId) {
        let Some(jobs) = &self.jobs else {
            return std::future::pending().await;
        };
        let record = self.read(move |history| history.record(id)).await;
        if record.is_ok_and(|job| !job.run.requests.is_empty()) {
            tokio::time::sleep(ANSWER_GRACE).await;
        }
        if let Some(mut job) = jobs.get(id)
            && job.status.wait_for(|run| jobs.has_news(run)).await.is_ok()
        {
            return;
        }
        let has_news = |job: JobRecord| jobs.has_news(&job.run);
        while !self
            .read(move |history| history.record(id))
            .await
            .is_ok_and(has_news)
        {
            tokio::time::sleep(REQUEST_POLL_INTERVAL).await;
        }
    }

    /// For the operator. `None` if the job has ended, or has no terminal.
    pub fn attach(&self, id: JobId) -> Result<Option<std::os::unix::net::UnixStream>> {
        let server = self.own_record(id)?.server;
        match server
            .map(|it| self.store.ask_for_terminal(it, id))
            .transpose()
        {
            Err(error) if matches!(error.code, Code::InvalidArgument | Code::Conflict) => Ok(None),
            other => other,
        }
    }

    /// Never returns for a job that ends without that output.
    pub async fn watch_output(&self, id: JobId, awaited: Awaited) -> std::io::Result<()> {
        following::follow(self.store.job_folder(id), awaited, Cursor::default(), None).await
    }

    /// Sends `input` to one of the caller's jobs. The result has the output from then on.
    pub async fn send(
        &self,
        id: JobId,
        input: Input,
        until: Option<String>,
        timeout: Duration,
    ) -> Result<Run> {
        let folder = self.store.job_folder(id);
        let before = self.read(move |history| {
            let server = history
                .own_record(id)?
                .server
                .ok_or_else(|| has_ended(id))?;
            let folder = history.store.job_folder(id);
            let since = following::end_of(&folder, State::Running)
                .cannot(format_args!("read the output of {id}"))?;
            Result::<_>::Ok((server, since, Screen::stored(&folder)))
        });
        let (server, since, screen) = before.await?;
        let awaited = until.map_or(Awaited::Quiet, |wanted| Awaited::Text {
            wanted,
            typed: input.text.replace("\r\n", "\n").replace('\r', "\n"),
        });
        match &self.jobs {
            Some(jobs) if jobs.server == server => jobs.deliver(id, input).await?,
            _ => {
                self.read(move |history| {
                    history
                        .store
                        .request(server, ControlMessage::Input, &(id, input))
                })
                .await?
            }
        }
        let output = following::follow(folder, awaited, since, screen);
        self.wait_with(id, output, Some(since), Some(timeout)).await
    }

    async fn wait_with(
        &self,
        id: JobId,
        output: impl Future<Output = std::io::Result<()>>,
        since: Option<Cursor>,
        timeout: Option<Duration>,
    ) -> Result<Run> {
        let ended = async {
            while self
                .read(move |history| history.record(id))
                .await?
                .run
                .state
                == State::Running
            {
                match self.handle(id) {
                    Some(mut job) if job.status.has_changed().is_ok() => {
                        drop(job.status.wait_for(|run| run.state != State::Running).await)
                    }
                    _ => tokio::time::sleep(POLL_INTERVAL).await,
                }
            }
            Result::<_>::Ok(())
        };
        tokio::select! {
            outcome = ended => outcome?,
            outcome = output => outcome.cannot(format_args!("read the output of {id}"))?,
            () = sleep_for(timeout) => {}
        }
        self.read(move |history| history.status_since(id, since))
            .await
    }

    /// Follows a job that is running in this process.
    pub fn watch(&self, id: JobId) -> Option<watch::Receiver<Run>> {
        let job = self
            .handle(id)
            .filter(|job| self.visible.owns(&job.owner))?;
        Some(job.status)
    }

    pub async fn kill(&self, id: JobId, signal: Signal) -> Result<Run> {
        match self.handle(id).filter(|job| self.visible.owns(&job.owner)) {
            // Before the database is so much as read.
            Some(job) => job.controller.signal(signal),
            None => {
                self.read(move |history| history.signal_through_server(id, signal))
                    .await?
            }
        }
        let ends_it = matches!(signal, Signal::SIGTERM | Signal::SIGKILL);
        self.wait(
            id,
            Some(if ends_it {
                KILL_TIMEOUT
            } else {
                SIGNAL_TIMEOUT
            }),
        )
        .await
    }

    fn signal_through_server(&self, id: JobId, signal: Signal) -> Result<()> {
        let Some(server) = self.own_record(id)?.server else {
            return Ok(());
        };
        match self
            .store
            .notify(server, ControlMessage::Signal(id, signal as i32))
        {
            // Its server has just died, which ends the job as well.
            Err(_) if self.record(id)?.server.is_none() => Ok(()),
            other => other.cannot(format_args!("reach the server that runs {id}")),
        }
    }

    /// The view that job `id` worked on.
    pub fn view(&self, id: JobId) -> Result<JobId> {
        self.record(id)?.require_view()
    }

    fn review(&self, job: &JobRecord) -> Option<Review> {
        job.view.map(|view| self.store.review(view))
    }

    pub fn status(&self, id: JobId) -> Result<Run> {
        self.status_since(id, None)
    }

    /// With only the output after `since`.
    pub fn status_since(&self, id: JobId, since: Option<Cursor>) -> Result<Run> {
        self.check_cursor(id, since)?;
        let mut run = self.record(id)?.run;
        let is_cut_short = run.state != State::Running && run.usage.is_none();
        // Only a job that was seen to its end has its excerpt in the record.
        if run.usage.is_none() || since.is_some() {
            following::fill(
                &mut run,
                &self.store.job_folder(id),
                since.unwrap_or_default(),
            )
            .cannot(format_args!("read the output of {id}"))?;
        }
        // An agent's steps stand for its transcript.
        let has_events =
            |agent: &AgentReport| agent.session_id.is_some() || run.stdout.starts_with('{');
        if let Some(agent) = &run.agent
            && (since.is_some() || (is_cut_short && has_events(agent)))
        {
            run.stdout.clear();
            run.truncated |= since.is_none();
        }
        Ok(run)
    }

    fn check_cursor(&self, id: JobId, cursor: Option<Cursor>) -> Result<()> {
        let Some(cursor) = cursor else {
            return Ok(());
        };
        let end = match self.record(id)?.run.cursor {
            Some(end) => end,
            None => following::end_of(&self.store.job_folder(id), State::Exited)
                .cannot(format_args!("read the output of {id}"))?,
        };
        if cursor.stdout > end.stdout || cursor.stderr > end.stderr || cursor.steps > end.steps {
            return Err(Code::InvalidArgument
                .because(format_args!("`since` is no cursor of {id}"))
                .fix("pass that of this job's last result"));
        }
        Ok(())
    }

    /// The stored bytes of a stream, for a reader that wants them as they are.
    pub fn raw_output(&self, id: JobId, stream: Stream) -> Result<(OutputReader, State)> {
        let state = self.record(id)?.run.state;
        Ok((self.stored(id, stream)?, state))
    }

    pub fn output(
        &self,
        id: JobId,
        stream: Stream,
        offset: u64,
        max_bytes: usize,
    ) -> Result<OutputPage> {
        let (stored, state) = self.raw_output(id, stream)?;
        let room = max_bytes.clamp(char::MAX.len_utf8(), PAGE_BYTES);
        let read = |offset, most| {
            stored
                .read(offset, most)
                .cannot(format_args!("read the output of {id}"))
        };
        let (start, mut bytes) = read(offset, room + MARGIN_BYTES)?;
        let after = bytes.clone();
        bytes.truncate(fitting(&bytes, room));
        if let (State::Running, Err(cut)) = (state, str::from_utf8(&bytes))
            && cut.error_len().is_none()
        {
            // The rest of the last character is still to be written.
            bytes.truncate(cut.valid_up_to());
        }
        let next_offset = start + bytes.len() as u64;
        // It was redacted as it was stored, but a secret may have been configured since.
        if let Some(redactor) = &self.redactor {
            let margin = start.min(MARGIN_BYTES as u64);
            let before = Some(read(start - margin, margin as usize)?)
                .filter(|(from, bytes)| from + bytes.len() as u64 == start);
            let before = before.map(|(_, bytes)| bytes).unwrap_or_default();
            bytes = redactor.part(
                &[&before[..], &after].concat(),
                before.len()..before.len() + bytes.len(),
            );
        }
        Ok(OutputPage {
            content: String::from_utf8_lossy(&bytes).into_owned(),
            next_offset,
            size: stored.size(),
            truncated: next_offset < stored.size(),
            skipped_bytes: (start > offset).then(|| start - offset),
        })
    }

    pub fn list(&self, filter: &JobFilter, offset: usize, limit: usize) -> Result<JobList> {
        let limit = limit.min(PAGE_JOBS);
        let records = self.store.jobs(&self.visible, filter, offset, limit + 1)?;
        let truncated = records.len() > limit;
        let summary = |job: JobRecord| JobSummary {
            job_id: job.id,
            review: self.review(&job),
            signal: job.run.signal,
            tokens: job.run.agent.as_ref().and_then(AgentReport::tokens),
            requests: if job.server.is_some() {
                job.run.requests
            } else {
                Vec::new()
            },
            state: job.run.state,
            exit_code: job.run.exit_code,
            client: job.client,
            tool: job.tool,
            command: job.command,
            cwd: job.cwd.to_string_lossy().into_owned(),
            started: job.started,
            duration_ms: if job.server.is_some() {
                job.started.elapsed_ms()
            } else {
                job.run.duration_ms
            },
        };
        Ok(JobList {
            jobs: records.into_iter().take(limit).map(summary).collect(),
            truncated,
        })
    }

    fn stored(&self, id: JobId, stream: Stream) -> Result<OutputReader> {
        OutputReader::open(&self.store.job_folder(id), Log::Output(stream))
            .cannot(format_args!("read the output of {id}"))
    }
}

/// Takes `TERM`, `sigterm` or `15`.
pub fn parse_signal(text: &str) -> Result<Signal> {
    let upper = text.trim().to_ascii_uppercase();
    let by_number = upper
        .parse::<i32>()
        .ok()
        .and_then(|number| Signal::try_from(number).ok());
    by_number
        .or_else(|| {
            format!("SIG{}", upper.trim_start_matches("SIG"))
                .parse()
                .ok()
        })
        .ok_or_else(|| {
            Code::InvalidArgument
                .because(format_args!("{text:?} is not a signal"))
                .fix("use one like TERM, KILL, INT or HUP")
        })
}
