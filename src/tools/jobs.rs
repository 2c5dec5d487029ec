//! The tools that follow and end jobs.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Effect, Tool};
use crate::broker::Call;
use crate::config::AccessLevel;
use crate::jobs::{parse_signal, report_denials};
use crate::wire::{JobId, JobList, OutputPage, Result, Run, Span, Stream};

const DEFAULT_PAGE_BYTES: usize = 32 << 10;

/// Gives a job's state at once, with the start and end of its output so far.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Status {
    job_id: JobId,
}

impl Tool for Status {
    type Output = Run;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<Run> {
        call.history()?
            .read(move |history| history.status(self.job_id))
            .await
    }
}

/// Waits for a job to end and gives its result. If state is still "running", call again. Waiting
/// never ends the job.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Wait {
    job_id: JobId,
    /// Seconds to wait at most. Default 50.
    wait: Option<Span>,
}

impl Tool for Wait {
    type Output = Run;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<Run> {
        let history = call.history()?;
        let wait = history.wait(self.job_id, Some(call.wait_time(self.wait)));
        let denials = report_denials(history.watch(self.job_id), &call.client.progress);
        tokio::select! {
            biased;
            run = call.unless_cancelled(wait) => run?,
            never = denials => match never {},
        }
    }
}

/// Reads a page of a job's output, also while it runs. For an agent, stdout is the full transcript.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Output {
    job_id: JobId,
    /// Default: stdout.
    stream: Option<Stream>,
    /// In bytes. Pass the last page's next_offset to go on.
    offset: Option<u64>,
    /// Default 32768, and at most 262144.
    max_bytes: Option<usize>,
}

impl Tool for Output {
    type Output = OutputPage;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<OutputPage> {
        let Self {
            job_id,
            stream,
            offset,
            max_bytes,
        } = self;
        let max_bytes = max_bytes.unwrap_or(DEFAULT_PAGE_BYTES);
        call.history()?
            .read(move |history| {
                history.output(
                    job_id,
                    stream.unwrap_or_default(),
                    offset.unwrap_or(0),
                    max_bytes,
                )
            })
            .await
    }
}

/// Lists your jobs, running and finished, newest first and 100 a call.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct List {
    /// How many jobs to pass over.
    offset: Option<usize>,
}

impl Tool for List {
    type Output = JobList;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<JobList> {
        call.history()?
            .read(move |history| history.list(self.offset.unwrap_or(0)))
            .await
    }
}

/// Ends one of your jobs: every process gets TERM, and KILL after 2 seconds. Gives the job's
/// result.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Kill {
    job_id: JobId,
    /// Default: TERM. KILL ends it at once. Any other, such as INT or HUP, is only passed to the
    /// command.
    signal: Option<String>,
}

impl Tool for Kill {
    type Output = Run;
    const IS_WAY_OUT: bool = true;
    const LEVEL: AccessLevel = AccessLevel::Exec;
    const EFFECT: Effect = Effect::Changes;

    async fn act(self, call: &mut Call) -> Result<Run> {
        let signal = parse_signal(self.signal.as_deref().unwrap_or("TERM"))?;
        call.history()?.kill(self.job_id, signal).await
    }
}
