//! A profile: what one kind of run may see, reach and use.

use std::collections::BTreeMap;
use std::fmt;
use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use cordon_sandbox::plan;
use serde::{Deserialize, Serialize};

use super::credential::Credential;
use super::patterns::{PathSpec, Pattern};
use super::remote::Remote;
use super::user_setup::{Installs, UserSettings};
use super::{Agent, HostRule, VariableName};
use crate::api::{ByteSize, Code, Result, Span};

const DEFAULT_MEMORY: ByteSize = ByteSize(4 << 30);
const DEFAULT_PIDS: NonZeroU32 = NonZeroU32::new(4096).unwrap();
const DEFAULT_TMP: ByteSize = ByteSize(2 << 30);
const DEFAULT_OUTPUT: ByteSize = ByteSize(256 << 20);
const DEFAULT_TIMEOUT: Span = Span::seconds(600);
const DEFAULT_MAX_TIMEOUT: Span = Span::seconds(14_400);

/// One profile file, or a whole chain of them once the [`Catalog`](super::Catalog) has merged it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    #[serde(skip)]
    pub name: String,
    pub description: String,
    #[serde(skip_serializing)]
    pub extends: Option<toml::Spanned<String>>,
    /// Every run works on a view, whatever the caller asks for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub review: Option<bool>,
    /// Whether the workspace is saved before a run that can write it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<bool>,
    /// Whether clients and runs may add system packages to the project.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub packages: Option<bool>,
    pub files: Files,
    pub settings: UserSettings,
    pub installs: Installs,
    pub network: Network,
    pub git: Git,
    /// By the name of the secret.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub credentials: BTreeMap<VariableName, Credential>,
    pub env: Env,
    pub limits: Limits,
    pub syscalls: Syscalls,
    #[serde(skip_serializing_if = "HostView::is_closed")]
    pub host: HostView,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<Agent>,
    /// The agents that it extends, by their profiles' names, the nearest first.
    #[serde(skip)]
    pub inherited_agents: Vec<(String, Agent)>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Files {
    pub read: Vec<PathSpec>,
    pub write: Vec<PathSpec>,
    pub protect: Vec<Pattern>,
    pub hide: Vec<Pattern>,
    /// Writable, and kept for each workspace. The host's copy shows through, and is never written.
    pub cache: Vec<PathSpec>,
    /// Caches only where the host has the folder, since each costs every run a mount.
    pub cache_if_present: Vec<PathSpec>,
    /// Readable by programs, but not through the file tools.
    pub runtime: Vec<PathSpec>,
    /// What a grant of `/etc` stands for when cordon runs as root. The first part of
    /// each can have a `*`.
    pub etc_for_root: Vec<PathBuf>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    pub allow: Vec<HostRule>,
    pub publish: Vec<NonZeroU16>,
    /// Whether a connection to another host waits for the operator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ask: Option<bool>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Git {
    /// Each repository, with the secret that the broker adds on the way there.
    pub remotes: BTreeMap<Remote, VariableName>,
    /// Whether the broker signs a run's commits and tags.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sign: Option<bool>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Env {
    pub pass: Vec<VariableName>,
    pub path: Vec<PathSpec>,
    pub set: BTreeMap<VariableName, String>,
    /// For a run without a terminal, where nothing may wait for a person.
    pub unattended: BTreeMap<VariableName, String>,
}

/// No shipped profile sets `memory`, `pids` or `cpus`. So where one is set, the user asked for it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub memory: Option<ByteSize>,
    pub pids: Option<NonZeroU32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<Cpus>,
    /// What a run may add to its view and caches.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk: Option<ByteSize>,
    pub tmp: Option<ByteSize>,
    pub output: Option<ByteSize>,
    pub timeout: Option<Span>,
    pub max_timeout: Option<Span>,
    /// In and out, for one job of an agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<NonZeroU64>,
}

/// What cordon's own fixed programs may see of the running host. Nothing else runs in a profile
/// that has any of it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct HostView {
    pub proc: Option<bool>,
    /// The system bus.
    pub bus: Option<bool>,
}

