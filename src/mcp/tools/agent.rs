//! `NAME_execute`, one for each profile that has an `[agent]` table.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Effect, Tool};
use crate::broker::{Call, Prompt, Timing};
use crate::policy::AccessLevel;
use crate::wire::{JobId, Result, Run, Span};

/// Gives this coding agent a task, which it works on unattended in a fresh sandbox. It can change its workspace
/// (the git work tree that holds cwd, else cwd). $HOME, /tmp and /dev/shm are scratch and are lost when it ends.
///
/// The reply is in agent.answer; check agent.failed. Tasks often take minutes: if state is "running", the job goes
/// on, so follow it with job_wait. job_output has the full transcript.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Execute {
    /// The whole task, since the agent sees nothing of your conversation. At most 1 MiB.
    prompt: String,
    /// The project's folder, within the roots. Default, and start of a relative path: the first root.
    cwd: Option<String>,
    /// Seconds until the work is ended. Default 1800, or the profile's maximum with wait: 0.
    timeout: Option<Span>,
    /// A model name that the agent knows. Default: the agent's own choice.
    model: Option<String>,
    /// The job_id of a finished job of this agent, whose conversation is to go on in the same folder.
    /// For any review run, the work goes on with its view.
    resume: Option<JobId>,
    /// Seconds until this call returns and leaves the job running. Default 50. 0 starts a background job.
    wait: Option<Span>,
    /// Work on a copy-on-write view. The workspace stays as it is until job_apply; job_diff shows the changes.
    review: Option<bool>,
}

impl Tool for Execute {
    type Output = Run;
    const WAITS: bool = true;
    const LEVEL: AccessLevel = AccessLevel::Exec;
    const EFFECT: Effect = Effect::Runs;

    async fn act(self, call: &mut Call) -> Result<Run> {
        let Self { prompt, cwd, timeout, model, resume, wait, review } = self;
        let timing = Timing { timeout, wait: Some(call.patience(wait)) };
        let (model, review) = (model.filter(|model| !model.is_empty()), review.unwrap_or(false));
        call.prompt_agent(Prompt { text: prompt, cwd, model, resume, review, extra_args: Vec::new(), timing }).await
    }
}
