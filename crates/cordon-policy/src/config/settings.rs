//! Everything that the operator has set, read and checked as a whole. A reload replaces all of it
//! or none.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};

use super::VariableName;
use super::account::{Account, own_search_path};
use super::catalog::Catalog;
use super::commands::Commands;
use super::compat::{Compat, DropIn};
use super::document::{Document, nearest};
use super::file::Config;
use super::hosts::HostRule;
use super::level::AccessLevel;
use super::machines::Machines;
use super::mcp_server::McpServer;
use super::profile::Profile;
use super::projects::{Projects, Standing};
use super::roots::Roots;
use super::secrets::Secrets;
use super::upstream_proxy::Proxy;
use crate::api::{Code, Context, Result};
use crate::redact::Redactor;
use crate::tls::Trust;

/// What the command line says, which counts for more than the config.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Overrides {
    pub config: Option<PathBuf>,
    /// Absolute.
    pub roots: Vec<PathBuf>,
    /// For a command that was typed in a project: the one root is this folder's repository, or else
    /// the folder.
    pub around: Option<PathBuf>,
    /// The further projects of such a command.
    pub also: Vec<PathBuf>,
    pub allow_hosts: Vec<HostRule>,
    pub require_limits: bool,
    pub access: Option<AccessLevel>,
    pub compat: Option<Compat>,
    /// Those that another process has fetched already.
    pub secrets: Option<Secrets>,
}

/// How much of the settings a command needs. What it does not need is not read, and so can't keep
/// it from working.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    Everything,
    /// One profile, with the secrets of its remotes and credentials if they are to be used.
    OneProfile {
        name: &'a str,
        with_secrets: bool,
    },
    /// For the ways out of a view. Whatever is broken is done without.
    WhatWorks {
        with_secrets: bool,
    },
}

pub struct Settings {
    pub account: Account,
    pub config: Config,
    pub catalog: Catalog,
    pub profiles: BTreeMap<String, Arc<Profile>>,
    pub projects: Projects,
    pub roots: Roots,
    /// The user's `PATH`. Each profile adds to its end.
    pub search_path: Vec<PathBuf>,
    pub commands: Commands,
    pub secrets: Secrets,
    pub trust: Arc<Trust>,
    pub machines: Machines,
    pub drop_in: DropIn,
    /// From `CORDON_SERVE_TOKEN`.
    pub serve_token: Option<SecretString>,
    pub redactor: Arc<Redactor>,
    pub require_limits: bool,
    /// No token gets more than this.
    pub max_access: AccessLevel,
    overrides: Overrides,
}

impl Settings {
    pub fn load(overrides: &Overrides, scope: Scope<'_>) -> Result<Arc<Self>> {
        Self::load_for(Account::current()?, overrides, scope)
    }

