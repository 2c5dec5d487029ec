//! `cordon run`: one program in one sandbox. It is its own launcher, and without review or a
//! checkpoint it keeps no record.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use cordon_policy::config::{Cpus, HostRule, Overrides, Profile, Scope, Settings, VariableName};
use cordon_policy::paths::Resolved;
use cordon_policy::planner::PlanContext;
use cordon_sandbox::channel::Exit;
use cordon_sandbox::plan::Access;
use serde_json::json;

use crate::api::{ByteSize, Code, Context, JobId, Result, Run, Span, State};
use crate::cli::attended::{AsJob, Attended, Viewing};
use crate::cli::job_name::JobName;
use crate::cli::output::print;
use crate::cli::terminal::Watch;
use crate::cli::{OWN_FAILURE, absolute, open_store};
use crate::jobs::History;
use crate::review::{ViewChoice, ViewSet};
use crate::run::{ProgramSpec, RunSpec, Runner};
use crate::sandbox::StartError;

const PROFILE: &str = "command";
pub const TIMED_OUT: u8 = 124;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
#[command(
    after_help = "Exits with the program's code, 128+N for a signal, 124 for a time-out, 125 for \
                  a failure of cordon's own, and 126 or 127 if the program can't be run or found."
)]
pub struct Args {
    /// The sandbox profile
    #[arg(long, default_value = PROFILE, value_name = "P")]
    profile: String,
    /// Start here. Its repository, or else the folder itself, is the workspace
    #[arg(long, value_name = "DIR", value_parser = absolute)]
    cwd: Option<PathBuf>,
    /// Have this project count as the workspace too
    #[arg(long, value_name = "DIR", value_parser = absolute)]
    also: Vec<PathBuf>,
    /// End the program after this many seconds
    #[arg(long, value_name = "S")]
    timeout: Option<Span>,
    /// Let it read this too
    #[arg(long, value_name = "PATH", value_parser = absolute)]
    read: Vec<PathBuf>,
    /// Let it write this too
    #[arg(long, value_name = "PATH", value_parser = absolute)]
    write: Vec<PathBuf>,
    /// Let it reach this host, on port 443 unless given
    #[arg(long, value_name = "HOST[:PORT]")]
    allow_host: Vec<HostRule>,
    /// While it listens on this port, so does the host's 127.0.0.1
    #[arg(long, value_name = "PORT")]
    publish: Vec<NonZeroU16>,
    /// Set a variable, or pass on your own
    #[arg(long, value_name = "K[=V]")]
    env: Vec<String>,
    /// Limit its memory, as in 512M
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// Limit its processes and threads
    #[arg(long, value_name = "N")]
    pids: Option<NonZeroU32>,
    /// Limit its CPU time to that of this many cores
    #[arg(long, value_name = "N")]
    cpus: Option<Cpus>,
    /// Work on a frozen copy, and leave the changes to `cordon job diff` and `apply`
    #[arg(long)]
    review: bool,
    /// Save the workspace first, so that `cordon job undo` can take the changes back
    #[arg(long, conflicts_with_all = ["review", "resume"])]
    checkpoint: bool,
    /// Go on with that job's view
    #[arg(long, value_name = "JOB")]
    resume: Option<JobName>,
    /// Capture its output, and print the result as JSON
    #[arg(long)]
    json: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    argv: Vec<OsString>,
}

impl Args {
    pub fn run(self, config: Option<&Path>) -> ExitCode {
        let error = match self.launch(config) {
            Ok((run, exit)) => {
                if self.json {
                    print::json(&run)
                } else {
                    print::aftermath(&run)
                }
                return exit_code(&run, exit);
            }
            Err(error) => error,
        };
        let code = match &error {
            StartError::Program(cause) if cause.kind() == ErrorKind::NotFound => NOT_FOUND,
            StartError::Program(_) => CANNOT_EXECUTE,
            StartError::Sandbox(_) => OWN_FAILURE,
        };
        let error = error.explain(&self.argv[0].to_string_lossy());
        if self.json {
            print::json(&json!({ "error": error }));
        }
        print::failure(&error, code)
    }

