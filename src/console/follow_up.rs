//! A prompt for the agent whose work a page shows.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, State};
use cordon_policy::config::AccessLevel;
use futures_util::FutureExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::reply::Reply;
use crate::api::{self, JobId, Result, Run, Span};
use crate::broker::{Broker, Caller, ToolSpec};
use crate::jobs::{History, Input, PAGE_JOBS};
use crate::operator;
use crate::store::{JobFilter, JobRecord, Visible};
use crate::tools::{Prompt, prompt_agent};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FollowUp {
    prompt: String,
}

/// The agent's job that a prompt about the work of `job` would go to: the latest on its view.
pub fn conversation(history: &History, job: &JobRecord) -> Result<Option<Value>> {
    let on_view = JobFilter {
        view: job.view,
        ..JobFilter::default()
    };
    let others = match job.view {
        Some(_) => history
            .store
            .jobs(&Visible::default(), &on_view, 0, PAGE_JOBS)?,
        None => Vec::new(),
    };
    let latest = others.iter().chain([job]).find(|it| it.run.agent.is_some());
    Ok(latest.map(|it| json!({ "job_id": it.id, "agent": it.run.sandbox.profile })))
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
            .read(move |history| history.record(id))
            .await?;
        let run = match job.run.state {
            api::State::Running => steer(&broker, id, prompt).await?,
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
    operator::call(broker, Caller::console(), &tool, &arguments, |call| {
        prompt_agent(call, prompt).boxed()
    })
    .await
}
