//! `NAME_execute`, one for each profile that has an `[agent]` table.

use std::ffi::OsString;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::sync::Arc;

use cordon_policy::config::AccessLevel;
use cordon_policy::planner::PlanContext;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use super::checkpoints::find_checkpoint;
use super::launch::{AgentPart, JobRequest, Timing};
use super::{Effect, Tool, detach, launch};
use crate::agents::{Credential, Install, Invocation, Mode, Request, Resumption};
use crate::api::name::shown;
use crate::api::{CheckpointId, Code, JobId, Result, Run, Span};
use crate::broker::Call;
use crate::review::ViewChoice;
use crate::run::Work;

/// Use it to hand over a whole coding task, done unattended in a sandbox that can write cwd's
/// workspace. See agent.answer and agent.failed. If state is "running", use job_wait or job_input.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Execute {
    /// The task. It sees nothing else of your conversation.
    prompt: String,
    /// The project to work in, from the first root.
    cwd: Option<String>,
    /// Further projects to work in.
    also: Option<Vec<String>>,
    /// Seconds until it is ended. Default 1800.
    timeout: Option<Span>,
    /// A name that this agent knows. Default: its own.
    model: Option<String>,
    /// A job_id, to go on with its conversation or view.
    resume: Option<JobId>,
    /// Seconds until the call returns. Default 50.
    wait: Option<Span>,
    /// Change nothing until job_apply.
    review: Option<bool>,
    /// Ends it at this many, in and out.
    max_tokens: Option<NonZeroU64>,
    /// The job outlasts this server.
    detach: Option<bool>,
}

impl Tool for Execute {
    type Output = Run;
    const WAITS: bool = true;
    const LEVEL: AccessLevel = AccessLevel::Exec;
    const EFFECT: Effect = Effect::Runs;

    async fn act(self, call: &mut Call) -> Result<Run> {
        let prompt = Prompt {
            text: Some(self.prompt),
            cwd: self.cwd,
            also: self.also.unwrap_or_default(),
            model: self.model,
            resume: self.resume,
            review: self.review.unwrap_or(false),
            max_tokens: self.max_tokens,
            timeout: self.timeout,
            wait: Some(Span(call.wait_time(self.wait))),
            detach: self.detach.unwrap_or(false),
            from: None,
            extra_args: Vec::new(),
        };
        prompt_agent(call, prompt).await
    }
}

/// What `cordon agent` passes too.
#[derive(Default, Serialize, Deserialize)]
pub struct Prompt {
    /// Without one, the agent is interactive, on a terminal of the job's.
    pub text: Option<String>,
    pub cwd: Option<String>,
    pub also: Vec<String>,
    pub model: Option<String>,
    pub resume: Option<JobId>,
    pub review: bool,
    pub max_tokens: Option<NonZeroU64>,
    pub timeout: Option<Span>,
    /// Without one, the call waits for the end.
    pub wait: Option<Span>,
    #[serde(skip)]
    pub detach: bool,
    /// This and the next are from the operator, never from an MCP client.
    pub from: Option<CheckpointId>,
    pub extra_args: Vec<OsString>,
}

pub async fn prompt_agent(call: &mut Call, prompt: Prompt) -> Result<Run> {
    let detached = prompt
        .detach
        .then(|| serde_json::json!({ "agent": prompt }));
    if detached.is_some() {
        detach::admit(call)?;
    }
    let Prompt {
        text,
        cwd,
        also,
        model,
        resume,
        review,
        max_tokens,
        timeout,
        wait,
        from,
        extra_args,
        ..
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
        mode: text.as_deref().map_or(Mode::Interactive, Mode::Unattended),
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
        &[earlier.also, also].concat(),
        review,
        earlier.view,
    )
    .await?;
    let from = block_in_place(|| {
        from.map(|id| find_checkpoint(&history.store, id))
            .transpose()
    })?;
    let viewing = from.map_or(viewing, |record| ViewChoice::From(record.into()));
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
    block_in_place(|| require_project(&context))?;
    call.confirm(|| {
        format!(
            "{}Model: {:?}\n{}Prompt: {}",
            launch::folders_for_consent(&context),
            request.model().unwrap_or("default"),
            detached.as_ref().map_or("", |_| detach::FOR_CONSENT),
            text.as_deref().unwrap_or_default(),
        )
    })
    .await?;
    if let Some(work) = detached {
        drop(viewing);
        return detach::hand_over(call, work, wait).await;
    }

    let state = block_in_place(|| history.store.staging_dir())?;
    let Invocation {
        mut spec,
        stdin,
        dialogue,
        login,
        redactor,
        servers,
    } = block_in_place(|| Invocation::new(context, install, credential, &request, &state.path))?;
    if let (None, Work::Program(program)) = (&text, &mut spec.work) {
        program.give_terminal();
    }
    let transcript = request.transcript(profile.agent()?, dialogue.as_ref(), &redactor);
    let agent = Some(AgentPart {
        state,
        login,
        dialogue,
        transcript,
        redactor,
        servers,
        max_tokens,
    });
    let timing = Timing {
        timeout,
        wait: wait.map(|wait| wait.0),
        ends_at_prompt: false,
    };
    let summary = text.unwrap_or_else(|| profile.name.clone());
    launch::run_job(
        call,
        JobRequest {
            stdin,
            viewing,
            agent,
            ..JobRequest::new(spec, summary, timing)
        },
    )
    .await
}

/// Without `cwd`, an agent would read every project and send it to its model.
fn require_project(context: &PlanContext) -> Result<()> {
    const MAX_NAMED: usize = 30;
    if context.has_cwd {
        return Ok(());
    }
    let root = &context.workspace.path;
    let projects = context.projects(&|folder| folder.starts_with(root));
    if projects.is_empty() {
        return Ok(());
    }
    let name = |top: &PathBuf| shown(top.strip_prefix(root).unwrap_or(top));
    let mut names: Vec<_> = projects.iter().take(MAX_NAMED).map(name).collect();
    let more = projects.len() - names.len();
    names.extend((more > 0).then(|| format!("and {more} more")));
    let error = format!(
        "an agent needs `cwd`, since {} holds these projects: {}",
        root.display(),
        names.join(", ")
    );
    Err(Code::InvalidArgument
        .because(error)
        .fix("pass one as `cwd`, or \".\" for all of them"))
}
