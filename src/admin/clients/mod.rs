//! The MCP clients that `cordon install` knows: where each keeps its servers, and what cordon's
//! entry is.

mod formats;

use std::path::{Path, PathBuf};

use formats::Format;
use serde_json::{Map, Value, json};

use super::edit::rewrite;
use crate::config::{Account, Document};
use crate::mcp::bridge::Url;
use crate::wire::{Code, Result};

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

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Client {
    ClaudeCode,
    ClaudeDesktop,
    Codex,
    Hermes,
    Cursor,
    Vscode,
}

/// How a client is to reach cordon.
pub enum ClientTransport {
    /// It starts this program with these arguments.
    Start(String, Vec<String>),
    /// `bridge` is this program, unless the client is on a machine without it.
    Dial {
        url: Url,
        ca: Option<String>,
        bridge: Option<String>,
    },
}

impl Client {
    pub fn user_file(self, account: &Account) -> PathBuf {
        let home = &account.home.path;
        let config = account.config_folder.parent().unwrap_or(&account.home.path);
        let folder = |variable, usual: PathBuf| {
            std::env::var_os(variable)
                .filter(|set| !set.is_empty())
                .map_or(usual, PathBuf::from)
        };
        match self {
            Self::ClaudeCode => folder("CLAUDE_CONFIG_DIR", home.clone()).join(".claude.json"),
            Self::ClaudeDesktop => config.join("Claude/claude_desktop_config.json"),
            Self::Codex => folder("CODEX_HOME", home.join(".codex")).join("config.toml"),
            Self::Hermes => folder("HERMES_HOME", home.join(".hermes")).join("config.yaml"),
            Self::Cursor => home.join(".cursor/mcp.json"),
            Self::Vscode => config.join("Code/User/mcp.json"),
        }
    }

    /// Relative to the project's folder.
    pub fn project_file(self) -> Option<&'static Path> {
        match self {
            Self::ClaudeCode => Some(".mcp.json"),
            Self::Codex => Some(".codex/config.toml"),
            Self::Cursor => Some(".cursor/mcp.json"),
            Self::Vscode => Some(".vscode/mcp.json"),
            Self::ClaudeDesktop | Self::Hermes => None,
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
            Self::Vscode => "mcp.json (run \"MCP: Open User Configuration\")",
        }
    }

    /// Whether it starts its servers in the project's folder, which cordon then offers.
    pub fn starts_in_project(self) -> bool {
        !matches!(self, Self::ClaudeDesktop | Self::Cursor)
    }

    pub fn entry(self, way: &ClientTransport) -> Map<String, Value> {
        let bearer = |variable: &str| json!({ "Authorization": format!("Bearer ${{{variable}}}") });
        let mut entry = match (self, way) {
            (Self::ClaudeCode | Self::Vscode, ClientTransport::Start(command, args)) => {
                json!({ "type": "stdio", "command": command, "args": args })
            }
            (_, ClientTransport::Start(command, args)) => {
                json!({ "command": command, "args": args })
            }
            (Self::ClaudeCode, ClientTransport::Dial { url, .. }) => {
                json!({ "type": "http", "url": url.to_string(), "headers": bearer("CORDON_TOKEN") })
            }
            (Self::Vscode, ClientTransport::Dial { url, .. }) => {
                json!({ "type": "http", "url": url.to_string(), "headers": bearer("env:CORDON_TOKEN") })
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
            Self::ClaudeDesktop | Self::Cursor | Self::Vscode => {}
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
                Self::ClaudeDesktop | Self::Hermes => None,
            }
        });
        [token.to_owned()].into_iter().chain(trust).collect()
    }

    /// A file that holds nothing but `entry`.
    pub fn snippet(self, entry: &Map<String, Value>) -> Result<String> {
        let (format, section) = self.layout();
        format.with_entry("", section, entry)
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
                    (Some(Value::Object(own)), Value::Object(ours)) => own.extend(ours.clone()),
                    _ => drop(merged.insert(key.clone(), value.clone())),
                }
            }
            if expected[section]["cordon"].as_object() == Some(&merged) {
                return Ok(text.to_owned());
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

    fn layout(self) -> (Format, &'static str) {
        match self {
            Self::Codex => (Format::Toml, "mcp_servers"),
            Self::Hermes => (Format::Yaml, "mcp_servers"),
            Self::Vscode => (Format::Json, "servers"),
            Self::ClaudeCode | Self::ClaudeDesktop | Self::Cursor => (Format::Json, "mcpServers"),
        }
    }
}
