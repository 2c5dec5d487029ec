//! An agent on the caller's own terminal, for an interactive session or a login.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordon_policy::config::{Profile, Settings};
use cordon_policy::planner::PlanContext;
use cordon_sandbox::channel::Exit;

use super::attended::{AsJob, Attended, Viewing};
use super::output::print;
use super::terminal::{Screen, Watch};
use crate::agents::{Credential, Install, Invocation, Mode, Request};
use crate::api::{Result, Run, Span};
use crate::review::ViewChoice;
use crate::run::Runner;
use crate::store::{StagingDir, Store};
use crate::tools::AgentPart;

pub struct Session<'a> {
    /// It has cloned the run's init.
    pub runner: Arc<Runner>,
    pub settings: &'a Arc<Settings>,
    pub store: &'a Store,
    pub profile: Arc<Profile>,
    pub cwd: &'a Path,
    pub also: &'a [PathBuf],
}

pub struct LoggedIn {
    pub run: Run,
    pub exit: Exit,
    pub state: StagingDir,
    /// The last of what it printed, without escape sequences.
    pub screen: String,
}

impl Session<'_> {
    /// It is a job, so it can be resumed.
    pub fn converse(
        self,
        request: &Request<'_>,
        mut viewing: Viewing,
        timeout: Option<Span>,
        max_tokens: Option<NonZeroU64>,
    ) -> Result<(Run, Exit)> {
        let (invocation, state) = self.invoke(request)?;
        let Invocation {
            spec,
            login,
            redactor,
            servers,
            ..
        } = invocation;
        let attended = Attended {
            runner: self.runner,
            spec,
            watch: Watch::Nothing,
            timeout,
        };
        if !viewing.is_review() && attended.must_be_reviewed()? {
            viewing = Viewing::Chosen(ViewChoice::New);
        }
        let agent = AgentPart {
            state,
            login,
            dialogue: None,
            transcript: request.transcript(self.profile.agent()?, None, &redactor),
            redactor,
            servers,
            max_tokens,
        };
        let job = AsJob {
            name: "agent",
            summary: self.profile.name.clone(),
            viewing,
            agent: Some(agent),
        };
        let outcome = attended.run_as_job(Arc::clone(self.settings), job);
        outcome.map_err(|error| error.explain(&self.profile.name))
    }

    pub fn log_in(self) -> Result<LoggedIn> {
        let (Invocation { spec, .. }, state) = self.invoke(&Request::plain(Mode::Login))?;
        let screen = Screen::default();
        let watch = Watch::Output(screen.clone());
        let attended = Attended {
            runner: self.runner,
            spec,
            watch,
            timeout: None,
        };
        let (run, exit) = attended
            .run()
            .map_err(|error| error.explain(&self.profile.name))?;
        Ok(LoggedIn {
            run,
            exit,
            state,
            screen: screen.text(),
        })
    }

    fn invoke(&self, request: &Request<'_>) -> Result<(Invocation, StagingDir)> {
        let Self {
            settings,
            store,
            profile,
            cwd,
            ..
        } = self;
        request.check(&profile.name, profile.agent()?)?;
        let roots = settings.roots.clone();
        let context = PlanContext::in_folder(settings, Arc::clone(profile), roots, cwd)?
            .with_also(self.also)?;
        let install = Install::locate(&context)?;
        let credential = match request.mode {
            Mode::Login => Credential::NotNeeded,
            _ => Credential::find(profile, &settings.secrets, &store.logins())?,
        };
        let state = store.staging_dir()?;
        let mut invocation = Invocation::new(context, install, credential, request, &state.path)?;
        // Now, since they are of no use after the session.
        invocation.spec.notes.drain(..).for_each(print::remark);
        Ok((invocation, state))
    }
}
