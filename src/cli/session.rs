//! An agent on the caller's own terminal, for an interactive session or a login. A session is a job,
//! unless it has neither a view nor checkpoints.

use std::path::Path;
use std::sync::Arc;

use cordon_policy::config::{Profile, Settings};
use cordon_policy::planner::PlanContext;
use cordon_sandbox::channel::Exit;

use super::attended::{AsJob, Attended, Viewing};
use super::output::print;
use super::terminal::{Screen, Watch};
use crate::agents::{Credential, Install, Invocation, Mode, Request};
use crate::api::{JobId, Result, Run, Span};
use crate::review::ViewChoice;
use crate::run::Runner;
use crate::store::{CheckpointRecord, StagingDir, Store};

pub struct Session<'a> {
    pub settings: &'a Arc<Settings>,
    pub store: &'a Store,
    pub profile: Arc<Profile>,
    pub cwd: &'a Path,
    pub timeout: Option<Span>,
    pub review: bool,
    /// The view to go on with.
    pub view: Option<JobId>,
    /// The checkpoint at which a new view is to start.
    pub from: Option<CheckpointRecord>,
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
        let viewing = match (self.view, self.from.clone()) {
            (Some(view), _) => Viewing::Resumed(view),
            (_, Some(record)) => Viewing::Chosen(ViewChoice::From(record.into())),
            _ if self.review || attended.must_be_reviewed()? => Viewing::Chosen(ViewChoice::New),
            _ => Viewing::Chosen(ViewChoice::None),
        };
        let has_checkpoints =
            !matches!(request.mode, Mode::Login) && profile.checkpoint != Some(false);
        let outcome = if has_checkpoints || viewing.is_review() {
            let job = AsJob {
                name: "agent",
                summary: profile.name.clone(),
                viewing,
            };
            attended.run_as_job(Arc::clone(settings), job)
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
