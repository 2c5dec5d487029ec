//! From a call to a job: a place among the running, a sandbox, a record, and the wait for a result.

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::call::shorten;
use super::capture::Capture;
use super::execution::{Execution, admit_limits};
use super::job::{Job, Queued, Streams};
use super::pipes::Pipes;
use super::site::Site;
use super::spares::{Built, Recipe};
use super::views::Viewing;
use super::{Call, Outfit, sleep_for};
use crate::agents::{LoginFile, Transcript};
use crate::egress::Uplink;
use crate::plan::{Attach, Command, Program};
use crate::policy::{Environment, Hindsight, Planned, Profile};
use crate::redact::Redactor;
use crate::review::View;
use crate::sandbox::StartError;
use crate::store::{Draft, JobRecord, OutputWriter};
use crate::wire::text::{abridged, name_of};
use crate::wire::{AuditDetail, Code, Confinement, JobId, Result, Run, Span, State, Stream, Timestamp};

const SUMMARY_BYTES: usize = 200;
/// How long a call that waits for nothing else waits for a place.
const LEAST_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
pub struct Timing {
    /// Ends the work.
    pub timeout: Option<Span>,
    /// Ends only the call. Without one, the call waits for the work.
    pub wait: Option<Duration>,
}

/// All that it takes to start a job.
pub struct Launch {
    pub planned: Planned,
    pub program: Program,
    pub stdin: Option<String>,
    /// The command or prompt, for the list of jobs.
    pub summary: String,
    pub notes: Vec<String>,
    pub agent: Option<AgentLaunch>,
    pub viewing: Viewing,
}

pub struct AgentLaunch {
    pub uplink: Option<Uplink>,
    pub transcript: Transcript,
    /// Becomes part of the job's folder.
    pub state: Draft,
    pub login: Option<LoginFile>,
    /// Knows the agent's credentials too.
    pub redactor: Redactor,
}

impl Launch {
    /// `argv` is never empty.
    pub fn new(
        planned: Planned,
        argv: Vec<OsString>,
        environment: Environment,
        cwd: &Path,
        stdin: Option<String>,
        summary: String,
    ) -> Self {
        let mut program = Program::new(argv, environment.into_pairs(), cwd);
        // An empty pipe would not do for no input: `rg` takes any pipe for the text to search.
        if stdin.is_none() {
            program.streams[0] = Attach::Null;
        }
        Self { planned, program, stdin, summary, notes: Vec::new(), agent: None, viewing: Viewing::None }
    }
}

impl Call {
    /// Starts a job, and waits for it for as long as `timing` says.
    pub(super) async fn run_job(&mut self, site: &Site<'_>, mut launch: Launch, timing: Timing) -> Result<Run> {
        let began = Instant::now();
        let timeout = effective_timeout(site, timing, &mut launch.notes)?;
        admit_limits(&self.broker.cgroups, site.profile, self.settings.require_limits)?;
        let (limit, patience) =
            (self.settings.config.jobs.max_running.get(), timing.wait.unwrap_or(self.patience(None)));
        let slot = self.unless_cancelled(self.broker.slots.acquire(limit, patience.max(LEAST_PATIENCE))).await??;

        let id = self.broker.store.fresh_job_id()?;
        let view =
            self.broker.enter_view(std::mem::take(&mut launch.viewing), id, site.profile, &mut launch.planned)?;
        let (run, execution, streams) = match self.start(id, site, launch, view.as_ref()).await {
            Ok(started) => started,
            Err(error) => {
                // If this fails too, the record shows as interrupted once the server has gone.
                let _ = self.broker.store.remove_job(id);
                match view {
                    Some(view) if view.id == id => view.remove(),
                    Some(view) => self.broker.leave_view(view, &mut Run::default()).await,
                    None => {}
                }
                return Err(error);
            }
        };
        let abandoned = CancellationToken::new();
        let (job, mut outcome) = Job::new(self, id, run, view, timeout, abandoned.clone());
        self.broker.work.spawn(job.run(execution, streams, slot));
        self.audit_delegated = true;

        // Until the caller has the job's id, any way out of this call ends the job.
        let tie = abandoned.drop_guard();
        tokio::select! {
            biased;
            _ = outcome.changed() => {}
            () = self.client.cancel.cancelled() => {
                drop(tie);
                let _ = outcome.changed().await;
            }
            () = sleep_for(timing.wait.map(|wait| wait.saturating_sub(began.elapsed()))) => {
                let run = self.history()?.status(id)?;
                tie.disarm();
                return Ok(run);
            }
        }
        let run = outcome.borrow().clone();
        run.ok_or_else(|| Code::Internal.because("cordon lost track of the job, and ended it"))
    }

    /// Makes a review job of a run that the operator attends, and whose output therefore is not kept.
    pub async fn attend(
        &mut self,
        mut planned: Planned,
        profile: &Profile,
        summary: &str,
        view: Option<JobId>,
    ) -> Result<(Planned, Job)> {
        let viewing = match view {
            Some(view) => Viewing::Again(self.broker.open_view(view).await?.into()),
            None => Viewing::New,
        };
        let id = self.broker.store.fresh_job_id()?;
        let view = self.broker.enter_view(viewing, id, profile, &mut planned)?;
        let sandbox = Confinement { profile: profile.name.clone(), ..Confinement::default() };
        let run = Run { job_id: Some(id), sandbox, ..Run::default() };
        self.detail.profile = Some(profile.name.clone());
        self.detail = self.add_job(id, summary, &planned.workspace.cwd, view.as_ref(), run.clone())?;
        self.audit_delegated = true;
        Ok((planned, Job::new(self, id, run, view, None, CancellationToken::new()).0))
    }

