//! From a call to a job: a place among the running, a view if it is to have one, a record, and the
//! wait for a result.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cordon_policy::config::{Profile, Roots, Settings};
use cordon_policy::paths::{Resolved, as_meant, unquoted_name};
use cordon_policy::planner::{self, PlanContext};
use cordon_policy::redact::Redactor;
use cordon_sandbox::plan::Attach;
use tokio::sync::watch;
use tokio::task::block_in_place;

use super::checkpoints::{checkpoint_record, wants_checkpoint};
use crate::agents::{Conversation, Dialogue, LoginFile, Server, Transcript};
use crate::api::text::abridged;
use crate::api::{AuditDetail, Code, Confinement, JobId, Result, Run, Span, State, Timestamp};
use crate::blocking::{sleep_for, unblock};
use crate::broker::{Call, CallerKind};
use crate::jobs::{Awaited, Extension, Job, NewJob, Slot, Subject, Task, report_denials};
use crate::mcp_servers::McpServers;
use crate::net::{Budget, JobIdentity, Uplink};
use crate::review::{JobCheckpoint, Onlooker, ViewChoice, ViewRun};
use crate::run::{RunSpec, Work};
use crate::store::{CallRecord, CheckpointRecord, JobRecord, StagingDir};

/// Of a command or a prompt, in its job's record.
const COMMAND_BYTES: usize = 32 << 10;
/// How long a call that waits for nothing else waits for a place.
const LEAST_WAIT_FOR_A_PLACE: Duration = Duration::from_secs(1);
/// How long it waits to hear whether its run is refused. A set-up that takes longer goes on as a
/// job.
const LEAST_WAIT_FOR_SET_UP: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Default)]
pub struct Timing {
    /// Ends the work.
    pub timeout: Option<Span>,
    /// Ends only the call. Without one, the call waits for the work.
    pub wait: Option<Duration>,
    /// Whether the call also ends when the command seems to wait for input.
    pub ends_at_prompt: bool,
}

/// All that it takes to start a job.
pub struct JobRequest {
    pub spec: RunSpec,
    /// The command or prompt, for the list of jobs.
    pub summary: String,
    pub stdin: Option<String>,
    pub viewing: ViewChoice,
    pub timing: Timing,
    pub agent: Option<AgentPart>,
}

/// What an agent's job has besides.
pub struct AgentPart {
    pub state: StagingDir,
    pub login: Option<LoginFile>,
    pub dialogue: Option<Dialogue>,
    pub transcript: Transcript,
    pub redactor: Arc<Redactor>,
    pub servers: Vec<Server>,
    pub max_tokens: Option<NonZeroU64>,
}

impl JobRequest {
    pub fn new(spec: RunSpec, summary: String, timing: Timing) -> Self {
        Self {
            spec,
            summary,
            stdin: None,
            viewing: ViewChoice::None,
            timing,
            agent: None,
        }
    }
}

/// Where a run works and on which view: the one with the id `resumed`, else a new one if `review`
/// or the profile says so.
pub async fn locate(
    call: &Call,
    profile: Arc<Profile>,
    cwd: Option<&str>,
    also: &[String],
    review: bool,
    resumed: Option<JobId>,
) -> Result<(PlanContext, ViewChoice)> {
    let settings = Arc::clone(&call.settings);
    let roots = call.roots()?;
    let has_cwd = is_given(cwd);
    let cwd = absolute(&settings, &roots, cwd.unwrap_or_default())?;
    let also = also.iter().filter(|path| !path.is_empty());
    let also: Vec<_> = also
        .map(|path| absolute(&settings, &roots, path))
        .collect::<Result<_>>()?;
    let Some(id) = resumed else {
        let known = planner::remembered_workspace(&roots, &cwd).filter(|_| also.is_empty());
        let context = match known {
            Some(workspace) => {
                PlanContext::in_workspace(&settings, profile, roots, &cwd, workspace)
            }
            None => {
                unblock(move || {
                    let also = Vec::from_iter(also.iter().map(|path| as_meant(path)));
                    PlanContext::in_folder(&settings, profile, roots, &as_meant(&cwd))?
                        .with_also(&also)
                })
                .await?
            }
        };
        let context = PlanContext { has_cwd, ..context };
        let viewing = call
            .unless_cancelled(ViewChoice::unless_resumed(review, &context))
            .await??;
        return Ok((context, viewing));
    };
    let viewing = call.broker.views().resume(id).await?;
    let projects = viewing.projects().unwrap_or_default();
    let workspace = projects.first().unwrap_or(&cwd);
    let context = block_in_place(|| {
        let context = PlanContext::in_folder(&settings, profile, roots, workspace)?;
        let mut context = context.with_also(&projects)?.with_also(&also)?;
        // The folder may exist only in the view.
        context.workspace.cwd = Resolved::new(&as_meant(&cwd)).path;
        Result::<_>::Ok(context)
    })?;
    if !context.workspace.cwd.starts_with(workspace) {
        let error =
            Code::InvalidArgument.because(format_args!("that view is of {}", workspace.display()));
        return Err(error.fix("leave `cwd` out"));
    }
    Ok((context, viewing))
}

