//! An agent on the caller's own terminal, for an interactive session or a login. It is a job only under review.

use std::path::Path;
use std::sync::Arc;

use super::operator::Operator;
use super::terminal::{Foreground, Screen, Started, Watch};
use super::{print, small_runtime};
use crate::agents::{Credential, Install, Invocation, Loan, Mode, Request};
use crate::broker::{Role, Settings, Site, admit_limits};
use crate::plan::Program;
use crate::policy::Profile;
use crate::sandbox::{Cgroups, Child, Exit, StartError};
use crate::store::{Draft, Store};
use crate::wire::{JobId, Result, Run, Span};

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
        let program =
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
            let (foreground, watch) =
                (Foreground::new()?, if is_login { Watch::Output(screen.clone()) } else { Watch::Nothing });
            let outfit = settings.outfit(planned, profile, uplink)?;
            let started = Started::new(init, child, &outfit.planned.plan, program, watch)?;
            let (mut run, exit) = foreground.run(started, outfit, self.timeout.and_then(Span::unless_zero)).await?;
            run.notes.extend(loan.and_then(Loan::settle));
            Ok::<_, StartError>((run, exit))
        };
        let outcome = if self.review || self.view.is_some() || (profile.demands_review() && planned.writes_host()) {
            let operator = Operator::start(Arc::clone(settings), cgroups, Role::Runner)?;
            let (planned, job) = operator.review("agent", profile.name.clone(), planned, profile, self.view)?;
            job.run(&mut child, async |child| attend(child, planned).await)
        } else {
            let runtime = small_runtime()?;
            let outcome = runtime.block_on(attend(&child, planned));
            runtime.shutdown_background();
            outcome
        };
        let outcome = outcome.map_err(|error| error.explain(&profile.name));
        let ((run, exit), screen) = (outcome?, screen.text());
        Ok(Finished { run, exit, state, screen })
    }
}