    /// Returns what the call's audit record now says.
    fn add_job(&self, id: JobId, summary: &str, cwd: &Path, view: Option<&View>, run: Run) -> Result<AuditDetail> {
        let record = JobRecord {
            id,
            owner: self.client.caller.owner.clone(),
            client: self.client.caller.name.clone(),
            tool: self.tool.name.clone(),
            command: abridged(&shorten(summary, &self.settings.redactor), SUMMARY_BYTES).into_owned(),
            cwd: cwd.to_owned(),
            view: view.map(|view| view.id),
            server: Some(self.broker.id),
            started: Timestamp::now(),
            run,
        };
        let detail = AuditDetail { job_id: Some(id), outcome: name_of(State::Running), ..self.detail.clone() };
        self.broker.store.add_job(&record, self.audit, &detail).map(|()| detail)
    }

    async fn start(
        &mut self,
        id: JobId,
        site: &Site<'_>,
        launch: Launch,
        view: Option<&View>,
    ) -> Result<(Run, Execution, Streams)> {
        let Launch { planned, program, stdin, summary, notes, mut agent, .. } = launch;
        let broker = Arc::clone(&self.broker);
        let (hindsight, recipe) = (
            Hindsight::new(&planned, site.profile),
            Recipe::of(&planned).filter(|_| agent.is_none() && site.profile.limits.disk.is_none()),
        );
        let prepare = async {
            if let Some(recipe) = &recipe
                && let Some(Built { sandbox, loopback, lease, pipes, .. }) = broker.spares.take(recipe).await
            {
                let rest = Planned { caches: Vec::new(), ..planned.clone() };
                let outfit = Outfit { lease, ..self.settings.outfit(rest, site.profile, None)? };
                return Ok((Execution::new((sandbox, loopback), outfit)?, pipes, Some(planned)));
            }
            let uplink = agent.as_mut().and_then(|agent| agent.uplink.take());
            Result::<_>::Ok((self.build(planned, site.profile, uplink).await?, Pipes::new()?, None))
        };
        let (mut execution, pipes, fallback) = self.unless_cancelled(prepare).await??;
        let Pipes { stdin: input, stdout, stderr, inside } = pipes;

        let mut run = Run { job_id: Some(id), sandbox: execution.confinement(), notes, ..Run::default() };
        execution.egress.traffic().show_in(&mut run);
        let detail = self.add_job(id, &summary, &program.cwd, view, run.clone())?;

        let (mut redactor, mut transcript, mut login) = (Arc::clone(&self.settings.redactor), None, None);
        if let Some(agent) = agent {
            agent.state.move_to(&broker.store.agent_folder(id))?;
            (redactor, transcript, login) = (agent.redactor.into(), Some(agent.transcript), agent.login);
        }
        let queued = match login {
            Some(login) => Some(Queued { login, program, inside }),
            None => {
                let name = program.name.to_string_lossy().into_owned();
                let streams = inside.each_ref().map(AsFd::as_fd);
                let started = match fallback {
                    Some(planned) => self.start_in_spare(&mut execution, program, streams, planned, site.profile).await,
                    None => execution.start(program, streams).await,
                };
                started.map_err(|error| error.explain(&name))?;
                None
            }
        };
        self.detail = detail;

        let capture = |pipe, stream| {
            let writer = OutputWriter::new(broker.store.job_folder(id), stream, site.profile.limits.output_bytes());
            (pipe, Capture::new(writer, Arc::clone(&redactor)))
        };
        let (stdout, stderr) = (capture(stdout, Stream::Stdout), capture(stderr, Stream::Stderr));
        Ok((
            run,
            execution,
            Streams {
                stdin: (input, stdin.unwrap_or_default()),
                stdout,
                stderr,
                hindsight,
                transcript,
                queued,
                recipe,
            },
        ))
    }

    async fn build(&self, planned: Planned, profile: &Profile, uplink: Option<Uplink>) -> Result<Execution> {
        let init = self.broker.launcher.launch(&planned.plan.limits)?;
        Execution::prepare(init, self.settings.outfit(planned, profile, uplink)?).await
    }

    /// If the spare turns out to be dead, a sandbox built from `planned` takes its place.
    async fn start_in_spare(
        &self,
        spare: &mut Execution,
        program: Program,
        streams: [BorrowedFd<'_>; 3],
        planned: Planned,
        profile: &Profile,
    ) -> Result<(), StartError> {
        let Some(command) = spare.sandbox.offer(Command::Program(program), streams).await? else { return Ok(()) };
        *spare = self.unless_cancelled(self.build(planned, profile, None)).await??;
        spare.sandbox.start(command, streams).await
    }
}

fn effective_timeout(site: &Site<'_>, timing: Timing, notes: &mut Vec<String>) -> Result<Option<Duration>> {
    let limits = &site.profile.limits;
    let wanted = match timing.timeout {
        Some(Span(Duration::ZERO)) => {
            return Err(Code::InvalidArgument
                .because("`timeout` must be more than 0")
                .fix("leave it out for the default"));
        }
        Some(Span(timeout)) => Some(timeout),
        None if timing.wait == Some(Duration::ZERO) => None,
        None => limits.timeout(),
    };
    let timeout = wanted.into_iter().chain(limits.max_timeout()).min();
    if let (Some(asked), Some(given)) = (timing.timeout, timeout.map(Span))
        && asked > given
    {
        notes.push(format!("the timeout of {asked} was cut to the profile's max_timeout of {given}"));
    }
    Ok(timeout)
}