/// Where a run works, for the person who must agree to it.
pub fn folders_for_consent(context: &PlanContext) -> String {
    let also = context
        .also
        .iter()
        .map(|it| format!("Also: {:?}\n", it.path));
    format!(
        "Folder: {:?}\n{}",
        context.workspace.cwd,
        String::from_iter(also)
    )
}

pub fn onlooker(call: &Call) -> Onlooker {
    Onlooker {
        progress: call.client.progress.clone(),
        cancel: call.client.cancel.clone(),
    }
}

/// Some models fill in every argument, and leave the unused ones empty.
pub fn is_given(cwd: Option<&str>) -> bool {
    cwd.is_some_and(|cwd| !cwd.is_empty())
}

/// A caller's path, with `~` expanded and a relative one started at the first root.
pub fn absolute(settings: &Settings, roots: &Roots, path: &str) -> Result<PathBuf> {
    if path.contains('\0') {
        return Err(Code::InvalidArgument.because("a path can't hold a NUL character"));
    }
    if path.len() >= libc::PATH_MAX as usize {
        return Err(Code::TooLarge.because(format_args!(
            "a path must be shorter than {} bytes",
            libc::PATH_MAX
        )));
    }
    let path = unquoted_name(path.as_ref()).unwrap_or_else(|| path.into());
    Ok(settings.account.absolute(path, roots.first()))
}

/// Starts a job, and waits for it for as long as its timing says.
pub async fn run_job(call: &mut Call, request: JobRequest) -> Result<Run> {
    let began = Instant::now();
    let JobRequest {
        mut spec,
        summary,
        stdin,
        viewing,
        timing,
        agent,
    } = request;
    let timeout = effective_timeout(&mut spec, timing)?;
    // An empty pipe would not do for no input: `rg` takes any pipe for the text to search.
    if let (Work::Program(program), None) = (&mut spec.work, &stdin)
        && program.streams[0] == Attach::Directly
    {
        program.streams[0] = Attach::Null;
    }

    // The place comes first and the plan after it, or the plan would miss what has changed during
    // the wait.
    let slot = take_place(call, timing.wait).await?;
    let redactor = Arc::clone(
        agent
            .as_ref()
            .map_or(&call.settings.redactor, |agent| &agent.redactor),
    );
    let is_awaited = agent.is_none()
        && !spec.is_service()
        && !spec.has_own_terminal()
        && timing
            .wait
            .is_none_or(|wait| wait >= LEAST_WAIT_FOR_A_PLACE);
    let job = add_job(call, &mut spec, &summary, viewing, timeout, agent).await?;

    let id = job.record.id;
    let mut status = job.record.watch();
    // Until the caller has the job's id, any way out of this call ends the job.
    let cancelled = call.client.caller.revoked.child_token();
    let tie = cancelled.clone().drop_guard();
    let runner = Arc::clone(&call.broker.runner);
    let progress = call.client.progress.clone();
    let accepted = job.spawn(
        Task {
            runner,
            spec,
            stdin,
            redactor,
            progress,
            cancelled: cancelled.clone(),
            is_awaited,
        },
        Some(slot),
    );

    let denials = report_denials(Some(status.clone()), &call.client.progress);
    let left = || timing.wait.map(|wait| wait.saturating_sub(began.elapsed()));
    let audit = call.audit.take();
    let history = call.history()?;
    let prompt = async {
        if !timing.ends_at_prompt {
            std::future::pending::<()>().await;
        }
        history.watch_output(id, Awaited::Prompt).await
    };
    let follow = async {
        tokio::select! {
            biased;
            accepted = accepted => accepted.unwrap_or(Ok(()))?,
            () = sleep_for(left().map(|left| left.max(LEAST_WAIT_FOR_SET_UP))) => {}
        }
        let result = tokio::select! {
            biased;
            result = result_within(&mut status, left(), |run| !run.listening.is_empty()) => result?,
            Ok(()) = prompt => None,
        };
        match result {
            // A cancelled call waits for the end, so that nothing of it is left when it returns.
            None if cancelled.is_cancelled() => result_within(&mut status, None, |_| false).await,
            result => Ok(result),
        }
    };
    let relay_cancel = async {
        call.client.cancel.cancelled().await;
        cancelled.cancel();
        std::future::pending().await
    };
    let followed = tokio::select! {
        biased;
        never = relay_cancel => never,
        followed = follow => followed,
        never = denials => match never {},
    };
    match followed {
        Ok(Some(run)) => Ok(run),
        Ok(None) => {
            let run = history.read(move |history| history.status(id)).await?;
            tie.disarm();
            Ok(run)
        }
        Err(refusal) => {
            // The job is gone, so the record is the call's again.
            call.audit = audit;
            Err(refusal)
        }
    }
}

