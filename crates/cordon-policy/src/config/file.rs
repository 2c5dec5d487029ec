//! `config.toml`: what the server offers, and to whom. None is needed.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::Deserialize;
use toml::Spanned;

use super::certificates::read_certificates;
use super::commands::{CommandRule, Commands};
use super::hosts::{HostRule, Origin};
use super::mcp_server::McpServer;
use super::profile::Profile;
use super::upstream_proxy::UpstreamNetwork;
use super::{Account, Catalog, Document, Target, VariableName};
use crate::api::{ByteSize, Context, Result, Span};
use crate::host;
use crate::tls::Trust;

const SYSTEM_FOLDER: &str = "/etc/cordon";
const FILE_NAME: &str = "config.toml";

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Where the config is, or would be. Relative paths in it start beside it.
    #[serde(skip)]
    pub document: Document,
    /// The settings files of a server that cordon stands in for.
    #[serde(skip)]
    pub other_files: Vec<PathBuf>,
    pub roots: Vec<String>,
    /// The `PATH` of a server's runs.
    #[serde(rename = "path")]
    pub search_path: Vec<String>,
    pub http: Http,
    pub network: UpstreamNetwork,
    pub tools: BTreeMap<Spanned<String>, Tool>,
    pub commands: Option<BTreeMap<Spanned<String>, CommandRule>>,
    pub agents: BTreeMap<Spanned<String>, AgentSettings>,
    pub mcp: BTreeMap<Spanned<String>, McpServer>,
    pub projects: BTreeMap<Spanned<String>, Profile>,
    pub secrets: BTreeMap<VariableName, SecretSource>,
    pub rate: Rate,
    pub jobs: Jobs,
    pub audit: Audit,
    pub cache: Caches,
    pub checkpoints: Checkpoints,
    pub notify: Notify,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Notify {
    /// Without one, the desktop is told. An empty one tells nobody.
    pub command: Option<Vec<String>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Http {
    pub listen: Listen,
    pub names: Vec<String>,
    pub cert: Option<String>,
    pub key: Option<String>,
    pub client_ca: Option<String>,
    /// What clients and browsers use, also behind a reverse proxy.
    pub public_url: Option<Origin>,
    pub oauth: bool,
    /// Whether clients are told that they may name a metadata document. Default: yes.
    pub oauth_documents: Option<bool>,
}

impl Http {
    /// The authorization server, if OAuth is on.
    pub fn issuer(&self) -> Option<&Origin> {
        self.public_url.as_ref().filter(|_| self.oauth)
    }

    /// What its tokens are for.
    pub fn resource(&self) -> Option<String> {
        self.issuer().map(|issuer| format!("{issuer}/mcp"))
    }

    /// The ports at which a browser on this machine can find the console.
    pub fn console_ports(&self) -> impl Iterator<Item = u16> {
        let public = self.public_url.iter().map(|url| url.target.port);
        public.chain([self.listen.0.port()])
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tool {
    pub profile: Option<String>,
    /// Other profiles that a caller may name.
    pub profiles: Vec<String>,
    pub enabled: bool,
    pub confirm: Option<bool>,
    pub confirm_timeout: Span,
    pub per_second: Option<f64>,
    pub burst: Option<NonZeroU32>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AgentSettings {
    pub program: Option<String>,
    pub upstream: Option<Origin>,
    pub tokens_per_day: Option<u64>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
pub enum SecretSource {
    File(String),
    Env(VariableName),
    Command(Vec<String>),
    /// From such a file.
    #[serde(skip)]
    Given(secrecy::SecretString),
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rate {
    /// 0 is off.
    pub per_second: f64,
    pub burst: NonZeroU32,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Jobs {
    pub wait: Span,
    pub max_running: NonZeroUsize,
    /// Whether clients may.
    pub detach: bool,
    pub keep: Span,
    pub max_bytes: ByteSize,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Audit {
    pub keep: Span,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Caches {
    /// For all workspaces together.
    pub max_bytes: ByteSize,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Checkpoints {
    pub keep: Span,
    /// For all workspaces together.
    pub max_bytes: ByteSize,
}

/// An address and port to serve on.
#[derive(Clone, Copy, Debug)]
pub struct Listen(pub SocketAddr);

impl Config {
    /// Reads `explicit`, else the user's config, else the system's.
    pub fn load(explicit: Option<&Path>, account: &Account) -> Result<Self> {
        let users = account.config_folder.join(FILE_NAME);
        let path = match explicit {
            Some(path) => {
                std::path::absolute(path).cannot(format_args!("find {}", path.display()))?
            }
            None => {
                let candidates = [users.clone(), Path::new(SYSTEM_FOLDER).join(FILE_NAME)];
                match candidates
                    .into_iter()
                    .find(|path| host::entry(path).is_ok())
                {
                    Some(path) => path,
                    None => {
                        return Self::parse(Document {
                            path: users,
                            text: String::new(),
                        });
                    }
                }
            }
        };
        Self::parse(Document::read(&path)?)
    }

    pub fn parse(document: Document) -> Result<Self> {
        Ok(Self {
            document: document.clone(),
            ..document.parse()?
        })
    }

    pub fn folder(&self) -> &Path {
        self.document.path.parent().unwrap_or(Path::new("/"))
    }

    /// Makes a path from the config absolute.
    pub fn path(&self, text: &str, account: &Account) -> PathBuf {
        account.absolute(text.trim(), self.folder())
    }

    /// The folders in `path`, if it has any.
    pub fn recorded_path(&self, account: &Account) -> Option<Vec<PathBuf>> {
        let folders = self
            .search_path
            .iter()
            .map(|folder| self.path(folder, account));
        (!self.search_path.is_empty()).then(|| folders.collect())
    }

    pub fn trust(&self, account: &Account) -> Result<Trust> {
        let Some(file) = &self.network.ca_file else {
            return Ok(Trust::default());
        };
        read_certificates(&self.path(file, account)).map(Trust::adding)
    }

    pub fn hosts_file(&self) -> PathBuf {
        self.folder().join("hosts.toml")
    }

    /// `ALLOWED_COMMANDS` gives the names, else `[commands]` does. The rules of `[commands]` hold
    /// either way.
    pub fn allowed_commands(&self) -> Result<Commands> {
        Commands::new(self.commands.as_ref(), &self.document)
    }

    pub fn catalog(&self) -> Result<Catalog> {
        Catalog::scan(&self.folder().join("profiles"))
    }

    pub fn tool(&self, name: &str) -> Tool {
        self.tools.get(name).cloned().unwrap_or_default()
    }

    /// The folders that are cordon's alone, whether or not they exist yet.
    pub fn own_folders(account: &Account) -> [&Path; 3] {
        [
            &account.state_folder,
            &account.config_folder,
            Path::new(SYSTEM_FOLDER),
        ]
    }

    /// The other files that no sandbox may see.
    pub fn private_files(&self, account: &Account) -> Vec<PathBuf> {
        let secret_files = self.secrets.values().filter_map(|source| match source {
            SecretSource::File(path) => Some(path),
            _ => None,
        });
        let named = secret_files
            .chain(&self.http.key)
            .map(|path| self.path(path, account));
        let own = [
            self.document.path.clone(),
            self.folder().join("profiles"),
            self.folder().join("tls/ca.key"),
            self.hosts_file(),
        ];
        named.chain(own).chain(self.other_files.clone()).collect()
    }
}

impl Tool {
    pub fn asks(&self) -> bool {
        self.confirm == Some(true)
    }
}

impl Default for Tool {
    fn default() -> Self {
        Self {
            profile: None,
            profiles: Vec::new(),
            enabled: true,
            confirm: None,
            confirm_timeout: Span::seconds(30),
            per_second: None,
            burst: None,
        }
    }
}

impl Default for Rate {
    fn default() -> Self {
        Self {
            per_second: 50.0,
            burst: const { NonZeroU32::new(500).unwrap() },
        }
    }
}

impl Default for Jobs {
    fn default() -> Self {
        Self {
            wait: Span::seconds(50),
            max_running: const { NonZeroUsize::new(256).unwrap() },
            detach: true,
            keep: Span::seconds(14 * 24 * 3600),
            max_bytes: ByteSize(5 << 30),
        }
    }
}

impl Default for Audit {
    fn default() -> Self {
        Self {
            keep: Span::seconds(90 * 24 * 3600),
        }
    }
}

impl Default for Caches {
    fn default() -> Self {
        Self {
            max_bytes: ByteSize(20 << 30),
        }
    }
}

impl Default for Checkpoints {
    fn default() -> Self {
        Self {
            keep: Span::seconds(14 * 24 * 3600),
            max_bytes: ByteSize(10 << 30),
        }
    }
}

impl Default for Listen {
    fn default() -> Self {
        Self((Ipv4Addr::LOCALHOST, 8911).into())
    }
}

impl FromStr for Listen {
    type Err = String;

    /// Takes `ADDRESS:PORT`, or either alone.
    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let default = Self::default().0;
        let with_default_port =
            || HostRule::Exactly(Target::parse(text, default.port()).ok()?).address();
        let with_default_address = || Some(SocketAddr::new(default.ip(), text.parse().ok()?));
        let address = text
            .parse()
            .ok()
            .or_else(with_default_address)
            .or_else(with_default_port);
        address
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not an address; write one like 0.0.0.0:8911"))
    }
}

impl<'de> Deserialize<'de> for Listen {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        crate::api::parse_scalar(deserializer)
    }
}
