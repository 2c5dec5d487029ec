//! A profile's `[agent]` table: how to run one coding agent unattended.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Component, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::hosts::Origin;
use super::{HostRule, VariableName};

/// An unattended run gets `args`, the credential's, `model_args`, `resume_args` and `prompt_args`,
/// in that order.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    /// A name to look up on the profile's `PATH`, or a path.
    pub program: String,
    /// The command that installs it, for the message when it is absent.
    pub install: Option<String>,
    #[serde(default)]
    pub args: Vec<String>,
    /// Take the place of `args` and `prompt_args` in an interactive session.
    #[serde(default)]
    pub interactive_args: Vec<String>,
    /// Added when the caller names a model, which takes the place of `{model}`.
    #[serde(default)]
    pub model_args: Vec<String>,
    /// Added when a conversation goes on. Its id takes the place of `{session}`.
    #[serde(default)]
    pub resume_args: Vec<String>,
    /// The same for an interactive session, if those differ.
    #[serde(default)]
    pub interactive_resume_args: Vec<String>,
    /// The prompt takes the place of `{prompt}`. If that is not among them, it goes to standard
    /// input.
    #[serde(default)]
    pub prompt_args: Vec<String>,
    /// If there are any, the program is run again with these when it has ended, in the same
    /// sandbox.
    #[serde(default)]
    pub report_args: Vec<String>,
    #[serde(default)]
    pub output: OutputFormat,
    /// How a message reaches it while it works.
    pub steer: Option<Steering>,
    /// If it is started in another way for `steer`, these take the place of `args`. The model, the
    /// conversation and the prompt then go by its protocol.
    #[serde(default)]
    pub steer_args: Vec<String>,
    /// The slash commands that come with it, if it does not tell them from the user's own.
    #[serde(default)]
    pub builtin_commands: Vec<String>,
    /// What it asks for as it starts, can do without, and has no switch for.
    #[serde(default)]
    pub does_without: Vec<HostRule>,
    /// Whether it is offered only where it is installed.
    #[serde(default)]
    pub optional: bool,
    pub state: Option<AgentState>,
    pub api: Option<Api>,
    pub login: Option<Login>,
    pub mcp: Option<McpSettings>,
}

/// Where an agent's settings list MCP servers. One that speaks ACP can do without.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct McpSettings {
    /// In its state: JSON, TOML or YAML.
    pub file: InnerPath,
    /// The table in there, by the servers' names.
    pub key: String,
    /// What it needs to know of a server that speaks HTTP. The address takes the place of `{url}`.
    pub entry: toml::Table,
    /// Further keys for that file, if it gets a server.
    #[serde(default, skip_serializing_if = "toml::Table::is_empty")]
    pub settings: toml::Table,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputFormat {
    /// Standard output is the answer, and the exit code tells of failure.
    #[default]
    Text,
    /// Claude Code's `stream-json`, which Grok can write too.
    Claude,
    Codex,
    Hermes,
    /// The Agent Client Protocol, on standard input and output.
    Acp,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Steering {
    /// A further line of Claude Code's `stream-json` input.
    Claude,
    /// `turn/steer`, to Codex's app server.
    Codex,
    /// Grok's addition to the Agent Client Protocol.
    Interject,
    /// A further prompt in that protocol.
    Prompt,
}

/// A kind of login whose tokens the broker can hold and refresh.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Provider {
    Chatgpt,
    Xai,
    Nous,
}

impl Provider {
    pub fn api_host(self) -> &'static str {
        match self {
            Self::Chatgpt => "chatgpt.com",
            Self::Xai => "cli-chat-proxy.grok.com",
            Self::Nous => "inference-api.nousresearch.com",
        }
    }

    /// The host and the path.
    pub fn token_endpoint(self) -> (&'static str, &'static str) {
        match self {
            Self::Chatgpt => ("auth.openai.com", "/oauth/token"),
            Self::Xai => ("auth.x.ai", "/oauth2/token"),
            Self::Nous => ("portal.nousresearch.com", "/api/oauth/token"),
        }
    }

    /// What its login file calls the access token.
    pub fn access_key(self) -> &'static str {
        if self == Self::Xai {
            "key"
        } else {
            "access_token"
        }
    }
}