/// Waits for one among `max_running`.
pub(super) async fn take_place(call: &mut Call, wait: Option<Duration>) -> Result<Slot> {
    let jobs = Arc::clone(&call.broker.jobs);
    let limit = call.settings.config.jobs.max_running.get();
    let wait = wait
        .unwrap_or(call.wait_time(None))
        .max(LEAST_WAIT_FOR_A_PLACE);
    jobs.admit()?;
    if jobs.slots.running() + jobs.slots.detached() >= limit {
        call.record().await?;
    }
    let slot = call
        .unless_cancelled(jobs.slots.acquire(limit, wait))
        .await??;
    jobs.admit().map(|()| slot)
}

fn give_budget(call: &Call, spec: &RunSpec, max_tokens: Option<NonZeroU64>) -> Result<()> {
    let writer = call.broker.jobs.writer.clone();
    let budget = Budget::new(&spec.context, max_tokens.map(NonZeroU64::get), writer);
    match &spec.uplink {
        Some(Uplink::Relay(relay)) => drop(relay.budget.set(budget.into())),
        _ if budget.has_limit() && (spec.uplink.is_some() || max_tokens.is_some()) => {
            let error = format!(
                "{} has a limit on its tokens, but cordon does not see its requests",
                spec.context.profile.name
            );
            return Err(Code::NotAllowed
                .because(error)
                .fix("give it a key, or drop the limit"));
        }
        _ => {}
    }
    Ok(())
}

