//! The MCP clients that `cordon install` knows: where each keeps its servers, and what cordon's
//! entry is.

mod formats;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use cordon_policy::config::file::SecretSource;
use cordon_policy::config::{Account, Document};
use cordon_policy::config::{Config, VariableName};
use formats::Format;
use serde_json::{Map, Value, json};

use crate::api::{Code, Result};
use crate::mcp::bridge::Url;
use crate::operator::edit::rewrite;

/// As long as a profile lets a call last by default.
const TIMEOUT_SECONDS: u64 = 14_400;
/// Any other key of an earlier entry is the user's, and stays.
const OWN_KEYS: [&str; 7] = [
    "type",
    "command",
    "args",
    "url",
    "headers",
    "bearer_token_env_var",
    "ssl_verify",
];

const TOKEN_INPUT: &str = "cordon-token";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Client {
    ClaudeCode,
    ClaudeDesktop,
    Codex,
    Hermes,
    Cursor,
    Vscode,
    /// Any other, with the entry that most clients take
    Generic,
}

/// How a client is to reach cordon.
pub enum ClientTransport {
    /// It starts this program, which needs those of `variables` that are set.
    Start {
        command: String,
        args: Vec<String>,
        variables: BTreeSet<VariableName>,
    },
    /// `bridge` is this program, unless the client is on a machine without it.
    Dial {
        url: Url,
        ca: Option<String>,
        bridge: Option<String>,
    },
}

impl Client {
    pub fn user_file(self, account: &Account) -> Option<PathBuf> {
        let home = &account.home.path;
        let config = account.config_folder.parent().unwrap_or(&account.home.path);
        let folder = |variable, usual: PathBuf| {
            std::env::var_os(variable)
                .filter(|set| !set.is_empty())
                .map_or(usual, PathBuf::from)
        };
        Some(match self {
            Self::ClaudeCode => folder("CLAUDE_CONFIG_DIR", home.clone()).join(".claude.json"),
            Self::ClaudeDesktop => config.join("Claude/claude_desktop_config.json"),
            Self::Codex => folder("CODEX_HOME", home.join(".codex")).join("config.toml"),
            Self::Hermes => folder("HERMES_HOME", home.join(".hermes")).join("config.yaml"),
            Self::Cursor => home.join(".cursor/mcp.json"),
            Self::Vscode => config.join("Code/User/mcp.json"),
            Self::Generic => return None,
        })
    }

