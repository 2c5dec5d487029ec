//! Everything that the operator has set, read and checked as a whole. A reload replaces all of it or none.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use secrecy::{ExposeSecret, SecretString};

use super::Outfit;
use crate::egress::Uplink;
use crate::policy::compat::{Compat, DropIn};
use crate::policy::{
    AccessLevel, Account, Catalog, Commands, Config, Document, HostRule, Machines, Planned, Profile, Roots, Secrets,
    VariableName, nearest,
};
use crate::redact::Redactor;
use crate::wire::{Code, Context, Result};

/// What the command line says, which counts for more than the config.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub config: Option<PathBuf>,
    /// Absolute.
    pub roots: Vec<PathBuf>,
    pub allow_hosts: Vec<HostRule>,
    pub require_limits: bool,
    pub access: Option<AccessLevel>,
    pub compat: Option<Compat>,
}

pub struct Settings {
    pub account: Account,
    pub config: Config,
    pub catalog: Catalog,
    pub profiles: BTreeMap<String, Profile>,
    pub roots: Roots,
    pub commands: Commands,
    pub secrets: Secrets,
    pub machines: Machines,
    pub drop_in: DropIn,
    /// From `CORDON_SERVE_TOKEN`.
    pub serve_token: Option<SecretString>,
    pub redactor: std::sync::Arc<Redactor>,
    pub require_limits: bool,
    /// No token gets more than this.
    pub max_access: AccessLevel,
}

impl Settings {
    pub fn load(overrides: &Overrides) -> Result<Self> {
        let account = Account::current()?;
        let mut config = Config::load(overrides.config.as_deref(), &account)?;
        let mut drop_in = DropIn::load(overrides.compat, &mut config, &account)?;
        let catalog = config.catalog()?;
        let mut profiles = BTreeMap::new();
        for name in catalog.names() {
            let mut profile = catalog.get(name)?;
            profile.network.allow.extend(overrides.allow_hosts.iter().cloned());
            drop_in.adjust(&mut profile);
            profiles.insert(name.to_owned(), profile);
        }

        let roots = match (&overrides.roots[..], &config.roots[..]) {
            ([], []) => vec![std::env::current_dir().cannot("find the current folder")?],
            ([], roots) => roots.iter().map(|root| config.path(root, &account)).collect(),
            (roots, _) => roots.to_vec(),
        };
        let secrets = Secrets::load(&config, &account, secret_names(&config, &profiles))?;
        let serve_token = std::env::var("CORDON_SERVE_TOKEN").ok().filter(|token| !token.trim().is_empty());
        let serve_token = drop_in.token.take().or(serve_token.map(|token| SecretString::from(token.trim())));

        let settings = Self {
            redactor: Redactor::new(secrets.values().chain(&serve_token).map(ExposeSecret::expose_secret)).into(),
            roots: Roots::new(&roots, &account)?,
            commands: drop_in.commands.take().map_or_else(|| Commands::new(&config), Ok)?,
            machines: Machines::load(&config, &account)?,
            drop_in,
            require_limits: overrides.require_limits,
            max_access: overrides.access.unwrap_or(AccessLevel::Exec),
            account,
            config,
            catalog,
            profiles,
            secrets,
            serve_token,
        };
        settings.check_names()?;
        Ok(settings)
    }

    /// For the commands that deal with a view of `root`. They are ways out, so what is broken is done without.
    pub fn for_review(config: Option<&Path>, root: PathBuf, with_secrets: bool) -> Result<Self> {
        let account = Account::current()?;
        let config = Config::load(config, &account).or_else(|error| {
            tracing::warn!("going on without the config: {error}");
            Config::parse(Document { path: account.config_folder.join("config.toml"), text: String::new() })
        })?;
        let catalog = config.catalog().unwrap_or_default();
        let sound = catalog.names().into_iter().filter_map(|name| Some((name.to_owned(), catalog.get(name).ok()?)));
        let mut profiles: BTreeMap<_, _> = sound.collect();
        if !profiles.contains_key("base") {
            profiles.insert("base".into(), Catalog::default().get("base")?);
        }
        let names = secret_names(&config, &profiles).filter(|_| with_secrets);
        let secrets = Secrets::load_available(&config, &account, names);
        Ok(Self {
            redactor: Redactor::new(secrets.values().map(ExposeSecret::expose_secret)).into(),
            roots: Roots::new(&[root], &account)?,
            commands: Commands(BTreeMap::new()),
            machines: Machines(BTreeMap::new()),
            drop_in: DropIn::default(),
            require_limits: false,
            max_access: AccessLevel::Exec,
            serve_token: None,
            account,
            config,
            catalog,
            profiles,
            secrets,
        })
    }

    pub fn profile(&self, name: &str) -> Result<&Profile> {
        self.profiles.get(&name.trim().to_lowercase()).ok_or_else(|| self.catalog.unknown(name))
    }

    pub fn outfit<'a>(&self, planned: Planned, profile: &'a Profile, uplink: Option<Uplink>) -> Result<Outfit<'a>> {
        let outfit = block_in_place(|| Outfit::new(planned, profile, &self.account, &self.config, &self.secrets))?;
        Ok(Outfit { uplink, ..outfit })
    }

    pub fn agents(&self) -> impl Iterator<Item = &Profile> {
        self.profiles.values().filter(|profile| profile.agent.is_some())
    }

    /// Every profile and agent that the config names must exist, and no secret may be named for a sandbox.
    fn check_names(&self) -> Result<()> {
        let document = &self.config.document;
        for profile in self.profiles.values() {
            if let Some(name) = profile.env.pass.iter().find(|name| self.secrets.get(name).is_some()) {
                let error = format!("the profile {} passes on {name}, which is one of cordon's secrets", profile.name);
                return Err(Code::NotAllowed.because(error).fix("take it out of `pass` under [env]"));
            }
        }
        for (tool, settings) in &self.config.tools {
            for name in settings.profile.iter().chain(&settings.profiles) {
                self.profile(name).map_err(|error| document.error_at(tool.span().start, error))?;
            }
        }
        for name in self.config.agents.keys() {
            let agents = || self.agents().map(|profile| profile.name.as_str());
            if !agents().any(|agent| agent == name.get_ref()) {
                let nearest = nearest(name.get_ref(), agents()).unwrap_or_default();
                let error = Code::NotFound.because(format_args!("unknown agent `{name}`; the nearest is `{nearest}`"));
                return Err(document.error_at(name.span().start, error));
            }
        }
        Ok(())
    }
}

/// `cordon run` has an event loop of one thread, which has nothing else to do meanwhile.
fn block_in_place<T>(work: impl FnOnce() -> T) -> T {
    match tokio::runtime::Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(tokio::runtime::RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
        _ => work(),
    }
}

fn secret_names<'a>(
    config: &'a Config,
    profiles: &'a BTreeMap<String, Profile>,
) -> impl Iterator<Item = &'a VariableName> {
    let apis = profiles.values().filter_map(|profile| profile.agent.as_ref()?.api.as_ref());
    let keys = apis.flat_map(|api| &api.keys).map(|key| &key.secret);
    let git_tokens = profiles.values().flat_map(|profile| profile.git.remotes.values());
    config.secrets.keys().chain(keys).chain(git_tokens)
}
