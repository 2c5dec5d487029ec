//! `cordon job attach`: a job's terminal if it has one, and otherwise its output or its steps.

use std::io::{self, IsTerminal};
use std::time::Duration;

use serde_json::json;

use crate::api::text::{name_of, printable};
use crate::api::{Context, Cursor, HostRequest, JobId, Result, Run, State, Stream};
use crate::cli::output::print;
use crate::cli::{small_runtime, terminal};
use crate::fileops::{PAGE_BYTES, fitting};
use crate::jobs::History;
use crate::operator;

pub(super) const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);

/// Returns the job's result, unless the caller has left before that.
pub fn attach(history: &History, job: JobId) -> Result<Option<Run>> {
    let is_at_terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
    let socket = is_at_terminal.then(|| history.attach(job)).transpose();
    operator::record(
        &history.store,
        "job attach",
        &json!({ "job_id": job }),
        &socket,
    );
    let Some(socket) = socket?.flatten() else {
        return follow(history, job).map(Some);
    };
    print::remark(format_args!("attached to {job}; Ctrl-] leaves it running"));
    let runtime = small_runtime()?;
    if !runtime
        .block_on(terminal::attach(socket))
        .cannot("relay the terminal")?
    {
        print::remark(format_args!(
            "{job} goes on; come back with `cordon job attach {job}`"
        ));
        return Ok(None);
    }
    runtime.block_on(history.wait(job, None)).map(Some)
}

fn follow(history: &History, job: JobId) -> Result<Run> {
    let (mut shown, mut requests) = (Cursor::default(), Vec::new());
    loop {
        let run = history.status_since(job, Some(shown))?;
        match &run.agent {
            Some(agent) if run.screen.is_none() && (shown.steps > 0 || !agent.steps.is_empty()) => {
                for step in &agent.steps {
                    print::line(format_args!("{}: {}", name_of(step.kind), step.text));
                }
                shown = run.cursor.unwrap_or(shown);
            }
            // Its first step is still to come.
            Some(agent) if agent.steerable.is_some() => {}
            _ => {
                shown.stdout = copy_output(history, job, Stream::Stdout, shown.stdout)?.0;
                shown.stderr = copy_output(history, job, Stream::Stderr, shown.stderr)?.0;
            }
        }
        let is_new = |request: &&HostRequest| !requests.contains(*request);
        run.requests.iter().filter(is_new).for_each(print::request);
        if run.state != State::Running {
            return history.status(job);
        }
        requests = run.requests;
        std::thread::sleep(FOLLOW_INTERVAL);
    }
}

/// Prints what is stored from `offset` on. Returns its end, and the job's state before that.
pub(super) fn copy_output(
    history: &History,
    job: JobId,
    stream: Stream,
    mut offset: u64,
) -> Result<(u64, State)> {
    let (stored, state) = history.raw_output(job, stream)?;
    while offset < stored.size() {
        let (start, mut bytes) = stored
            .read(offset, PAGE_BYTES + 1)
            .cannot(format_args!("read the output of {job}"))?;
        bytes.truncate(fitting(&bytes, PAGE_BYTES));
        if start > offset {
            print::remark(format_args!(
                "{} bytes were dropped here, at the profile's output limit",
                start - offset
            ));
        }
        offset = start + bytes.len().max(1) as u64;
        if io::stdout().is_terminal() {
            bytes = printable(&String::from_utf8_lossy(&bytes), true).into_bytes();
        }
        print::bytes(&bytes);
    }
    Ok((offset, state))
}
