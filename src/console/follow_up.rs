//! A prompt for the agent whose work a page shows.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, State};
use cordon_policy::config::{AccessLevel, Settings};
use futures_util::FutureExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::reply::Reply;
use crate::api::{self, Code, Context, JobId, Result, Run, Span};
use crate::broker::{Broker, Caller, ToolSpec};
use crate::jobs::{History, Input, PAGE_JOBS};
use crate::operator;
use crate::store::{JobFilter, JobRecord, Visible};
use crate::tools::{Prompt, prompt_agent};

/// In a job's folder: the id of its follow-up.
const NEXT: &str = "follow-up";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FollowUp {
    prompt: String,
}

/// The agent's job that a prompt about the work of `job` would go to, as a page names it.
pub fn conversation(history: &History, job: &JobRecord) -> Result<Option<Value>> {
    let latest = latest(history, job)?;
    Ok(latest.map(|it| json!({ "job_id": it.id, "agent": it.run.sandbox.profile })))
}

/// The latest agent on its view. Without a view, the last of its follow-ups.
fn latest(history: &History, job: &JobRecord) -> Result<Option<JobRecord>> {
    let jobs = if job.view.is_some() {
        let on_view = JobFilter {
            view: job.view,
            ..JobFilter::default()
        };
        history
            .store
            .jobs(&Visible::default(), &on_view, 0, PAGE_JOBS)?
    } else {
        let next = |job: &JobRecord| {
            let id = fs::read_to_string(history.store.job_folder(job.id).join(NEXT)).ok()?;
            history.record(id.parse().ok()?).ok()
        };
        Vec::from_iter(std::iter::successors(Some(history.record(job.id)?), next).last())
    };
    Ok(jobs.into_iter().find(|it| it.run.agent.is_some()))
}

/// Steers the agent of job `id` if that is running, or else resumes it. Answers with the job that
/// has the prompt.
pub async fn send(
    State(broker): State<Arc<Broker>>,
    Path(id): Path<JobId>,
    Json(FollowUp { prompt }): Json<FollowUp>,
) -> Reply {
    Reply::to_the_end(async move {
        let job = History::whole(broker.store())
            .read(move |history| latest(history, &history.record(id)?))
            .await?
            .ok_or_else(|| {
                Code::InvalidArgument.because(format_args!("{id} is no agent's work"))
            })?;
        let run = match job.run.state {
            api::State::Running => steer(&broker, job.id, prompt).await?,
            _ => resume(&broker, &job, prompt).await?,
        };
        Ok(json!({ "job_id": run.job_id }))
    })
    .await
}

async fn steer(broker: &Arc<Broker>, id: JobId, text: String) -> Result<Run> {
    let arguments = json!({ "job_id": id, "text": text });
    let input = Input {
        text,
        keys: Vec::new(),
        eof: false,
    };
    operator::call(
        broker,
        Caller::console(),
        &operator::action("job input"),
        &arguments,
        |call| {
            call.detail.job_id = Some(id);
            async move { call.history()?.send(id, input, None, Duration::ZERO).await }.boxed()
        },
    )
    .await
}

async fn resume(broker: &Arc<Broker>, job: &JobRecord, text: String) -> Result<Run> {
    let Settings { roots, account, .. } = &*broker.settings();
    if roots.holding(&job.cwd, account).is_none() {
        let error = format!("{} is outside this server's roots", job.cwd.display());
        let fix = format!(
            "run `cordon agent {} --resume {}` there",
            job.run.sandbox.profile, job.id
        );
        return Err(Code::NotAllowed.because(error).fix(fix));
    }
    let tool = ToolSpec::new(&job.tool, AccessLevel::Exec, Some(&job.run.sandbox.profile));
    let arguments = json!({ "prompt": text, "resume": job.id });
    let prompt = Prompt {
        text: Some(text),
        resume: Some(job.id),
        wait: Some(Span(Duration::ZERO)),
        // `cordon console` may be ended at any moment.
        detach: true,
        ..Prompt::default()
    };
    let run = operator::call(broker, Caller::console(), &tool, &arguments, |call| {
        prompt_agent(call, prompt).boxed()
    })
    .await?;
    if let Some(id) = run.job_id {
        let note = broker.store().job_folder(job.id).join(NEXT);
        tokio::fs::write(note, id.to_string())
            .await
            .cannot(format_args!("note that {id} has begun"))?;
    }
    Ok(run)
}
