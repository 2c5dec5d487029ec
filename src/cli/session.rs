//! An agent on the caller's own terminal, for an interactive session or a login. It is a job only
//! under review.

use std::path::Path;
use std::sync::Arc;

use cordon_policy::config::{Profile, Settings};
use cordon_policy::planner::PlanContext;
use cordon_sandbox::channel::Exit;

use super::attended::{Attended, UnderReview};
use super::output::print;
use super::terminal::{Screen, Watch};
use crate::agents::{Credential, Install, Invocation, Mode, Request};
use crate::api::{JobId, Result, Run, Span};
use crate::run::Runner;
use crate::store::{StagingDir, Store};

pub struct Session<'a> {
    pub settings: &'a Arc<Settings>,
    pub store: &'a Store,
    pub profile: Arc<Profile>,
    pub cwd: &'a Path,
    pub timeout: Option<Span>,
    pub review: bool,
    /// The view to go on with.
    pub view: Option<JobId>,
}

pub struct Finished {
    pub run: Run,
    pub exit: Exit,
    pub state: StagingDir,
    /// The last of what a login printed, without escape sequences.
    pub screen: String,
}

impl Session<'_> {
    pub fn run(self, runner: Arc<Runner>, request: &Request<'_>) -> Result<Finished> {
        let Self {
            settings,
            store,
            profile,
            ..
        } = &self;
        request.check(&profile.name, profile.agent()?)?;
        let context = PlanContext::in_folder(
            settings,
            Arc::clone(profile),
            settings.roots.clone(),
            self.cwd,
        )?;
        let install = Install::locate(&context)?;
        let screen = Screen::default();
        let (credential, watch) = match request.mode {
            Mode::Login => (Credential::NotNeeded, Watch::Output(screen.clone())),
            _ => (
                Credential::find(profile, &settings.secrets, &store.logins())?,
                Watch::Nothing,
            ),
        };
        let state = store.staging_dir()?;
        let Invocation {
            mut spec, login, ..
        } = Invocation::new(context, install, credential, request, &state.path)?;
        // Now, since they are of no use after the session.
        spec.notes.drain(..).for_each(print::remark);

        let login = login.map(|login| (login, state.path.clone()));
        let attended = Attended {
            runner,
            spec,
            watch,
            timeout: self.timeout,
            login,
        };
        let outcome = if self.review || self.view.is_some() || attended.must_be_reviewed()? {
            let review = UnderReview {
                name: "agent",
                summary: profile.name.clone(),
                resumed: self.view,
            };
            attended.run_as_job(Arc::clone(settings), review)
        } else {
            attended.run()
        };
        let (run, exit) = outcome.map_err(|error| error.explain(&profile.name))?;
        Ok(Finished {
            run,
            exit,
            state,
            screen: screen.text(),
        })
    }
}
