//! `cordon run`: one program in one sandbox. It is its own launcher, and without review it keeps no record.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use serde_json::json;

use super::local::Local;
use super::operator::Operator;
use super::terminal::{Foreground, HeldSignals, Started, Watch};
use super::{OWN_FAILURE, absolute, log, print, small_runtime};
use crate::broker::{Outfit, Overrides, Role, Settings, admit_limits};
use crate::egress::Port;
use crate::plan::{Access, Program};
use crate::policy::{Cpus, Environment, HostRule, Planner, Profile, Purpose, Resolved, Secrets, VariableName};
use crate::sandbox::{Cgroups, Child, Exit, StartError, Unconfined};
use crate::wire::{ByteSize, Code, Context, Result, Run, Span, State};

const PROFILE: &str = "command";
pub const TIMED_OUT: u8 = 124;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
#[command(after_help = "Exits with the program's code, 128+N for a signal, 124 for a time-out, 125 for a failure of \
    cordon's own, and 126 or 127 if the program can't be run or found.")]
pub struct Args {
    /// The sandbox profile
    #[arg(long, default_value = PROFILE, value_name = "P")]
    profile: String,
    /// Start here. Its repository, or else the folder itself, is the workspace
    #[arg(long, value_name = "DIR", value_parser = absolute)]
    cwd: Option<PathBuf>,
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
    /// Work on a copy-on-write view, and leave the changes to `cordon job diff` and `apply`
    #[arg(long)]
    review: bool,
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
        let cgroups = Cgroups::discover();
        let (mut child, init) = Child::launch(cgroups.as_ref().ok())?;
        let mut local = Local::find(config, &self.profile, self.cwd.clone())?;
        self.adjust(&mut local.profile)?;

        admit_limits(&cgroups, &local.profile, false)?;

        let planner = Planner { extra: &self.grants()?, ..local.planner() };
        let planned = planner.plan(Purpose::Program)?;
        let program =
            Program::new(self.argv.clone(), Environment::new(&planner, &planned).into_pairs(), &planner.workspace.cwd);
        let timeout = self.timeout.and_then(Span::unless_zero);
        if self.review || (local.profile.demands_review() && planned.writes_host()) {
            let (config, roots) = (config.map(Path::to_owned), vec![local.roots.first().to_owned()]);
            let settings = Arc::new(Settings::load(&Overrides { config, roots, ..Overrides::default() })?);
            let words: Vec<_> = self.argv.iter().map(|word| word.to_string_lossy()).collect();
            let summary = shlex::try_join(words.iter().map(AsRef::as_ref)).unwrap_or_default();
            let (planned, job) = Operator::start(Arc::clone(&settings), cgroups, Role::Runner)?.review(
                "run",
                summary,
                planned,
                &local.profile,
                None,
            )?;
            return job.run(&mut child, async |child| {
                let outfit = settings.outfit(planned, &local.profile, None)?;
                let foreground = Foreground::new()?;
                foreground.run(self.start(init, child, &outfit, program)?, outfit, timeout).await
            });
        }

        let secrets = Secrets::load(&local.config, &local.account, local.profile.git.remotes.values())?;
        let outfit = Outfit::new(planned, &local.profile, &local.account, &local.config, &secrets)?;
        // The log, the event loop, the handlers and the sweep can wait until the program is starting and a core is free.
        let held = HeldSignals::new()?;
        let started = self.start(init, &child, &outfit, program)?;

        let runtime = small_runtime()?;
        let outcome = runtime.block_on(async {
            let foreground = Foreground::new()?;
            drop(held);
            cgroups.iter().for_each(Cgroups::sweep);
            foreground.run(started, outfit, timeout).await
        });
        // A name look-up that hangs must not hold up the exit.
        runtime.shutdown_background();
        outcome
    }

    fn adjust(&self, profile: &mut Profile) -> Result<()> {
        let limits = &mut profile.limits;
        (limits.memory, limits.pids, limits.cpus) =
            (self.memory.or(limits.memory), self.pids.or(limits.pids), self.cpus.or(limits.cpus));
        profile.network.allow.extend(self.allow_host.iter().cloned());
        profile.network.publish.extend(&self.publish);
        for setting in &self.env {
            let (name, value) =
                setting.split_once('=').map_or((setting.as_str(), None), |(name, value)| (name, Some(value)));
            let name: VariableName =
                name.parse().map_err(|error| Code::InvalidArgument.because(format_args!("--env: {error}")))?;
            profile.env.set.remove(&name);
            match value {
                Some(value) => drop(profile.env.set.insert(name, value.to_owned())),
                None => profile.env.pass.push(name),
            }
        }
        Ok(())
    }

    fn grants(&self) -> Result<Vec<(Resolved, Access)>> {
        let (reads, writes) =
            (self.read.iter().map(|path| (path, Access::Read)), self.write.iter().map(|path| (path, Access::Write)));
        let grant = |(path, access): (&PathBuf, _)| {
            path.metadata().cannot(format_args!("grant {}", path.display()))?;
            Ok((Resolved::new(path), access))
        };
        reads.chain(writes).map(grant).collect()
    }

    fn start(&self, init: Unconfined, child: &Child, outfit: &Outfit<'_>, program: Program) -> Result<Started> {
        let is_asked_for = |port: &&Port| self.publish.iter().any(|asked| asked.get() == port.number());
        if let Some(port) = outfit.ports.iter().filter(is_asked_for).find(|port| port.was_taken) {
            let error =
                Code::Busy.because(format_args!("port {} can't be published: it is in use on the host", port.number()));
            return Err(error.fix("stop what has it, or publish another"));
        }
        let watch = if self.json { Watch::Capture } else { Watch::Errors };
        Started::new(init, child, &outfit.planned.plan, program, watch)
    }
}

pub fn exit_code(run: &Run, exit: Exit) -> ExitCode {
    ExitCode::from(match exit {
        _ if run.state == State::TimedOut => TIMED_OUT,
        Exit::Code(code) => code as u8,
        Exit::Signal(signal) => 128 + signal as u8,
    })
}