    pub fn load_for(
        account: Account,
        overrides: &Overrides,
        scope: Scope<'_>,
    ) -> Result<Arc<Self>> {
        let is_whole = matches!(scope, Scope::Everything);
        let is_lenient = matches!(scope, Scope::WhatWorks { .. });
        let mut config = match Config::load(overrides.config.as_deref(), &account) {
            Err(error) if is_lenient => {
                tracing::warn!("going on without the config: {error}");
                Config::parse(Document {
                    path: account.config_folder.join("config.toml"),
                    text: String::new(),
                })?
            }
            other => other?,
        };
        let mut drop_in = DropIn::load(overrides.compat, &mut config, &account)?;
        let catalog = if is_lenient {
            config.catalog().unwrap_or_default()
        } else {
            config.catalog()?
        };

        let roots = overrides.roots(&config, &account)?;
        let given_roots = Vec::from_iter(roots.iter().map(|root| &*root.path));
        let projects = match Projects::load(&config, &account, &given_roots) {
            Err(_) if is_lenient => Projects::default(),
            other => other?,
        };
        let mut profiles = BTreeMap::new();
        for mut profile in read_profiles(&catalog, scope)? {
            profile
                .network
                .allow
                .extend(overrides.allow_hosts.iter().cloned());
            drop_in.adjust(&mut profile);
            projects.add_guards_to(&mut profile);
            profiles.insert(profile.name.clone(), Arc::new(profile));
        }
        let secrets = match &overrides.secrets {
            Some(fetched) => fetched.clone(),
            None => {
                // A password manager is not asked for the secrets of a project that is out of reach.
                let reached = projects.iter().filter(|project| {
                    overrides.around.is_none()
                        || given_roots.iter().any(|it| project.folder.holds(it))
                });
                let rules = profiles.values().map(Arc::as_ref);
                let rules = Vec::from_iter(rules.chain(reached.map(|it| &it.rules)));
                fetch_secrets(&config, &account, &rules, scope)?
            }
        };
        let serve_token = std::env::var("CORDON_SERVE_TOKEN")
            .ok()
            .filter(|token| !token.trim().is_empty());
        let serve_token = drop_in
            .token
            .take()
            .or(serve_token.map(|token| SecretString::from(token.trim())));
        let commands = match drop_in.commands.take() {
            Some(commands) => commands,
            None if is_whole => config.allowed_commands()?,
            None => Commands(BTreeMap::new()),
        };

        let trust = match config.trust(&account) {
            Err(_) if is_lenient => Trust::default(),
            other => other?,
        };

        let settings = Self {
            trust: Arc::new(trust),
            redactor: Redactor::new(
                secrets
                    .values()
                    .chain(&serve_token)
                    .chain(config.network.proxy.iter().flat_map(Proxy::secrets))
                    .map(ExposeSecret::expose_secret),
            )
            .into(),
            roots,
            projects,
            search_path: overrides.search_path(&config, &account),
            machines: if is_whole {
                Machines::load(&config, &account)?
            } else {
                Machines(BTreeMap::new())
            },
            require_limits: overrides.require_limits,
            max_access: overrides.access.unwrap_or(AccessLevel::Exec),
            overrides: overrides.clone(),
            commands,
            drop_in,
            account,
            config,
            catalog,
            profiles,
            secrets,
            serve_token,
        };
        if is_whole {
            settings.check_names()?;
        }
        Ok(Arc::new(settings))
    }

    /// What another process needs in order to load these settings, as a reload would.
    pub fn overrides_again(&self) -> Overrides {
        Overrides {
            secrets: Some(self.secrets.clone()),
            ..self.overrides.clone()
        }
    }

    pub fn profile(&self, name: &str) -> Result<&Arc<Profile>> {
        self.profiles
            .get(&name.trim().to_lowercase())
            .ok_or_else(|| self.catalog.unknown(name))
    }

    /// `profile` with the rules of the projects that a call works in.
    pub fn profile_in(&self, profile: &Arc<Profile>, standing: &Standing) -> Arc<Profile> {
        match self.has_read(profile) {
            true => self.projects.lay_over_own(profile, standing),
            false => self.projects.lay_over(profile, standing),
        }
    }

    /// Whether nothing but these settings has had a part in `profile`.
    pub fn has_made(&self, profile: &Arc<Profile>) -> bool {
        self.has_read(profile) || self.projects.has_made(profile)
    }

    fn has_read(&self, profile: &Arc<Profile>) -> bool {
        let own = self.profiles.get(&profile.name);
        own.is_some_and(|own| Arc::ptr_eq(own, profile))
    }

    pub fn agents(&self) -> impl Iterator<Item = &Arc<Profile>> {
        self.profiles
            .values()
            .filter(|profile| profile.agent.is_some())
    }