impl HostView {
    pub fn is_closed(&self) -> bool {
        self.proc != Some(true) && self.bus != Some(true)
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Syscalls {
    pub allow: Vec<ExtraSyscall>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ExtraSyscall {
    Ptrace,
}

/// CPU time for each second that passes. The kernel's smallest quota is a hundredth.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Cpus(f64);

impl Profile {
    /// This profile with no project files and no hosts, for a run that needs only the program.
    pub fn without_data(&self) -> Self {
        let files = Files {
            read: Vec::new(),
            write: Vec::new(),
            cache: Vec::new(),
            ..self.files.clone()
        };
        Self {
            files,
            installs: Installs::default(),
            review: None,
            packages: None,
            network: Network::default(),
            git: Git::default(),
            credentials: BTreeMap::new(),
            ..self.clone()
        }
    }

    pub fn admit_any_program(&self) -> Result<()> {
        if self.host.is_closed() {
            return Ok(());
        }
        let error = format!(
            "the profile {} shows the host's processes or bus, so only cordon's fixed programs \
             run in it",
            self.name
        );
        Err(Code::NotAllowed.because(error).fix("use another profile"))
    }

    /// What `allow` lists, and the hosts of the credentials.
    pub fn allowed_hosts(&self) -> impl Iterator<Item = &HostRule> {
        let of_credentials = self
            .credentials
            .values()
            .flat_map(|credential| &credential.hosts);
        self.network.allow.iter().chain(of_credentials)
    }

    /// The secrets that the broker adds to its runs' requests, but for an agent's key.
    pub fn secrets(&self) -> impl Iterator<Item = &VariableName> {
        self.git.remotes.values().chain(self.credentials.keys())
    }

    pub fn asks(&self) -> bool {
        self.network.ask == Some(true)
    }

    pub fn signs(&self) -> bool {
        self.git.sign == Some(true)
    }

    pub fn adds_packages(&self) -> bool {
        self.packages == Some(true)
    }

    pub fn demands_review(&self) -> bool {
        self.review == Some(true)
    }

    /// The tool that a profile with an `[agent]` table becomes.
    pub fn tool_name(&self) -> String {
        self.name.replace(
            |character: char| !character.is_ascii_alphanumeric() && character != '-',
            "_",
        ) + "_execute"
    }

    pub fn agent(&self) -> Result<&Agent> {
        let missing = || {
            Code::InvalidArgument.because(format_args!(
                "the profile {} has no [agent] table",
                self.name
            ))
        };
        self.agent.as_ref().ok_or_else(missing)
    }

    /// Its own name, and then those of the agents that it extends and that `is_alike` accepts. What
    /// the operator has set up under one of these names holds for it, the first one first.
    pub fn agent_names(&self, is_alike: impl Fn(&Agent) -> bool) -> impl Iterator<Item = &str> {
        let inherited = self.inherited_agents.iter();
        let alike = inherited.filter(move |(_, agent)| is_alike(agent));
        std::iter::once(self.name.as_str()).chain(alike.map(|(name, _)| name.as_str()))
    }

    /// Whether it gives a run any files, hosts, secrets or variables.
    pub fn has_grants(&self) -> bool {
        let Self {
            files,
            network,
            env,
            ..
        } = self;
        let paths = [
            &files.read,
            &files.write,
            &files.cache,
            &files.cache_if_present,
            &files.runtime,
            &env.path,
        ];
        paths.iter().any(|list| !list.is_empty())
            || !(network.allow.is_empty() && network.publish.is_empty())
            || !(env.pass.is_empty() && env.set.is_empty())
            || self.secrets().next().is_some()
            || self.signs()
            || self.adds_packages()
    }

    /// One of its keys that a project can't have, if there is any.
    pub(super) fn key_of_profiles_alone(&self) -> Option<&'static str> {
        let has_host = self.host.proc.or(self.host.bus).is_some();
        let extends = self.extends.as_ref().map(|_| "`extends`");
        let agent = self.agent.as_ref().map(|_| "[agent]");
        extends.or(agent).or(has_host.then_some("[host]"))
    }

    /// Becomes `child`, which extends it.
    pub(super) fn extend(&mut self, child: Self) {
        if let Some(agent) = &self.agent {
            self.inherited_agents
                .insert(0, (self.name.clone(), agent.clone()));
        }
        if !child.description.is_empty() || child.name != self.name {
            self.description.clone_from(&child.description);
        }
        self.name.clone_from(&child.name);
        self.add(child);
    }

    /// Takes on those of `rules` that are stricter than its own, but for `hide` and `protect`.
    pub(super) fn restrict(&mut self, rules: &Self) {
        let adopt = |own: &mut Option<bool>, theirs, strict| {
            *own = Some(strict).filter(|_| theirs == Some(strict)).or(*own);
        };
        adopt(&mut self.review, rules.review, true);
        adopt(&mut self.checkpoint, rules.checkpoint, true);
        adopt(&mut self.packages, rules.packages, false);
        adopt(&mut self.network.ask, rules.network.ask, false);
        adopt(&mut self.git.sign, rules.git.sign, false);
        self.settings.add_secrets(&rules.settings);
        self.limits.lower_to(&rules.limits);
    }

    /// Lays `rules` over its own: lists add up and single values override.
    pub(super) fn add(&mut self, rules: Self) {
        let Self {
            name: _,
            description: _,
            extends: _,
            review,
            checkpoint,
            packages,
            files,
            settings,
            installs,
            network,
            git,
            credentials,
            env,
            limits,
            syscalls,
            host,
            agent,
            inherited_agents: _,
        } = rules;
        self.review = review.or(self.review);
        self.checkpoint = checkpoint.or(self.checkpoint);
        self.packages = packages.or(self.packages);
        self.files.read.extend(files.read);
        self.files.write.extend(files.write);
        self.files.protect.extend(files.protect);
        self.files.hide.extend(files.hide);
        self.files.cache.extend(files.cache);
        self.files.cache_if_present.extend(files.cache_if_present);
        self.files.runtime.extend(files.runtime);
        self.files.etc_for_root.extend(files.etc_for_root);
        self.settings.extend(settings);
        self.installs.extend(installs);
        self.network.allow.extend(network.allow);
        self.network.publish.extend(network.publish);
        self.network.ask = network.ask.or(self.network.ask);
        self.git.remotes.extend(git.remotes);
        self.git.sign = git.sign.or(self.git.sign);
        // Each replaces its namesake whole. Added up, one's paths would hold for the other's hosts.
        self.credentials.extend(credentials);
        self.env.pass.extend(env.pass);
        self.env.path.extend(env.path);
        self.env.set.extend(env.set);
        self.env.unattended.extend(env.unattended);
        self.limits = limits.or(&self.limits);
        self.syscalls.allow.extend(syscalls.allow);
        self.host = HostView {
            proc: host.proc.or(self.host.proc),
            bus: host.bus.or(self.host.bus),
        };
        self.agent = agent.or(self.agent.take());
    }
}

impl Limits {
    fn or(self, parent: &Self) -> Self {
        Self {
            memory: self.memory.or(parent.memory),
            pids: self.pids.or(parent.pids),
            cpus: self.cpus.or(parent.cpus),
            disk: self.disk.or(parent.disk),
            tmp: self.tmp.or(parent.tmp),
            output: self.output.or(parent.output),
            timeout: self.timeout.or(parent.timeout),
            max_timeout: self.max_timeout.or(parent.max_timeout),
            tokens: self.tokens.or(parent.tokens),
        }
    }

    fn lower_to(&mut self, most: &Self) {
        /// `size` is `None` for a value that is no limit.
        fn lower<T: Copy, S: PartialOrd>(
            own: &mut Option<T>,
            [now, most]: [Option<T>; 2],
            size: fn(T) -> Option<S>,
        ) {
            let is_lower = |most: S| now.and_then(size).is_none_or(|now| most < now);
            *own = most.filter(|it| size(*it).is_some_and(is_lower)).or(*own);
        }
        let now = self.clone().or_defaults();
        let bytes = |size: ByteSize| Some(size.0);
        lower(&mut self.memory, [now.memory, most.memory], bytes);
        lower(&mut self.pids, [now.pids, most.pids], Some);
        lower(&mut self.cpus, [now.cpus, most.cpus], |it| Some(it.0));
        lower(&mut self.disk, [now.disk, most.disk], bytes);
        lower(&mut self.tmp, [now.tmp, most.tmp], bytes);
        lower(&mut self.output, [now.output, most.output], bytes);
        lower(
            &mut self.timeout,
            [now.timeout, most.timeout],
            Span::unless_zero,
        );
        let longest = [now.max_timeout, most.max_timeout];
        lower(&mut self.max_timeout, longest, Span::unless_zero);
        lower(&mut self.tokens, [now.tokens, most.tokens], Some);
    }

    /// With every default written out, for showing.
    pub fn or_defaults(self) -> Self {
        self.or(&Self {
            memory: Some(DEFAULT_MEMORY),
            pids: Some(DEFAULT_PIDS),
            cpus: None,
            disk: None,
            tmp: Some(DEFAULT_TMP),
            output: Some(DEFAULT_OUTPUT),
            timeout: Some(DEFAULT_TIMEOUT),
            max_timeout: Some(DEFAULT_MAX_TIMEOUT),
            tokens: None,
        })
    }

    /// The first limit that the user set and that only a cgroup can hold.
    pub fn needing_cgroup(&self) -> Option<&'static str> {
        self.memory
            .map(|_| "memory")
            .or(self.pids.map(|_| "pids"))
            .or(self.cpus.map(|_| "cpus"))
    }

    pub fn for_plan(&self) -> plan::Limits {
        /// The kernel has no more process ids than this, and refuses a higher limit.
        const MOST_PIDS: u32 = (1 << 22) - 1;
        plan::Limits {
            memory_bytes: self.memory.unwrap_or(DEFAULT_MEMORY).0,
            pids: self.pids.unwrap_or(DEFAULT_PIDS).get().min(MOST_PIDS),
            cpus: self.cpus.map(|cpus| cpus.0),
            disk_bytes: self.disk.map(|disk| disk.0),
        }
    }

    pub fn tmp_bytes(&self) -> u64 {
        self.tmp.unwrap_or(DEFAULT_TMP).0
    }

    pub fn output_bytes(&self) -> u64 {
        self.output.unwrap_or(DEFAULT_OUTPUT).0
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.timeout.unwrap_or(DEFAULT_TIMEOUT).unless_zero()
    }

    pub fn max_timeout(&self) -> Option<Duration> {
        self.max_timeout
            .unwrap_or(DEFAULT_MAX_TIMEOUT)
            .unless_zero()
    }
}

impl FromStr for Cpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let cpus = text
            .trim()
            .parse()
            .ok()
            .filter(|cpus| (0.01..=100_000.0).contains(cpus));
        cpus.map(Self)
            .ok_or_else(|| format!("{text:?} is not a number of CPUs; the least is 0.01"))
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<'de> Deserialize<'de> for Cpus {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        crate::api::parse_scalar(deserializer)
    }
}
