//! Turns a prompt for an agent into a job.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use super::Call;
use super::commands::{launch, reject_nul};
use super::job::{Launch, Timing};
use super::site::Site;
use crate::agents::{Credential, Install, Transcript};
use crate::plan::Access;
use crate::policy::{Environment, Profile, Purpose};
use crate::wire::{Code, Result, Run};

const MAX_PROMPT_BYTES: usize = 1 << 20;

pub struct Prompt {
    pub text: String,
    pub cwd: Option<String>,
    pub model: Option<String>,
    pub timing: Timing,
}

#[derive(Serialize, JsonSchema)]
pub struct AgentStatus {
    /// Whether it is installed.
    available: bool,
    credentials: bool,
    /// What keeps it from running, and how to fix that.
    #[serde(skip_serializing_if = "Option::is_none")]
    problem: Option<String>,
}

impl Call {
    pub async fn prompt_agent(&mut self, Prompt { text, cwd, model, timing }: Prompt) -> Result<Run> {
        let settings = Arc::clone(&self.settings);
        let profile = self.choose_profile(&settings, None)?;
        let agent = profile.agent()?;
        if text.trim().is_empty() {
            return Err(Code::InvalidArgument.because("the prompt is empty"));
        }
        if text.len() > MAX_PROMPT_BYTES {
            return Err(Code::TooLarge
                .because("the prompt is longer than the limit of 1 MiB")
                .fix("put the material in a file"));
        }
        model.iter().try_for_each(|model| reject_nul("`model`", model))?;

        let mut site = Site::at(&settings, profile, self.roots()?, cwd.as_deref())?;
        let install = Install::locate(&site.planner())?;
        let credential = Credential::find(profile, &settings.config, &settings.secrets)?;
        self.confirm(|| {
            format!(
                "Folder: {:?}\nModel: {:?}\nPrompt: {text}",
                site.workspace.cwd,
                model.as_deref().unwrap_or("default")
            )
        })
        .await?;

        site.extra.extend(install.files.into_iter().map(|files| (files, Access::Read)));
        let planned = site.plan(Purpose::Program)?;
        let mut environment = Environment::new(&site.planner(), &planned);
        let relay = credential.map(|credential| credential.connect(&planned, &mut environment)).transpose()?;
        let model_args =
            model.iter().flat_map(|model| agent.model_args.iter().map(|arg| arg.replace("{model}", model)));
        let args = agent.args.iter().cloned().chain(model_args).map(OsString::from);
        let argv = [install.program.into()].into_iter().chain(args).collect();

        let launch = launch(&site, planned, argv, environment, Some(text.clone()), text);
        self.run_job(&site, Launch { relay, transcript: Some(Transcript::new(agent.output)), ..launch }, timing).await
    }

    pub(super) async fn agent_statuses(&self) -> BTreeMap<String, AgentStatus> {
        let settings = &self.settings;
        let status = |profile: &Profile| {
            let site = Site::of_file(settings, profile, settings.roots.clone(), settings.roots.first());
            let install = site.and_then(|site| Install::locate(&site.planner()));
            let credential = Credential::find(profile, &settings.config, &settings.secrets);
            let (available, credentials) = (install.is_ok(), credential.is_ok());
            (
                profile.name.clone(),
                AgentStatus {
                    available,
                    credentials,
                    problem: install.and(credential).err().map(|error| error.message),
                },
            )
        };
        settings.agents().map(status).collect()
    }
}