/// Records a job, and puts `spec` on its view. The job completes the call's audit record.
pub async fn add_job(
    call: &mut Call,
    spec: &mut RunSpec,
    summary: &str,
    viewing: ViewChoice,
    timeout: Option<Duration>,
    mut agent: Option<AgentPart>,
) -> Result<Job> {
    if let Some(agent) = &agent {
        give_budget(call, spec, agent.max_tokens)?;
    }
    // Making a view is work, and can take long.
    if !matches!(viewing, ViewChoice::None) {
        call.record().await?;
    }
    let audit = call
        .audit
        .clone()
        .ok_or_else(|| Code::Internal.because("a job's call has no record"))?;
    let is_unwritten = matches!(audit, CallRecord::Unwritten(_));
    let id = call.broker.jobs.fresh_id().await?;
    let mut extensions: Vec<Box<dyn Extension>> = Vec::new();
    // First, since they must have ended when the job's changes are listed.
    if let Some(agent) = agent.as_mut().filter(|it| !it.servers.is_empty()) {
        let servers = std::mem::take(&mut agent.servers);
        extensions.push(Box::new(McpServers::new(
            call,
            id,
            servers,
            &agent.redactor,
            spec,
        )));
    }
    let view_run = call
        .broker
        .views()
        .enter(viewing, id, spec, onlooker(call))
        .await?;
    let view = view_run.as_ref().map(ViewRun::view);
    let report = agent.as_ref().map(|agent| agent.transcript.so_far());
    let steerable = report.as_ref().and_then(|report| report.steerable);
    if let Some(AgentPart {
        state,
        login,
        dialogue,
        transcript,
        ..
    }) = agent
    {
        extensions.push(Box::new(Conversation::new(
            state,
            call.broker.store().agent_folder(id),
            login,
            dialogue,
            transcript,
        )));
    }
    if let Some(view_run) = view_run {
        extensions.push(Box::new(view_run));
    }

    let caller = &call.client.caller;
    spec.job = Some(JobIdentity {
        id,
        owner: caller.owner.clone(),
        client: caller.name.clone(),
        is_service: spec.is_service(),
    });
    let profile = spec.context.profile.name.clone();
    let cwd = match &spec.work {
        Work::Program(program) if program.starts_at_home => &spec.context.account().home.path,
        _ => &spec.context.workspace.cwd,
    };
    let command = call.for_record(summary);
    let record = JobRecord {
        id,
        owner: caller.owner.clone(),
        client: caller.name.clone(),
        tool: call.tool().name.clone(),
        command: JobRecord::summary_of(&command),
        whole_command: abridged(&command, COMMAND_BYTES).into_owned(),
        cwd: cwd.clone(),
        view,
        server: Some(call.broker.jobs.server),
        started: Timestamp::now(),
        run: Run {
            job_id: Some(id),
            agent: report,
            sandbox: Confinement {
                profile: profile.clone(),
                ..Confinement::default()
            },
            ..Run::working_in(spec.context.also.iter().map(|it| &*it.path))
        },
    };
    let mut checkpoint = None;
    if view.is_none() && wants_checkpoint(&spec.context) {
        let record = CheckpointRecord {
            job: Some(id),
            ended: None,
            is_service: spec.is_service(),
            ..checkpoint_record(call, &spec.context, record.command.clone())
        };
        for project in spec.context.workspaces() {
            let checkpoints = Arc::clone(&call.broker.checkpoints);
            let writer = call.broker.jobs.writer.clone();
            let extension =
                JobCheckpoint::new(checkpoints, writer, record.clone(), &spec.context, project);
            checkpoint = extension.known();
            extensions.push(Box::new(extension));
        }
    }
    let new = NewJob {
        record,
        checkpoint,
        audit,
        detail: AuditDetail {
            profile: Some(profile),
            ..AuditDetail::default()
        },
        timeout,
        redactor: Arc::clone(&call.settings.redactor),
        extensions,
        is_service: spec.is_service(),
        takes_input: steerable == Some(true) || spec.has_own_terminal(),
        has_terminal: spec.has_own_terminal(),
        subject: Subject {
            context: spec.context.clone().into(),
            is_unattended_agent: steerable.is_some(),
        },
        is_attended: caller.kind == CallerKind::Operator,
    };
    let job = Job::add(&call.broker.jobs, new).await;
    let job = job.map_err(|error| {
        if is_unwritten {
            Call::unaudited(error)
        } else {
            error
        }
    })?;
    call.audit = Some(CallRecord::Stored(job.record.audit));
    Ok(job)
}

/// Returns the result when the job has ended, or `None` if `wait` passes or it `is_ready` first.
async fn result_within(
    status: &mut watch::Receiver<Run>,
    wait: Option<Duration>,
    is_ready: fn(&Run) -> bool,
) -> Result<Option<Run>> {
    tokio::select! {
        biased;
        run = status.wait_for(|run| run.state != State::Running || is_ready(run)) => {
            let run = run.map_err(|_| Code::Internal.because("cordon lost track of the job"))?;
            Ok((run.state != State::Running).then(|| run.clone()))
        }
        () = sleep_for(wait) => Ok(None),
    }
}

fn effective_timeout(spec: &mut RunSpec, timing: Timing) -> Result<Option<Duration>> {
    let limits = &spec.context.profile.limits;
    let wanted = match timing.timeout {
        Some(Span(Duration::ZERO)) => {
            return Err(Code::InvalidArgument
                .because("`timeout` must be more than 0")
                .fix("leave it out for the default"));
        }
        Some(Span(timeout)) => Some(timeout),
        None if timing.wait == Some(Duration::ZERO)
            || spec.is_service()
            || spec.has_own_terminal() =>
        {
            None
        }
        None => limits.timeout(),
    };
    let timeout = wanted.into_iter().chain(limits.max_timeout()).min();
    if let (Some(asked), Some(given)) = (timing.timeout, timeout.map(Span))
        && asked > given
    {
        spec.notes.push(format!(
            "the timeout of {asked} was cut to the profile's max_timeout of {given}"
        ));
    }
    Ok(timeout)
}
