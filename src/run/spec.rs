//! What a caller wants of a run, and the step from that to a frozen plan.

use std::ffi::OsString;
use std::num::NonZeroU16;
use std::sync::Arc;

use cordon_policy::paths::make_folder;
use cordon_policy::planner;
use cordon_policy::planner::{Environment, PlanContext, Planned, Purpose};
use cordon_sandbox::plan::{Attach, Command, Program};

use super::shared_view::SharedView;
use crate::api::files::FileOp;
use crate::api::{Code, Result};
use crate::blocking::unblock;
use crate::net::{
    BeforeRequest, EgressSpec, JobIdentity, McpHandler, PackageHandler, Port, Uplink,
};
use crate::sandbox::file_command;

pub struct RunSpec {
    pub context: PlanContext,
    pub work: Work,
    /// If the run is a job.
    pub job: Option<JobIdentity>,
    /// If it shares its view with a service or an MCP server.
    pub shared_view: Option<Arc<SharedView>>,
    /// An agent's way to its model.
    pub uplink: Option<Uplink>,
    pub before_request: Vec<BeforeRequest>,
    /// Answers for the user's MCP servers, which work on its view too.
    pub mcp: Option<McpHandler>,
    /// Adds the system packages that it asks for.
    pub packages: Option<PackageHandler>,
    /// The published ports that must be free on the host. For any other that is taken, the run gets
    /// a denial.
    pub required_ports: Vec<NonZeroU16>,
    /// What the caller is to be told with the result.
    pub notes: Vec<String>,
}

pub enum Work {
    Program(ProgramSpec),
    File(FileOp),
}

pub struct ProgramSpec {
    /// Never empty.
    pub argv: Vec<OsString>,
    /// These go on top of the profile's.
    pub variables: Vec<(OsString, OsString)>,
    /// Leaves on the `PATH` only the folders in which no run can have put a program, and leaves out
    /// what runs have installed.
    pub trusted_path_only: bool,
    /// Instead of the call's `cwd`.
    pub starts_at_home: bool,
    pub streams: [Attach; 3],
    /// As `2>&1`, for a job.
    pub merges_output: bool,
    pub is_service: bool,
}

/// A run whose plan has passed the planner's checks. Nothing changes that plan from here on.
pub struct PlannedRun {
    pub(super) run: EgressSpec,
    pub(super) command: Command,
    pub(super) shared_view: Option<Arc<SharedView>>,
    pub(super) notes: Vec<String>,
}

impl PlannedRun {
    pub fn context(&self) -> &Arc<PlanContext> {
        &self.run.context
    }

    pub fn planned(&self) -> &Arc<Planned> {
        &self.run.planned
    }
}

impl ProgramSpec {
    pub fn new(argv: impl IntoIterator<Item: Into<OsString>>) -> Self {
        Self {
            argv: argv.into_iter().map(Into::into).collect(),
            variables: Vec::new(),
            trusted_path_only: false,
            starts_at_home: false,
            streams: [Attach::Directly; 3],
            merges_output: false,
            is_service: false,
        }
    }

    /// One that the job has, and not the caller.
    pub fn give_terminal(&mut self) {
        self.streams = [Attach::NewTerminal; 3];
        self.variables
            .push(("TERM".into(), "xterm-256color".into()));
    }

    fn into_program(mut self, context: &PlanContext, planned: &Planned) -> Program {
        let mut environment = Environment::new(
            context,
            planned,
            self.streams.into_iter().any(Attach::is_terminal),
        );
        if self.trusted_path_only {
            environment.keep_trusted_path(context, planned);
        }
        for (name, value) in self.variables {
            environment.set(name, value);
        }
        Program {
            name: self.argv.remove(0),
            args: self.argv,
            env: environment.into_pairs(),
            cwd: if self.starts_at_home {
                &planned.home
            } else {
                &context.workspace.cwd
            }
            .clone(),
            streams: self.streams,
            is_service: self.is_service,
        }
    }
}

