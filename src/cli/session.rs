//! An agent on the caller's own terminal, for an interactive session or a login. It is a job only under review.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::operator::Operator;
use super::terminal::{Foreground, attachment};
use super::{print, small_runtime};
use crate::agents::{Credential, Install, Invocation, Loan, Mode, Request};
use crate::broker::{Execution, Settings, Site, admit_limits, lock};
use crate::plan::{Attach, Program};
use crate::policy::Profile;
use crate::redact::AnsiStripper;
use crate::sandbox::{Cgroups, Child, Exit, StartError};
use crate::store::{Draft, Store};
use crate::wire::{Context, JobId, Result, Run, Span};

const KEPT_SCREEN_BYTES: usize = 64 << 10;

pub struct Session<'a> {
    pub settings: &'a Arc<Settings>,
    pub store: &'a Store,
    pub profile: &'a Profile,
    pub cwd: &'a Path,
    pub timeout: Option<Span>,
    pub review: bool,
    /// The view to go on with.
    pub view: Option<JobId>,
}

pub struct Finished {
    pub run: Run,
    pub exit: Exit,
    pub state: Draft,
    /// The last of what a login printed, without escape sequences.
    pub screen: String,
}

/// Remembers the end of what passes through it.
#[derive(Clone, Default)]
struct Screen(Arc<Mutex<(AnsiStripper, Vec<u8>)>>);

impl Session<'_> {
    pub fn run(&self, request: &Request<'_>) -> Result<Finished> {
        let Self { settings, store, profile, .. } = self;
        request.check(&profile.name, profile.agent()?)?;
        let site = Site::at(settings, profile, settings.roots.clone(), Some(&self.cwd.to_string_lossy()))?;
        let install = Install::locate(&site.planner())?;
        let is_login = request.mode == Mode::Login;
        let credential = if is_login {
            Credential::NotNeeded
        } else {
            Credential::find(profile, &settings.secrets, &store.logins())?
        };
        let state = store.draft()?;
        let Invocation { planned, argv, environment, uplink, login, notes, .. } =
            Invocation::new(&site.planner(), install, credential, request, &state.path, &settings.redactor)?;
        notes.iter().for_each(print::remark);
        let mut program =
            Program::new(argv, environment.into_pairs(), if is_login { &planned.home } else { &site.workspace.cwd });

        let cgroups = Cgroups::discover();
        admit_limits(&cgroups, profile, false)?;
        let (mut child, init) = Child::launch(cgroups.as_ref().ok())?;
        let screen = Screen::default();
        let attend = async |child: &Child, planned| {
            let loan = match login {
                Some(login) => Some(
                    login
                        .lend(&state.path, || print::remark("waiting for another run that uses the same login"))
                        .await?,
                ),
                None => None,
            };
            let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
            program.streams = [attachment(stdin.as_fd())?, attachment(stdout.as_fd())?, attachment(stderr.as_fd())?];
            let (attached, foreground) = (program.streams, Foreground::new()?);
            let tee = (is_login && attached[1] != Attach::Terminal)
                .then(|| screen.tee())
                .transpose()
                .cannot("make a pipe")?;
            let streams =
                [stdin.as_fd(), tee.as_ref().map_or(stdout.as_fd(), |(pipe, _)| pipe.as_fd()), stderr.as_fd()];

            let (execution, terminal) =
                Execution::of_child((child, init), planned, profile, uplink, program, streams).await?;
            let watcher = screen.clone();
            let watch = Box::new(move |bytes: &[u8]| {
                if is_login {
                    watcher.push(bytes)
                }
            });
            let (mut run, exit) = foreground
                .attend(
                    execution,
                    terminal.map(|master| (master, watch as _)),
                    attached,
                    self.timeout.and_then(Span::unless_zero),
                )
                .await?;
            run.notes.extend(loan.and_then(Loan::settle));
            if let Some((pipe, copier)) = tee {
                drop(pipe);
                let _ = copier.join();
            }
            Ok::<_, StartError>((run, exit))
        };
        let outcome = if self.review || self.view.is_some() || (profile.demands_review() && planned.writes_host()) {
            let operator = Operator::start(Arc::clone(settings), cgroups)?;
            let (planned, job) = operator.review("agent", profile.name.clone(), planned, profile, self.view)?;
            job.run(&mut child, async |child| attend(child, planned).await)
        } else {
            let runtime = small_runtime()?;
            let outcome = runtime.block_on(attend(&child, planned));
            runtime.shutdown_background();
            outcome
        };
        let outcome = outcome.map_err(|error| error.explain(&profile.name));
        let ((run, exit), screen) = (outcome?, String::from_utf8_lossy(&lock(&screen.0).1).into_owned());
        Ok(Finished { run, exit, state, screen })
    }
}

impl Screen {
    fn push(&self, bytes: &[u8]) {
        let (stripper, kept) = &mut *lock(&self.0);
        kept.extend_from_slice(&stripper.push(bytes));
        kept.drain(..kept.len().saturating_sub(KEPT_SCREEN_BYTES));
    }

    /// A pipe that leads to standard output by way of this screen.
    fn tee(&self) -> io::Result<(io::PipeWriter, std::thread::JoinHandle<()>)> {
        let ((mut reader, writer), screen) = (io::pipe()?, self.clone());
        let copier = std::thread::Builder::new().spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = reader.read(&mut buffer) {
                screen.push(&buffer[..length]);
                let _ = io::stdout().write_all(&buffer[..length]).and_then(|()| io::stdout().flush());
            }
        })?;
        Ok((writer, copier))
    }
}