    fn launch(&self, config: Option<&Path>) -> Result<(Run, Exit), StartError> {
        // First of all, while this process has one thread and no secret.
        let runner = Runner::for_one_run()?;
        let mut cwd = self.cwd.clone().map_or_else(|| absolute("."), Ok)?;
        let resumed = self.resume.as_ref().map(view_of).transpose()?;
        // The start folder may exist only in the view.
        let mut inner = None;
        let mut also = self.also.clone();
        if let Some((_, projects)) = &resumed {
            let workspace = &projects[0];
            also.splice(..0, projects[1..].iter().cloned());
            let wanted = Resolved::new(&std::mem::replace(&mut cwd, workspace.clone())).path;
            inner = Some(wanted).filter(|it| it.starts_with(workspace));
            if inner.is_none() && self.cwd.is_some() {
                let error = Code::InvalidArgument
                    .because(format_args!("that view is of {}", workspace.display()));
                return Err(error.fix("leave --cwd out").into());
            }
        }
        let overrides = Overrides {
            config: config.map(Path::to_owned),
            around: Some(cwd.clone()),
            also: also.clone(),
            ..Overrides::default()
        };
        let settings = Settings::load(
            &overrides,
            Scope::OneProfile {
                name: &self.profile,
                with_secrets: true,
            },
        )?;
        let profile = Arc::clone(settings.profile(&self.profile)?);
        let context = PlanContext::in_folder(&settings, profile, settings.roots.clone(), &cwd)?;
        let mut context = context.with_also(&also)?;
        // After the project's rules, since a flag counts for more.
        self.adjust(Arc::make_mut(&mut context.profile))?;
        context.workspace.cwd = inner.unwrap_or(context.workspace.cwd);

        let program = ProgramSpec::new(&self.argv);
        let spec = RunSpec::program(
            PlanContext {
                grants: self.grants()?,
                takes_flags: true,
                ..context
            },
            program,
        );
        let attended = Attended {
            runner,
            spec: RunSpec {
                required_ports: self.publish.clone(),
                ..spec
            },
            watch: if self.json {
                Watch::Capture
            } else {
                Watch::Errors
            },
            timeout: self.timeout,
        };
        let viewing = match resumed {
            Some((view, _)) => Viewing::Resumed(view),
            None if self.review || attended.must_be_reviewed()? => Viewing::Chosen(ViewChoice::New),
            None => Viewing::Chosen(ViewChoice::None),
        };
        if viewing.is_review() {
            refuse_writes_beside(&attended.spec.context)?;
        }
        if !viewing.is_review() && attended.spec.context.profile.checkpoint != Some(true) {
            return attended.run();
        }
        let words: Vec<_> = self
            .argv
            .iter()
            .map(|word| word.to_string_lossy())
            .collect();
        let summary = shlex::try_join(words.iter().map(AsRef::as_ref)).unwrap_or_default();
        attended.run_as_job(
            Settings::load(&overrides, Scope::Everything)?,
            AsJob {
                name: "run",
                summary,
                viewing,
                agent: None,
            },
        )
    }

    fn adjust(&self, profile: &mut Profile) -> Result<()> {
        profile.checkpoint = self.checkpoint.then_some(true).or(profile.checkpoint);
        let limits = &mut profile.limits;
        limits.memory = self.memory.or(limits.memory);
        limits.pids = self.pids.or(limits.pids);
        limits.cpus = self.cpus.or(limits.cpus);
        profile
            .network
            .allow
            .extend(self.allow_host.iter().cloned());
        profile.network.publish.extend(&self.publish);
        for setting in &self.env {
            let (name, value) = setting
                .split_once('=')
                .map_or((setting.as_str(), None), |(name, value)| {
                    (name, Some(value))
                });
            let name: VariableName = name
                .parse()
                .map_err(|error| Code::InvalidArgument.because(format_args!("--env: {error}")))?;
            profile.env.set.remove(&name);
            match value {
                Some(value) => drop(profile.env.set.insert(name, value.to_owned())),
                None => profile.env.pass.push(name),
            }
        }
        Ok(())
    }

    fn grants(&self) -> Result<Vec<(Resolved, Access)>> {
        let reads = self.read.iter().map(|path| (path, Access::Read));
        let writes = self.write.iter().map(|path| (path, Access::Write));
        let grant = |(path, access): (&PathBuf, _)| {
            path.metadata()
                .cannot(format_args!("grant {}", path.display()))?;
            Ok((Resolved::new(path), access))
        };
        reads.chain(writes).map(grant).collect()
    }
}

/// Under review, all but the view is read-only.
fn refuse_writes_beside(context: &PlanContext) -> Result<()> {
    let is_beside = |(granted, access): &&(Resolved, Access)| {
        *access == Access::Write
            && context
                .workspaces()
                .all(|it| !granted.path.starts_with(&it.path))
    };
    let Some((granted, _)) = context.grants.iter().find(is_beside) else {
        return Ok(());
    };
    let error = format!(
        "a review run writes only its view, which lacks {}",
        granted.path.display()
    );
    Err(Code::InvalidArgument
        .because(error)
        .fix("name that project with --also, or pass --read"))
}

/// The view that `job` worked on, and its projects.
fn view_of(job: &JobName) -> Result<(JobId, Vec<PathBuf>)> {
    let store = open_store()?;
    let view = History::whole(&store).view(job.find(&store)?)?;
    Ok((view, ViewSet::projects_of(&store, view)?))
}

pub fn exit_code(run: &Run, exit: Exit) -> ExitCode {
    ExitCode::from(match exit {
        _ if run.state == State::TimedOut => TIMED_OUT,
        Exit::Code(code) => code as u8,
        Exit::Signal(signal) => 128 + signal as u8,
    })
}
