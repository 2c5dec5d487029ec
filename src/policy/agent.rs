//! A profile's `[agent]` table: how to run one coding agent unattended.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Host, Target, VariableName};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    /// A name to look up on the profile's `PATH`, or a path. The prompt goes to its standard input.
    pub program: String,
    /// The command that installs it, for the message when it is absent.
    pub install: Option<String>,
    #[serde(default)]
    pub args: Vec<String>,
    /// Added when the caller names a model, which takes the place of `{model}`.
    #[serde(default)]
    pub model_args: Vec<String>,
    #[serde(default)]
    pub output: OutputFormat,
    pub api: Option<Api>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputFormat {
    /// Standard output is the answer, and the exit code tells of failure.
    #[default]
    Text,
    /// Claude Code's `stream-json`.
    Claude,
}

/// The one API that the broker relays to, adding the key on the way.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Api {
    pub upstream: Origin,
    /// The variable that tells the agent its base URL.
    pub url_env: VariableName,
    /// The first of these whose secret is set is used.
    pub keys: Vec<ApiKey>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ApiKey {
    /// The secret's name. In the sandbox, the variable of this name holds a placeholder.
    pub secret: VariableName,
    /// `authorization` gets `Bearer` and the key; any other header gets the key alone.
    pub header: String,
}

/// A scheme, host and port.
#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    pub tls: bool,
    pub target: Target,
}

impl Origin {
    /// The value of a `Host` header for it.
    pub fn authority(&self) -> String {
        let full = self.target.to_string();
        full.strip_suffix(if self.tls { ":443" } else { ":80" }).unwrap_or(&full).to_owned()
    }
}

impl FromStr for Origin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().trim_end_matches('/').to_ascii_lowercase();
        let origin = match lower.split_once("://") {
            Some((scheme @ ("https" | "http"), host)) if !host.contains('/') => {
                let tls = scheme == "https";
                Self { tls, target: Target::parse(host, if tls { 443 } else { 80 })? }
            }
            _ => return Err(format!("{text:?} is not an origin; write one like https://example.com, with no path")),
        };
        if !origin.tls && !matches!(origin.target.host, Host::Address(address) if address.is_loopback()) {
            return Err(format!("{text:?} would send the key in the clear; only a loopback address may use http"));
        }
        Ok(origin)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.tls { "https" } else { "http" }, self.authority())
    }
}

super::serde_as_text!(Origin);