    /// Relative to the project's folder.
    pub fn project_file(self) -> Option<&'static Path> {
        match self {
            Self::ClaudeCode => Some(".mcp.json"),
            Self::Codex => Some(".codex/config.toml"),
            Self::Cursor => Some(".cursor/mcp.json"),
            Self::Vscode => Some(".vscode/mcp.json"),
            Self::ClaudeDesktop | Self::Hermes | Self::Generic => None,
        }
        .map(Path::new)
    }

    /// For a person on any system.
    pub fn usual_file(self) -> &'static str {
        match self {
            Self::ClaudeCode => "~/.claude.json",
            Self::ClaudeDesktop => {
                "claude_desktop_config.json (on a Mac, in ~/Library/Application Support/Claude)"
            }
            Self::Codex => "~/.codex/config.toml",
            Self::Hermes => "~/.hermes/config.yaml",
            Self::Cursor => "~/.cursor/mcp.json",
            Self::Generic => "your client's list of MCP servers",
            Self::Vscode => "mcp.json (run \"MCP: Open User Configuration\")",
        }
    }

    /// Whether it starts its servers in the project's folder, which cordon then offers.
    pub fn starts_in_project(self) -> bool {
        !matches!(self, Self::ClaudeDesktop | Self::Cursor | Self::Generic)
    }

    pub fn entry(self, way: &ClientTransport) -> Map<String, Value> {
        let bearer = |variable: &str| json!({ "Authorization": format!("Bearer ${{{variable}}}") });
        let mut entry = match (self, way) {
            (Self::ClaudeCode | Self::Vscode, ClientTransport::Start { command, args, .. }) => {
                json!({ "type": "stdio", "command": command, "args": args })
            }
            // These two give a server only the variables that are named.
            (
                Self::Codex,
                ClientTransport::Start {
                    command,
                    args,
                    variables,
                },
            ) => {
                json!({ "command": command, "args": args, "env_vars": variables })
            }
            (
                Self::Hermes,
                ClientTransport::Start {
                    command,
                    args,
                    variables,
                },
            ) => {
                let reference =
                    |name: &VariableName| (name.to_string(), format!("${{{name}}}").into());
                json!({ "command": command, "args": args, "env": Map::from_iter(variables.iter().map(reference)) })
            }
            (_, ClientTransport::Start { command, args, .. }) => {
                json!({ "command": command, "args": args })
            }
            (Self::ClaudeCode | Self::Generic, ClientTransport::Dial { url, .. }) => {
                json!({ "type": "http", "url": url.to_string(), "headers": bearer("CORDON_TOKEN") })
            }
            (Self::Vscode, ClientTransport::Dial { url, .. }) => {
                json!({ "type": "http", "url": url.to_string(), "headers": bearer(&format!("input:{TOKEN_INPUT}")) })
            }
            (Self::Cursor, ClientTransport::Dial { url, .. }) => {
                json!({ "url": url.to_string(), "headers": bearer("env:CORDON_TOKEN") })
            }
            (Self::Codex, ClientTransport::Dial { url, .. }) => {
                json!({ "url": url.to_string(), "bearer_token_env_var": "CORDON_TOKEN" })
            }
            (Self::Hermes, ClientTransport::Dial { url, ca, .. }) => {
                json!({ "url": url.to_string(), "headers": bearer("CORDON_TOKEN"), "ssl_verify": ca })
            }
            // It speaks only stdio to a server that is not on the internet.
            (
                Self::ClaudeDesktop,
                ClientTransport::Dial {
                    url,
                    ca,
                    bridge: Some(command),
                },
            ) => {
                let trust = ca.iter().flat_map(|ca| ["--ca".to_owned(), ca.clone()]);
                let args: Vec<_> = ["connect".to_owned(), url.to_string()]
                    .into_iter()
                    .chain(trust)
                    .collect();
                json!({ "command": command, "args": args })
            }
            (
                Self::ClaudeDesktop,
                ClientTransport::Dial {
                    url,
                    ca,
                    bridge: None,
                },
            ) => json!({
                "command": "npx",
                "args": ["-y", "mcp-remote", url.to_string(), "--header", "Authorization: Bearer ${CORDON_TOKEN}"],
                "env": ca.as_ref().map(|ca| json!({ "NODE_EXTRA_CA_CERTS": ca })),
            }),
        };
        match self {
            Self::ClaudeCode => entry["timeout"] = (TIMEOUT_SECONDS * 1000).into(),
            Self::Codex => entry["tool_timeout_sec"] = TIMEOUT_SECONDS.into(),
            Self::Hermes => entry["timeout"] = TIMEOUT_SECONDS.into(),
            // These have no such setting. A call's `wait` keeps within their limits.
            Self::ClaudeDesktop | Self::Cursor | Self::Vscode | Self::Generic => {}
        }
        entry
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    }

    /// What is left for the person to do.
    pub fn advice(self, way: &ClientTransport) -> Vec<String> {
        let ClientTransport::Dial { ca, .. } = way else {
            return Vec::new();
        };
        let token = match self {
            Self::ClaudeDesktop => {
                "add \"CORDON_TOKEN\": \"TOKEN\" under \"env\" in that entry, as the app passes on \
                 no variable"
            }
            Self::Generic => {
                "put the token in the place of ${CORDON_TOKEN}, unless the client expands that"
            }
            Self::Vscode => "VS Code asks for the token when it first connects, and keeps it",
            _ => "where the client starts: export CORDON_TOKEN=TOKEN",
        };
        let trust = ca.as_ref().and_then(|ca| {
            let file = shlex::try_quote(ca).ok()?;
            match self {
                Self::ClaudeCode => Some(format!(
                    "to trust the server's authority: export NODE_EXTRA_CA_CERTS={file}"
                )),
                Self::Codex => Some(format!(
                    "to trust the server's authority: export CODEX_CA_CERTIFICATE={file}"
                )),
                Self::Cursor | Self::Vscode => Some(format!(
                    "to trust the server's authority: export NODE_EXTRA_CA_CERTS={file}, or on a \
                     Mac: security add-trusted-cert -k ~/Library/Keychains/login.keychain-db \
                     {file}"
                )),
                Self::ClaudeDesktop | Self::Hermes | Self::Generic => None,
            }
        });
        [token.to_owned()].into_iter().chain(trust).collect()
    }

    /// A file that holds nothing but `entry`.
    pub fn snippet(self, entry: &Map<String, Value>) -> Result<String> {
        let (format, section) = self.layout();
        with_token_input(format.with_entry("", section, entry)?, entry)
    }

    /// Returns whether the file had to be changed.
    pub fn install(self, file: &Path, entry: &Map<String, Value>) -> Result<bool> {
        let (format, section) = self.layout();
        rewrite(file, |text| {
            let mut expected = format.parse(text)?;
            let mut merged = expected[section]["cordon"]
                .as_object()
                .cloned()
                .unwrap_or_default();
            // Codex refuses an entry that has keys of the other transport.
            let foreign: &[_] = if entry.contains_key("url") {
                &["env", "env_vars", "cwd"]
            } else {
                &["http_headers", "env_http_headers"]
            };
            merged.retain(|key, _| {
                entry.contains_key(key) || !OWN_KEYS.iter().chain(foreign).any(|own| own == key)
            });
            for (key, value) in entry {
                match (merged.get_mut(key), value) {
                    // The user's flags may narrow the server.
                    (Some(Value::Array(own)), Value::Array(ours))
                        if own.len() > 1 && own[0] == "serve" && ours[0] == "serve" => {}
                    (Some(Value::Array(own)), Value::Array(ours)) if key == "env_vars" => {
                        let missing: Vec<_> = ours
                            .iter()
                            .filter(|name| !own.contains(name))
                            .cloned()
                            .collect();
                        own.extend(missing);
                    }
                    // The user may have put a key itself there.
                    (Some(Value::Object(own)), Value::Object(ours))
                        if self == Self::Hermes && key == "env" =>
                    {
                        for (name, reference) in ours {
                            own.entry(name).or_insert_with(|| reference.clone());
                        }
                    }
                    (Some(Value::Object(own)), Value::Object(ours)) => own.extend(ours.clone()),
                    _ => drop(merged.insert(key.clone(), value.clone())),
                }
            }
            if expected[section]["cordon"].as_object() == Some(&merged) {
                return with_token_input(text.to_owned(), entry);
            }
            let beyond_us = || {
                Code::InvalidArgument
                    .because(format_args!("cordon can't add to its `{section}`"))
                    .fix("add what --print shows")
            };
            if !matches!(expected[section], Value::Object(_) | Value::Null) {
                return Err(beyond_us());
            }
            let edited = format
                .with_entry(text, section, &merged)
                .map_err(|_| beyond_us())?;
            expected[section]["cordon"] = merged.into();
            // Whatever the file's shape, nothing else in it may have changed its meaning.
            format
                .parse(&edited)
                .ok()
                .filter(|now| *now == expected)
                .map(|_| edited)
                .ok_or_else(beyond_us)
                .and_then(|edited| with_token_input(edited, entry))
        })
    }

    /// Returns whether the file had an entry.
    pub fn uninstall(self, file: &Path) -> Result<bool> {
        if self.installed(file)?.is_none() {
            return Ok(false);
        }
        let (format, section) = self.layout();
        // A section that is left empty may be read as absent.
        let others = |text: &str| {
            let mut settings = format.parse(text).ok()?;
            let servers = settings
                .as_object_mut()?
                .remove(section)
                .unwrap_or_default();
            Some((settings, servers.as_object().cloned().unwrap_or_default()))
        };
        rewrite(file, |text| {
            let mut expected = others(text);
            expected
                .iter_mut()
                .for_each(|(_, servers)| drop(servers.remove("cordon")));
            let edited = format.without_entry(text, section)?;
            if others(&edited) != expected {
                return Err(Code::InvalidArgument
                    .because(format_args!(
                        "cordon can't take its entry out of `{section}`"
                    ))
                    .fix("remove it by hand"));
            }
            let input = format!("${{input:{TOKEN_INPUT}}}");
            match text.contains(&input) && !edited.contains(&input) {
                true => formats::json_without_item(&edited, "inputs", TOKEN_INPUT),
                false => Ok(edited),
            }
        })
    }

    pub fn installed(self, file: &Path) -> Result<Option<Map<String, Value>>> {
        let (format, section) = self.layout();
        let Ok(bytes) = std::fs::read(file) else {
            return Ok(None);
        };
        Ok(
            format.parse(&Document::decode(&bytes).unwrap_or_default())?[section]["cordon"]
                .as_object()
                .cloned(),
        )
    }

    /// Whether a server that it starts with `entry` gets the variable `name`.
    pub fn passes_on(self, entry: &Map<String, Value>, name: &str) -> bool {
        let listed = entry
            .get("env_vars")
            .and_then(Value::as_array)
            .into_iter()
            .flatten();
        !matches!(self, Self::Codex | Self::Hermes)
            || entry.get("env").is_some_and(|env| env.get(name).is_some())
            || listed
                .into_iter()
                .any(|item| item == name || item["name"] == name)
    }

    fn layout(self) -> (Format, &'static str) {
        match self {
            Self::Codex => (Format::Toml, "mcp_servers"),
            Self::Hermes => (Format::Yaml, "mcp_servers"),
            Self::Vscode => (Format::Json, "servers"),
            Self::ClaudeCode | Self::ClaudeDesktop | Self::Cursor | Self::Generic => {
                (Format::Json, "mcpServers")
            }
        }
    }
}

