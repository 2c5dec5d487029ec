//! Reading and signalling jobs, whichever process runs them. The job tools and `cordon job` are both this.

use std::time::Duration;

use nix::sys::signal::Signal;

use super::views::view_of;
use super::{Call, Excerpt, sleep_for};
use crate::fileops::{MARGIN_BYTES, PAGE_BYTES, fitting};
use crate::store::{JobRecord, Notice, OutputReader, Store, Visible};
use crate::wire::{Code, Context, JobId, JobList, JobSummary, OutputPage, Result, Review, Run, State, Stream};

const PAGE_JOBS: usize = 100;
/// How often another process's job is looked at.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Long enough for TERM, the grace period and KILL.
const KILL_PATIENCE: Duration = Duration::from_secs(5);
/// Other signals need not end the job, so they get only a moment.
const SIGNAL_PATIENCE: Duration = Duration::from_millis(500);

pub struct History<'a> {
    pub(super) store: &'a Store,
    visible: Visible<'a>,
    call: Option<&'a Call>,
}

impl<'a> History<'a> {
    /// Every job, for the operator.
    pub fn whole(store: &'a Store) -> Self {
        Self { store, visible: Visible::ALL, call: None }
    }

    pub(super) fn of_call(call: &'a Call, visible: Visible<'a>) -> Self {
        Self { store: &call.broker.store, visible, call: Some(call) }
    }

    /// Someone else's job is as absent as one that never was.
    pub(super) fn record(&self, id: JobId) -> Result<JobRecord> {
        let mut record = self.store.job(id)?.filter(|job| self.visible.includes(job)).ok_or_else(|| {
            Code::NotFound
                .because(format_args!("there is no job {id}, or it is past retention"))
                .fix("see the list of jobs")
        })?;
        if let Some(result) = self.watch(id).and_then(|result| result.borrow().clone()) {
            record.run = result;
        }
        record.run.review = self.review(&record);
        if record.run.state == State::Running {
            record.run.duration_ms = record.started.elapsed_ms();
        }
        Ok(record)
    }

    /// The view that job `id` worked on.
    pub fn view(&self, id: JobId) -> Result<JobId> {
        view_of(&self.record(id)?)
    }

    fn review(&self, job: &JobRecord) -> Option<Review> {
        job.view.map(|view| self.store.review(view))
    }

    /// A job that the caller may not only see, but act on.
    pub(super) fn own_record(&self, id: JobId) -> Result<JobRecord> {
        let record = self.record(id)?;
        if self.visible.owner.is_some_and(|owner| owner != record.owner) {
            return Err(
                Code::AccessDenied.because(format_args!("{id} is another client's job, so it can only be read"))
            );
        }
        Ok(record)
    }

    fn watch(&self, id: JobId) -> Option<tokio::sync::watch::Receiver<Option<Run>>> {
        self.call?.broker.jobs.watch(id)
    }

    pub fn status(&self, id: JobId) -> Result<Run> {
        let mut run = self.record(id)?.run;
        // Only a job that was seen to its end has its excerpt in the record.
        if run.usage.is_none() {
            let excerpt =
                |stream| Excerpt::of_stored(&self.stored(id, stream)?).cannot(format_args!("read the output of {id}"));
            Excerpt::fill(&mut run, &excerpt(Stream::Stdout)?, &excerpt(Stream::Stderr)?);
        }
        Ok(run)
    }

    /// Returns when the job has ended or `patience` has run out. The job is not affected.
    pub async fn wait(&self, id: JobId, patience: Option<Duration>) -> Result<Run> {
        let ended = async {
            while self.record(id)?.run.state == State::Running {
                match self.watch(id) {
                    Some(mut result) if result.has_changed().is_ok() => drop(result.wait_for(Option::is_some).await),
                    _ => tokio::time::sleep(POLL_INTERVAL).await,
                }
            }
            Ok(())
        };
        let bounded = async {
            tokio::select! {
                outcome = ended => outcome,
                () = sleep_for(patience) => Ok(()),
            }
        };
        match self.call {
            Some(call) => call.unless_cancelled(bounded).await??,
            None => bounded.await?,
        }
        self.status(id)
    }

    pub async fn kill(&self, id: JobId, signal: Signal) -> Result<Run> {
        if let Some(server) = self.own_record(id)?.server {
            match self.store.notify(server, Notice::Signal(id, signal as i32)) {
                // Its server has just died, which ends the job as well.
                Err(_) if self.record(id)?.server.is_none() => {}
                other => other.cannot(format_args!("reach the server that runs {id}"))?,
            }
        }
        let ends_it = matches!(signal, Signal::SIGTERM | Signal::SIGKILL);
        self.wait(id, Some(if ends_it { KILL_PATIENCE } else { SIGNAL_PATIENCE })).await
    }

    /// The stored bytes of a stream, for a reader that wants them as they are.
    pub fn raw_output(&self, id: JobId, stream: Stream) -> Result<(OutputReader, State)> {
        let state = self.record(id)?.run.state;
        Ok((self.stored(id, stream)?, state))
    }

    pub fn output(&self, id: JobId, stream: Stream, offset: u64, max_bytes: usize) -> Result<OutputPage> {
        let (stored, state) = self.raw_output(id, stream)?;
        let room = max_bytes.clamp(char::MAX.len_utf8(), PAGE_BYTES);
        let read = |offset, most| stored.read(offset, most).cannot(format_args!("read the output of {id}"));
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
        if let Some(call) = self.call {
            let margin = start.min(MARGIN_BYTES as u64);
            let before =
                Some(read(start - margin, margin as usize)?).filter(|(from, bytes)| from + bytes.len() as u64 == start);
            let before = before.map(|(_, bytes)| bytes).unwrap_or_default();
            bytes =
                call.settings.redactor.part(&[&before[..], &after].concat(), before.len()..before.len() + bytes.len());
        }
        Ok(OutputPage {
            content: String::from_utf8_lossy(&bytes).into_owned(),
            next_offset,
            size: stored.size(),
            truncated: next_offset < stored.size(),
            skipped_bytes: (start > offset).then(|| start - offset),
        })
    }

    pub fn list(&self, offset: usize) -> Result<JobList> {
        let records = self.store.jobs(&self.visible, offset, PAGE_JOBS + 1)?;
        let truncated = records.len() > PAGE_JOBS;
        let summary = |job: JobRecord| JobSummary {
            job_id: job.id,
            review: self.review(&job),
            state: job.run.state,
            exit_code: job.run.exit_code,
            client: job.client,
            tool: job.tool,
            command: job.command,
            cwd: job.cwd.to_string_lossy().into_owned(),
            started: job.started,
            duration_ms: if job.server.is_some() { job.started.elapsed_ms() } else { job.run.duration_ms },
        };
        Ok(JobList { jobs: records.into_iter().take(PAGE_JOBS).map(summary).collect(), truncated })
    }

    fn stored(&self, id: JobId, stream: Stream) -> Result<OutputReader> {
        OutputReader::open(&self.store.job_folder(id), stream).cannot(format_args!("read the output of {id}"))
    }
}

/// Takes `TERM`, `sigterm` or `15`.
pub fn parse_signal(text: &str) -> Result<Signal> {
    let upper = text.trim().to_ascii_uppercase();
    let by_number = upper.parse::<i32>().ok().and_then(|number| Signal::try_from(number).ok());
    by_number.or_else(|| format!("SIG{}", upper.trim_start_matches("SIG")).parse().ok()).ok_or_else(|| {
        Code::InvalidArgument
            .because(format_args!("{text:?} is not a signal"))
            .fix("use one like TERM, KILL, INT or HUP")
    })
}
