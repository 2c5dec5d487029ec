//! `NAME_execute`, one for each profile that has an `[agent]` table.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use cordon_policy::config::AccessLevel;
use cordon_policy::planner::PlanContext;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::task::block_in_place;

use super::launch::{AgentPart, JobRequest, Timing};
use super::{Effect, Tool, launch};
use crate::agents::{Credential, Install, Invocation, Mode, Request, Resumption, Transcript};
use crate::api::name::shown;
use crate::api::{AgentReport, Code, JobId, Result, Run, Span};
use crate::broker::Call;
use crate::review::ViewChoice;
use crate::store::CheckpointRecord;

/// Use it to hand over a whole coding task, done unattended in a sandbox that can write cwd's
/// workspace. See agent.answer and agent.failed. If state is "running", use job_wait or job_input.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Execute {
    /// It sees nothing else of your conversation.
    prompt: String,
    cwd: Option<String>,
    /// Seconds. Default 1800.
    timeout: Option<Span>,
    model: Option<String>,
    /// A job_id, to go on with its conversation or view.
    resume: Option<JobId>,
    /// As for exec.
    wait: Option<Span>,
    /// Change nothing until job_apply.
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
            ends_at_prompt: false,
        };

        let review = review.unwrap_or(false);
        prompt_agent(
            call,
            Prompt {
                text: prompt,
                cwd,
                model,
                resume,
                review,
                from: None,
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
    /// This and the next are from the operator, never from an MCP client.
    pub from: Option<CheckpointRecord>,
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
        from,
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
            "Folder: {cwd:?}\nModel: {:?}\nPrompt: {text}",
            request.model().unwrap_or("default")
        )
    })
    .await?;

    let state = block_in_place(|| history.store.staging_dir())?;
    let Invocation {
        spec,
        stdin,
        dialogue,
        login,
        redactor,
    } = block_in_place(|| Invocation::new(context, install, credential, &request, &state.path))?;
    let so_far = AgentReport {
        model: request.model().map(String::from),
        // So that it can be resumed again, even if it is ended before it has said anything.
        session_id: request
            .resume
            .as_ref()
            .and_then(|resume| resume.session.clone()),
        steerable: Some(
            dialogue
                .as_ref()
                .is_some_and(|dialogue| dialogue.steering.is_some()),
        ),
        ..AgentReport::default()
    };
    let transcript = Transcript::new(profile.agent()?.output, so_far, Arc::clone(&redactor));
    let agent = Some(AgentPart {
        state,
        login,
        dialogue,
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