    /// Every profile and agent that the config names must exist, and no secret may be named for a
    /// sandbox.
    fn check_names(&self) -> Result<()> {
        let document = &self.config.document;
        let profiles = self
            .profiles
            .values()
            .map(|it| (format!("the profile {}", it.name), &**it));
        let projects = self
            .projects
            .iter()
            .map(|it| (it.folder.to_string(), &it.rules));
        for (source, profile) in profiles.chain(projects) {
            if let Some(name) = profile
                .env
                .pass
                .iter()
                .find(|name| self.secrets.get(name).is_some())
            {
                let error = format!("{source} passes on {name}, which is one of cordon's secrets");
                return Err(Code::NotAllowed
                    .because(error)
                    .fix("take it out of `pass` under [env]"));
            }
        }
        for (tool, settings) in &self.config.tools {
            for name in settings.profile.iter().chain(&settings.profiles) {
                self.profile(name)
                    .map_err(|error| document.error_at(tool.span().start, error))?;
            }
        }
        let require_agent = |name: &str, offset| {
            let agents = || self.agents().map(|profile| profile.name.as_str());
            if agents().any(|agent| agent == name) {
                return Ok(());
            }
            let nearest = nearest(name, agents()).unwrap_or_default();
            Err(document.error_at(
                offset,
                format_args!("unknown agent `{name}`; the nearest is `{nearest}`"),
            ))
        };
        for name in self.config.agents.keys() {
            require_agent(name.get_ref(), name.span().start)?;
        }
        for (name, server) in &self.config.mcp {
            let offset = name.span().start;
            if !McpServer::is_name(name.get_ref()) {
                return Err(document.error_at(
                    offset,
                    "an MCP server's name can have letters, digits, - and _",
                ));
            }
            self.profile(&server.profile)
                .map_err(|error| document.error_at(offset, error))?;
            server
                .agents
                .iter()
                .flatten()
                .try_for_each(|agent| require_agent(agent, offset))?;
        }
        Ok(())
    }
}

impl Overrides {
    /// A command that was typed in a project has the user's `PATH` itself. A service has not, so
    /// the recorded one comes before its own.
    fn search_path(&self, config: &Config, account: &Account) -> Vec<PathBuf> {
        let recorded = config
            .recorded_path(account)
            .filter(|_| self.around.is_none());
        let recorded = recorded.unwrap_or_default();
        let mut own = own_search_path();
        own.retain(|folder| !recorded.contains(folder));
        [recorded, own].concat()
    }

    fn roots(&self, config: &Config, account: &Account) -> Result<Roots> {
        if let Some(folder) = &self.around {
            let add = |roots: Roots, other: &PathBuf| Ok(roots.and(Roots::around(other, account)?));
            return self
                .also
                .iter()
                .try_fold(Roots::around(folder, account)?, add);
        }
        let paths = match (&self.roots[..], &config.roots[..]) {
            ([], []) => vec![std::env::current_dir().cannot("find the current folder")?],
            ([], configured) => configured
                .iter()
                .map(|root| config.path(root, account))
                .collect(),
            (given, _) => given.to_vec(),
        };
        Roots::new(&paths, account)
    }
}

fn read_profiles(catalog: &Catalog, scope: Scope<'_>) -> Result<Vec<Profile>> {
    let all = catalog.names().into_iter().map(|name| catalog.get(name));
    match scope {
        Scope::Everything => all.collect(),
        Scope::OneProfile { name, .. } => Ok(vec![catalog.get(name)?]),
        // Git's part in a review needs `base`. The user's own comes later, and takes the place of
        // the shipped one.
        Scope::WhatWorks { .. } => Ok([Catalog::default().get("base")?]
            .into_iter()
            .chain(all.flatten())
            .collect()),
    }
}

fn fetch_secrets(
    config: &Config,
    account: &Account,
    profiles: &[&Profile],
    scope: Scope<'_>,
) -> Result<Secrets> {
    let of_profiles = || profiles.iter().flat_map(|profile| profile.secrets());
    let is_passed = |name: &VariableName| {
        profiles
            .iter()
            .any(|profile| profile.env.pass.contains(name))
    };
    let agents = profiles.iter().filter_map(|profile| profile.agent.as_ref());
    // Someone who passes such a key on may not use that agent at all.
    let keys = agents.flat_map(|agent| {
        agent
            .keys()
            .filter(|name| !(agent.optional && is_passed(name)))
    });
    let all = config.secrets.keys().chain(keys).chain(of_profiles());
    match scope {
        Scope::Everything => Secrets::load(config, account, all),
        Scope::OneProfile {
            with_secrets: true, ..
        } => Secrets::load(config, account, of_profiles()),
        Scope::WhatWorks { with_secrets: true } => {
            Ok(Secrets::load_available(config, account, all))
        }
        _ => Ok(Secrets::default()),
    }
}
