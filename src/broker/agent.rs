//! Turns a prompt for an agent into a job, and says which agents are ready.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use schemars::JsonSchema;
use serde::Serialize;
use tokio::task::block_in_place;

use super::helper::Helper;
use super::launch::{AgentLaunch, Launch, Timing};
use super::site::Site;
use super::{Broker, Call, History, lock};
use crate::agents::{Credential, Install, Invocation, Mode, Request, Resume, Transcript};
use crate::plan::Program;
use crate::policy::{Profile, Resolved};
use crate::wire::{AgentReport, Code, JobId, Result, Run, State};

const VERSION_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Prompt {
    pub text: String,
    pub cwd: Option<String>,
    pub model: Option<String>,
    pub resume: Option<JobId>,
    pub review: bool,
    pub extra_args: Vec<OsString>,
    pub timing: Timing,
}

#[derive(Serialize, JsonSchema)]
pub struct AgentStatus {
    /// Whether it is installed.
    pub available: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    pub credentials: bool,
    /// What keeps it from running, and how to fix that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

/// What each program said that its version is, and when the program had last been changed.
#[derive(Default)]
pub struct Versions(Mutex<HashMap<PathBuf, (SystemTime, Option<String>)>>);

/// What an earlier job hands on to the one that resumes it.
#[derive(Default)]
pub struct Sequel {
    /// Absent if the job was another program's run on a view.
    pub conversation: Option<Resume>,
    pub view: Option<JobId>,
    pub cwd: Option<PathBuf>,
}

impl History<'_> {
    /// What the agent of `profile` goes on with when it resumes job `id`.
    pub fn sequel(&self, id: JobId, profile: &Profile) -> Result<Sequel> {
        let record = self.own_record(id)?;
        let state = self.store.agent_folder(id);
        if record.run.state == State::Running {
            return Err(Code::Busy.because(format_args!("{id} is still running")).fix("wait for it to end"));
        }
        let is_conversation = record.run.sandbox.profile == profile.name && state.exists();
        if !is_conversation && record.view.is_none() {
            return Err(Code::InvalidArgument.because(format_args!("{id} is not a conversation with {}", profile.name)));
        }
        let AgentReport { session_id: session, model, .. } = record.run.agent.unwrap_or_default();
        let conversation = is_conversation.then_some(Resume { session, model, state });
        Ok(Sequel { conversation, view: record.view, cwd: Some(record.cwd) })
    }
}

impl Call {
    pub async fn prompt_agent(
        &mut self,
        Prompt { text, cwd, model, resume, review, extra_args, timing }: Prompt,
    ) -> Result<Run> {
        let (settings, broker) = (Arc::clone(&self.settings), Arc::clone(&self.broker));
        let profile = self.choose_profile(&settings, None)?;
        let Sequel { conversation: resume, view, cwd: earlier_cwd } =
            resume.map(|id| self.history()?.sequel(id, profile)).transpose()?.unwrap_or_default();
        let request =
            Request { mode: Mode::Unattended(&text), model: model.as_deref(), resume, extra_args: &extra_args };
        request.check(&profile.name, profile.agent()?)?;

        let cwd = cwd.or_else(|| earlier_cwd.as_ref().map(|cwd| cwd.to_string_lossy().into_owned()));
        let (site, viewing) = self.site_of_run(&settings, profile, cwd.as_deref(), review, view).await?;
        let cwd = &site.workspace.cwd;
        if let Some(earlier) = earlier_cwd.filter(|earlier| earlier != cwd && request.resume.is_some()) {
            let error = Code::InvalidArgument.because(format_args!("that conversation works in {}", earlier.display()));
            return Err(error.fix("leave `cwd` out"));
        }
        let install = block_in_place(|| Install::locate(&site.planner()))?;
        let credential = Credential::find(profile, &settings.secrets, &broker.store.logins())?;
        self.confirm(|| format!("Folder: {cwd:?}\nModel: {:?}\nPrompt: {text}", request.model().unwrap_or("default")))
            .await?;

        let (state, redactor) =
            (broker.store.draft()?, settings.redactor.with(credential.secrets()?.iter().map(String::as_str)));
        let Invocation { planned, argv, environment, stdin, uplink, login, notes } =
            block_in_place(|| Invocation::new(&site.planner(), install, credential, &request, &state.path, &redactor))?;
        let agent = Some(AgentLaunch {
            uplink,
            transcript: Transcript::new(profile.agent()?.output, request.model().map(String::from)),
            state,
            login,
            redactor,
        });
        self.run_job(
            &site,
            Launch { agent, notes, viewing, ..Launch::new(planned, argv, environment, cwd, stdin, text.clone()) },
            timing,
        )
        .await
    }

    pub async fn agent_statuses(&self) -> BTreeMap<String, AgentStatus> {
        join_all(self.settings.agents().map(|profile| self.agent_status(profile))).await.into_iter().collect()
    }

    async fn agent_status(&self, profile: &Profile) -> (String, AgentStatus) {
        let settings = &self.settings;
        let found = Site::of_file(settings, profile, settings.roots.clone(), settings.roots.first())
            .and_then(|site| Ok((block_in_place(|| Install::locate(&site.planner()))?, site)));
        let credential = Credential::find(profile, &settings.secrets, &self.broker.store.logins());
        let problem = found.as_ref().err().or(credential.as_ref().err()).map(ToString::to_string);
        let (available, credentials) = (found.is_ok(), credential.is_ok());
        let version = match found {
            Ok((install, site)) => self.broker.agent_version(site, install).await,
            Err(_) => None,
        };
        (profile.name.clone(), AgentStatus { available, version, credentials, problem })
    }
}

impl Broker {
    async fn agent_version(&self, site: Site<'_>, install: Install) -> Option<String> {
        let program = Resolved::new(Path::new(install.command.last()?)).path;
        let changed = program.metadata().and_then(|metadata| metadata.modified()).ok()?;
        if let Some((_, version)) = lock(&self.versions.0).get(&program).filter(|(then, _)| *then == changed) {
            return version.clone();
        }
        let said = self.ask_version(site, install).await.ok()?;
        let mut words = said.split_whitespace().map(|word| word.trim_start_matches('v'));
        let version = words
            .find(|word| word.starts_with(|first: char| first.is_ascii_digit()) && word.contains('.'))
            .map(String::from);
        lock(&self.versions.0).insert(program, (changed, version.clone()));
        version
    }

    /// Runs `--version` in a sandbox that has no workspace, network or credentials.
    async fn ask_version(&self, site: Site<'_>, install: Install) -> Result<String> {
        let (profile, state) = (site.profile.without_data(), self.store.draft()?);
        let site = Site { profile: &profile, ..site };
        let Invocation { planned, argv, environment, .. } = Invocation::new(
            &site.planner(),
            install,
            Credential::NotNeeded,
            &Request::plain(Mode::Version),
            &state.path,
            &site.settings.redactor,
        )?;
        let program = Program::new(argv, environment.into_pairs(), &planned.home);
        let said = self
            .run_helper(Helper { plan: &planned.plan, program, input: &[], output: None, patience: VERSION_TIMEOUT })
            .await?;
        Ok(String::from_utf8_lossy(&said.output).into_owned())
    }
}
