//! `NAME_execute`, one for each profile that has an `[agent]` table.

use std::ffi::OsString;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use tokio::task::block_in_place;

use super::launch::{AgentPart, JobRequest, Timing};
use super::{Effect, Tool, launch};
use crate::agents::{Credential, Install, Invocation, Mode, Request, Resumption, Transcript};
use crate::broker::Call;
use crate::config::AccessLevel;
use crate::wire::{Code, JobId, Result, Run, Span};

/// Gives this coding agent a task, which it works on unattended in a fresh sandbox. It can change
/// its workspace (the git work tree that holds cwd, else cwd). $HOME, /tmp and /dev/shm are scratch
/// and are lost when it ends.
///
/// The reply is in agent.answer; check agent.failed. Tasks often take minutes: if state is
/// "running", the job goes on, so follow it with job_wait. job_output has the full transcript.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Execute {
    /// The whole task, since the agent sees nothing of your conversation. At most 1 MiB.
    prompt: String,
    /// The project's folder, within the roots. Default, and start of a relative path: the first
    /// root.
    cwd: Option<String>,
    /// Seconds until the work is ended. Default 1800, or the profile's maximum with wait: 0.
    timeout: Option<Span>,
    /// A model name that the agent knows. Default: the agent's own choice.
    model: Option<String>,
    /// The job_id of a finished job of this agent, whose conversation is to go on in the same
    /// folder. For any review run, the work goes on with its view.
    resume: Option<JobId>,
    /// Seconds until this call returns and leaves the job running. Default 50. 0 starts a
    /// background job.
    wait: Option<Span>,
    /// Work on a copy-on-write view. The workspace stays as it is until job_apply; job_diff shows
    /// the changes.
    review: Option<bool>,
}

impl Tool for Execute {
    type Output = Run;
    const WAITS: bool = true;
    const LEVEL: AccessLevel = AccessLevel::Exec;
    const EFFECT: Effect = Effect::Runs;

    async fn act(self, call: &mut Call) -> Result<Run> {
        let Self {
            prompt,
            cwd,
            timeout,
            model,
            resume,
            wait,
            review,
        } = self;
        let timing = Timing {
            timeout,
            wait: Some(call.wait_time(wait)),
        };
        let model = model.filter(|model| !model.is_empty());
        let review = review.unwrap_or(false);
        prompt_agent(
            call,
            Prompt {
                text: prompt,
                cwd,
                model,
                resume,
                review,
                extra_args: Vec::new(),
                timing,
            },
        )
        .await
    }
}

/// What `cordon agent` passes too.
pub struct Prompt {
    pub text: String,
    pub cwd: Option<String>,
    pub model: Option<String>,
    pub resume: Option<JobId>,
    pub review: bool,
    /// From the operator, never from an MCP client.
    pub extra_args: Vec<OsString>,
    pub timing: Timing,
}

pub async fn prompt_agent(call: &mut Call, prompt: Prompt) -> Result<Run> {
    let Prompt {
        text,
        cwd,
        model,
        resume,
        review,
        extra_args,
        timing,
    } = prompt;
    let settings = Arc::clone(&call.settings);
    let profile = call.choose_profile(None)?;
    let history = call.history()?;
    let earlier = block_in_place(|| {
        resume
            .map(|id| Resumption::of(&history, id, &profile))
            .transpose()
    })?
    .unwrap_or_default();
    let request = Request {
        mode: Mode::Unattended(&text),
        model: model.as_deref(),
        resume: earlier.conversation,
        extra_args: &extra_args,
    };
    request.check(&profile.name, profile.agent()?)?;

    let cwd = cwd.or_else(|| {
        earlier
            .cwd
            .as_ref()
            .map(|cwd| cwd.to_string_lossy().into_owned())
    });
    let (context, viewing) = launch::locate(
        call,
        Arc::clone(&profile),
        cwd.as_deref(),
        review,
        earlier.view,
    )
    .await?;
    let cwd = &context.workspace.cwd;
    if let Some(earlier) = earlier
        .cwd
        .filter(|earlier| earlier != cwd && request.resume.is_some())
    {
        let error = Code::InvalidArgument.because(format_args!(
            "that conversation works in {}",
            earlier.display()
        ));
        return Err(error.fix("leave `cwd` out"));
    }
    let install = block_in_place(|| Install::locate(&context))?;
    let credential =
        block_in_place(|| Credential::find(&profile, &settings.secrets, &history.store.logins()))?;
    call.confirm(|| {
        format!(
            "Folder: {cwd:?}\nModel: {:?}\nPrompt: {text}",
            request.model().unwrap_or("default")
        )
    })
    .await?;

    let state = block_in_place(|| history.store.staging_dir())?;
    let Invocation {
        spec,
        stdin,
        login,
        redactor,
    } = block_in_place(|| Invocation::new(context, install, credential, &request, &state.path))?;
    let transcript = Transcript::new(profile.agent()?.output, request.model().map(String::from));
    let agent = Some(AgentPart {
        state,
        login,
        transcript,
        redactor,
    });
    launch::run_job(
        call,
        JobRequest {
            stdin,
            viewing,
            agent,
            ..JobRequest::new(spec, text.clone(), timing)
        },
    )
    .await
}