/// The variables in which a server looks for secrets, and for the APIs that they belong to.
pub fn needed_variables(config: &Config) -> BTreeSet<VariableName> {
    let catalog = config.catalog().unwrap_or_default();
    let mut names = BTreeSet::new();
    for profile in catalog
        .names()
        .into_iter()
        .flat_map(|name| catalog.get(name))
    {
        names.extend(profile.credentials.keys().cloned());
        if let Some(agent) = &profile.agent {
            names.extend(agent.keys().cloned());
            names.extend(agent.api.iter().flat_map(|api| api.url_env.clone()));
        }
    }
    names.retain(|name| !config.secrets.contains_key(name));
    names.extend(config.secrets.values().filter_map(|source| match source {
        SecretSource::Env(name) => Some(name.clone()),
        _ => None,
    }));
    names
}

/// VS Code expands no variable in a header. It asks for what its file lists under `inputs`.
fn with_token_input(text: String, entry: &Map<String, Value>) -> Result<String> {
    if !json!(entry)
        .to_string()
        .contains(&format!("${{input:{TOKEN_INPUT}}}"))
    {
        return Ok(text);
    }
    let input = json!({ "type": "promptString", "id": TOKEN_INPUT, "description": "Token for cordon", "password": true });
    formats::json_with_item(&text, "inputs", &input)
}
