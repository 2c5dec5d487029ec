//! The tools that follow and end jobs.

use std::num::NonZeroUsize;

use cordon_policy::config::AccessLevel;
use cordon_policy::paths::{Resolved, as_meant};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Effect, Tool, launch};
use crate::api::{Cursor, JobId, JobList, OutputPage, Result, Run, Span, State, Stream};
use crate::broker::Call;
use crate::jobs::{Awaited, PAGE_JOBS, parse_signal, report_denials};
use crate::store::JobFilter;

const DEFAULT_PAGE_BYTES: usize = 32 << 10;

/// Gives a job's state and output at once. To wait, use job_wait.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Status {
    job_id: JobId,
    /// An earlier result's cursor, for only newer output.
    since: Option<Cursor>,
}

impl Tool for Status {
    type Output = Run;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<Run> {
        call.history()?
            .read(move |history| history.status_since(self.job_id, self.since))
            .await
    }
}

/// Waits for a running job to end, to print until, or to ask for a host. If state is still "running", call again with
/// since. It never ends the job.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Wait {
    job_id: JobId,
    /// Seconds at most. Default 50.
    wait: Option<Span>,
    /// An earlier result's cursor, for only newer output.
    since: Option<Cursor>,
    /// Text to wait for in that output, such as: ready
    until: Option<String>,
}

impl Tool for Wait {
    type Output = Run;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<Run> {
        let history = call.history()?;
        let awaited = self.until.map_or(Awaited::End, |wanted| Awaited::Text {
            wanted,
            typed: String::new(),
        });
        let wait = history.wait_for(
            self.job_id,
            awaited,
            self.since,
            Some(call.wait_time(self.wait)),
        );
        let denials = report_denials(history.watch(self.job_id), &call.client.progress);
        tokio::select! {
            biased;
            run = call.unless_cancelled(wait) => run?,
            never = denials => match never {},
        }
    }
}

/// Reads a job's whole output in pages, for when a result was truncated.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Output {
    job_id: JobId,

    stream: Option<Stream>,
    /// The last page's next_offset.
    offset: Option<u64>,
    /// Default 32768.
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

/// Lists your jobs, newest first, to find an id again.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct List {
    offset: Option<usize>,
    state: Option<State>,
    /// Only those in or beneath this folder.
    cwd: Option<String>,
    /// Default and most: 100.
    limit: Option<NonZeroUsize>,
}

impl Tool for List {
    type Output = JobList;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<JobList> {
        let absolute = |cwd| launch::absolute(&call.settings, &call.roots()?, cwd);
        let folder = self.cwd.as_deref().map(absolute).transpose()?;
        let limit = self.limit.map_or(PAGE_JOBS, NonZeroUsize::get);
        let list = move |history: &crate::jobs::History| {
            let filter = JobFilter {
                state: self.state,
                folder: folder.map(|folder| Resolved::new(&as_meant(&folder)).path),
                ..JobFilter::default()
            };
            history.list(&filter, self.offset.unwrap_or(0), limit)
        };
        call.history()?.read(list).await
    }
}

/// Ends a job or service that you no longer need, and gives its result.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Kill {
    job_id: JobId,
    /// Default TERM, then KILL. Another, such as INT, is only passed on.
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