/// The folder where an agent keeps its settings and sessions. Each conversation gets a private one.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct AgentState {
    /// The variable that tells the agent where it is.
    pub env: Option<VariableName>,
    /// Its usual place, beneath the home folder.
    pub folder: InnerPath,
    /// What to copy from the user's own.
    #[serde(default)]
    pub import: Vec<InnerPath>,
    /// Keys to drop from imported settings, besides those that look like credentials.
    #[serde(default)]
    pub omit: Vec<String>,
    /// Files to create, and their content. The working folder, in quotes, takes the place of `{cwd}`.
    #[serde(default)]
    pub seed: BTreeMap<InnerPath, String>,
    /// Finds the id of an interactive session in a file's path, a line break and its start.
    pub session: Option<SessionPattern>,
}

/// A regular expression, whose first group is the id.
#[derive(Clone, Debug, SerializeDisplay, DeserializeFromStr)]
pub struct SessionPattern(regex_lite::Regex);

/// The one API that the broker relays to, adding the key on the way.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Api {
    pub upstream: Origin,
    /// Whether the agent calls the API by its real name, and so needs no base URL.
    #[serde(default)]
    pub by_name: bool,
    /// Ends the base URL that the agent is given.
    #[serde(default)]
    pub url_path: String,
    /// The variable that tells the agent its base URL.
    pub url_env: Option<VariableName>,
    /// The base URL takes the place of `{url}`.
    #[serde(default)]
    pub args: Vec<String>,
    /// The first of these whose secret is set is used.
    pub keys: Vec<ApiKey>,
    /// Files to create in the agent's state when a key is used.
    #[serde(default)]
    pub seed: BTreeMap<InnerPath, String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ApiKey {
    pub secret: VariableName,
    /// The variable that holds the placeholder in the sandbox, if not the secret's own name.
    pub env: Option<VariableName>,
    /// Gets the key alone. Without it, `Authorization` gets `Bearer` and the key.
    pub header: Option<String>,
    /// For a key that belongs to another API than the table's.
    pub upstream: Option<Origin>,
    pub url_path: Option<String>,
    /// Added when this key is used.
    #[serde(default)]
    pub args: Vec<String>,
    /// The agent's login prints this kind of key, which begins like so.
    pub token_prefix: Option<String>,
}

/// How `cordon login` signs the agent in to a subscription.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    pub args: Vec<String>,
    /// What the person is told first.
    pub notice: Option<String>,
    /// With one, `file` stays with the broker, and a run gets placeholders.
    pub provider: Option<Provider>,
    /// What the login may reach, and a run that is given `file`.
    #[serde(default)]
    pub hosts: Vec<HostRule>,
    /// The JSON file, in the agent's state, where the login leaves its credentials.
    pub file: Option<InnerPath>,
    /// JSON pointers to what a refresh must leave as it is, such as the account.
    #[serde(default)]
    pub unchanged: Vec<String>,
    /// Added to a run that uses `file`.
    #[serde(default)]
    pub run_args: Vec<String>,
}

/// A relative path that can't lead out of the folder that it is joined to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr)]
pub struct InnerPath(pub PathBuf);

impl Agent {
    /// The names of the secrets that can be its key.
    pub fn keys(&self) -> impl Iterator<Item = &VariableName> {
        self.api
            .iter()
            .flat_map(|api| &api.keys)
            .map(|key| &key.secret)
    }

    /// Whether `secret` is one of its keys, and goes to `upstream` unless the config names another.
    pub fn sends(&self, secret: &VariableName, upstream: &Origin) -> bool {
        self.api.iter().any(|api| {
            let mut keys = api.keys.iter();
            keys.any(|key| key.secret == *secret && api.upstream_of(key) == upstream)
        })
    }
}

impl Api {
    pub fn upstream_of<'a>(&'a self, key: &'a ApiKey) -> &'a Origin {
        key.upstream.as_ref().unwrap_or(&self.upstream)
    }
}

impl SessionPattern {
    pub fn find<'a>(&self, text: &'a str) -> Option<&'a str> {
        Some(self.0.captures(text)?.get(1)?.as_str())
    }
}

impl FromStr for SessionPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match regex_lite::Regex::new(text) {
            Ok(regex) if regex.captures_len() > 1 => Ok(Self(regex)),
            Ok(_) => Err(format!("{text:?} needs a group in brackets, for the id")),
            Err(error) => Err(format!("{text:?} is no regular expression: {error}")),
        }
    }
}

impl fmt::Display for SessionPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for InnerPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let path = PathBuf::from(text.trim());
        if path.as_os_str().is_empty()
            || !path
                .components()
                .all(|part| matches!(part, Component::Normal(_)))
        {
            return Err(format!("{text:?} must be a relative path without `..`"));
        }
        Ok(Self(path))
    }
}

impl fmt::Display for InnerPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}