impl RunSpec {
    pub fn new(context: PlanContext, work: Work) -> Self {
        Self {
            context,
            work,
            job: None,
            shared_view: None,
            uplink: None,
            before_request: Vec::new(),
            mcp: None,
            packages: None,
            required_ports: Vec::new(),
            notes: Vec::new(),
        }
    }

    pub fn program(context: PlanContext, program: ProgramSpec) -> Self {
        Self::new(context, Work::Program(program))
    }

    pub fn is_service(&self) -> bool {
        matches!(&self.work, Work::Program(program) if program.is_service)
    }

    pub fn merges_output(&self) -> bool {
        matches!(&self.work, Work::Program(program) if program.merges_output)
    }

    pub fn has_own_terminal(&self) -> bool {
        matches!(&self.work, Work::Program(program) if program.streams[0] == Attach::NewTerminal)
    }

    /// What a message calls the work.
    pub fn name(&self) -> String {
        match &self.work {
            Work::Program(program) => program.argv[0].to_string_lossy().into_owned(),
            Work::File(_) => "the file operation".into(),
        }
    }

    /// Call it when the run has nothing more to wait for: a plan covers only what exists when it is
    /// made.
    pub async fn plan(mut self) -> Result<PlannedRun> {
        if let Work::Program(ProgramSpec {
            trusted_path_only: true,
            ..
        }) = self.work
        {
            self.context.has_installs = false;
        }
        // Whether a port is free has to be tried each time.
        if self.context.profile.network.publish.is_empty()
            && self.context.has_fresh_workspace()
            && let Some(planned) = planner::remembered_plan(&self.context)
            && planned.git.missing_hooks.is_empty()
        {
            return self.with_plan(planned, Vec::new());
        }
        unblock(|| self.plan_afresh()).await
    }

    fn plan_afresh(mut self) -> Result<PlannedRun> {
        let context = &mut self.context;
        context.refresh_workspace()?;
        let mut ports = Vec::new();
        if context.purpose == Purpose::Program {
            ports = Port::of_profile(
                &context.profile,
                &context.workspace.path,
                &context.account().state_folder,
            );
        }
        context.taken_ports = ports
            .iter()
            .filter(|port| port.was_taken)
            .map(|port| port.address)
            .collect();
        let is_taken = |port: &&NonZeroU16| {
            context
                .taken_ports
                .iter()
                .any(|taken| taken.port() == port.get())
        };
        if let Some(port) = self.required_ports.iter().find(is_taken) {
            let error = Code::Busy.because(format_args!(
                "port {port} can't be published: it is in use on the host"
            ));
            return Err(error.fix("stop what has it, or publish another"));
        }

        let mut planned = planner::plan(context)?;
        // With the folder there, the run's hooks are told from those that the user adds meanwhile.
        if !planned.git.missing_hooks.is_empty() {
            planned
                .git
                .missing_hooks
                .iter()
                .for_each(|folder| drop(make_folder(folder)));
            planned = planner::plan(context)?;
        }
        self.with_plan(planned, ports)
    }

    fn with_plan(self, planned: Arc<Planned>, published: Vec<Port>) -> Result<PlannedRun> {
        let Self {
            context,
            work,
            job,
            shared_view,
            uplink,
            before_request,
            mcp,
            packages,
            mut notes,
            ..
        } = self;
        // Its caller has found that it needs no view, but the host has changed since.
        if context.profile.demands_review()
            && context.purpose == Purpose::Program
            && planned.plan.writes_host()
        {
            let error = format!(
                "the profile {} writes only under review",
                context.profile.name
            );
            return Err(Code::NotAllowed.because(error).fix("try again"));
        }
        notes.extend_from_slice(&planned.notes);
        let command = match work {
            Work::Program(program) => Command::Program(program.into_program(&context, &planned)),
            Work::File(operation) => file_command(&operation)?,
        };
        let run = EgressSpec {
            context: Arc::new(context),
            planned,
            job,
            uplink,
            before_request,
            mcp,
            packages,
            published,
        };
        Ok(PlannedRun {
            run,
            command,
            shared_view,
            notes,
        })
    }
}
