//! Says which agents are ready: installed, with credentials, and able to start in their sandbox.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cordon_policy::config::{Profile, Settings};
use cordon_policy::paths::Resolved;
use cordon_policy::planner::PlanContext;
use futures_util::future::join_all;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Serialize;

use super::credential::Credential;
use super::install::Install;
use super::invocation::{Invocation, Mode, Request};
use crate::api::Result;
use crate::blocking::unblock;
use crate::run::{Runner, ShortRun};
use crate::store::Store;

const VERSION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Serialize, JsonSchema)]
pub struct AgentStatus {
    /// Whether it is installed.
    pub available: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    pub credentials: bool,
    /// In and out, since midnight UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_today: Option<u64>,
    /// What keeps it from running, and how to fix that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

/// Remembers what each program said that its version is, and when the program had last been
/// changed.
pub struct AgentChecker {
    store: Arc<Store>,
    runner: Arc<Runner>,
    versions: Mutex<HashMap<PathBuf, (SystemTime, Option<String>)>>,
}

fn is_optional(profile: &Profile) -> bool {
    profile.agent.as_ref().is_some_and(|agent| agent.optional)
}

/// Whether clients are to be offered this agent. It may have to ask mise, so it can block.
pub fn is_offered(settings: &Arc<Settings>, profile: &Profile) -> bool {
    !is_optional(profile)
        || PlanContext::without_data(settings, profile)
            .is_ok_and(|context| Install::locate(&context).is_ok())
}

impl AgentChecker {
    pub fn new(store: Arc<Store>, runner: Arc<Runner>) -> Self {
        Self {
            store,
            runner,
            versions: Mutex::default(),
        }
    }

    pub async fn check_all(&self, settings: &Arc<Settings>) -> BTreeMap<String, AgentStatus> {
        let check = async |profile: Arc<Profile>| {
            (
                profile.name.clone(),
                self.check(Arc::clone(settings), profile).await,
            )
        };
        let profiles: Vec<_> = settings.agents().cloned().collect();
        join_all(profiles.into_iter().map(check))
            .await
            .into_iter()
            .filter(|(name, status)| {
                status.available
                    || !settings
                        .profile(name)
                        .is_ok_and(|profile| is_optional(profile))
            })
            .collect()
    }

    async fn check(&self, settings: Arc<Settings>, profile: Arc<Profile>) -> AgentStatus {
        let logins = self.store.logins();
        let store = Arc::clone(&self.store);
        let (found, credential, tokens_today) = unblock(move || {
            let found = PlanContext::without_data(&settings, &profile)
                .and_then(|context| Ok((Install::locate(&context)?, context)));
            (
                found,
                Credential::find(&profile, &settings.secrets, &logins).map(drop),
                store
                    .tokens_today(&profile.name)
                    .ok()
                    .filter(|tokens| *tokens > 0),
            )
        })
        .await;
        let problem = found
            .as_ref()
            .err()
            .or(credential.as_ref().err())
            .map(ToString::to_string);
        let available = found.is_ok();
        let version = match found {
            Ok((install, context)) => self.version(context, install).await,
            Err(_) => None,
        };
        AgentStatus {
            available,
            version,
            credentials: credential.is_ok(),
            tokens_today,
            problem,
        }
    }

    async fn version(&self, context: PlanContext, install: Install) -> Option<String> {
        let program = Resolved::new(Path::new(install.command.last()?)).path;
        let changed = program
            .metadata()
            .and_then(|metadata| metadata.modified())
            .ok()?;
        if let Some((_, version)) = self
            .versions
            .lock()
            .get(&program)
            .filter(|(then, _)| *then == changed)
        {
            return version.clone();
        }
        let answer = self.ask_version(context, install).await.ok()?;
        let mut words = answer
            .split_whitespace()
            .map(|word| word.trim_start_matches('v'));
        let is_version = |word: &&str| {
            word.starts_with(|first: char| first.is_ascii_digit()) && word.contains('.')
        };
        let version = words.find(is_version).map(String::from);
        self.versions
            .lock()
            .insert(program, (changed, version.clone()));
        version
    }

    /// Runs `--version` in a sandbox that has no workspace, network or credentials.
    async fn ask_version(&self, context: PlanContext, install: Install) -> Result<String> {
        let store = Arc::clone(&self.store);
        let (state, invocation) = unblock(move || {
            let state = store.staging_dir()?;
            let request = Request::plain(Mode::Version);
            let invocation = Invocation::new(
                context,
                install,
                Credential::NotNeeded,
                &request,
                &state.path,
            )?;
            Result::<_>::Ok((state, invocation))
        })
        .await?;
        let name = invocation.spec.name();
        let output = ShortRun::within(VERSION_TIMEOUT)
            .collect(&self.runner, invocation.spec.plan().await?, &name)
            .await;
        unblock(|| drop(state)).await;
        Ok(String::from_utf8_lossy(&output?.stdout).into_owned())
    }
}
