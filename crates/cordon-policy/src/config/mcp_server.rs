//! `[mcp.NAME]` in the config: one of the user's MCP servers, for the agents.

use http::Uri;
use http::uri::PathAndQuery;
use serde::Deserialize;

use super::hosts::Origin;

const DEFAULT_PROFILE: &str = "mcp";

#[derive(Debug, Deserialize)]
#[serde(try_from = "Table")]
pub struct McpServer {
    pub transport: McpTransport,
    /// That of its sandbox. For a URL, only the credentials count.
    pub profile: String,
    /// Without any, all.
    pub agents: Option<Vec<String>>,
}

#[derive(Debug)]
pub enum McpTransport {
    /// Never empty.
    Command(Vec<String>),
    Url(Origin, PathAndQuery),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    command: Option<Vec<String>>,
    url: Option<String>,
    profile: Option<String>,
    agents: Option<Vec<String>>,
}

impl McpServer {
    /// It becomes part of its tools' names, and of an address.
    pub fn is_name(text: &str) -> bool {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        (1..=64).contains(&text.len()) && text.bytes().all(is_plain)
    }
}

impl TryFrom<Table> for McpServer {
    type Error = String;

    fn try_from(table: Table) -> Result<Self, String> {
        let transport = match (table.command, table.url) {
            (Some(words), None) if !words.is_empty() => McpTransport::Command(words),
            (None, Some(url)) => {
                let invalid = || "`url` must be like https://mcp.example.com/mcp".to_owned();
                let parts = url
                    .trim()
                    .parse::<Uri>()
                    .map_err(|_| invalid())?
                    .into_parts();
                let (scheme, host) = parts.scheme.zip(parts.authority).ok_or_else(invalid)?;
                if host.as_str().contains('@') {
                    return Err(
                        "`url` can't hold a password; give it a profile with [credentials]".into(),
                    );
                }
                let path = parts.path_and_query.ok_or_else(invalid)?;
                McpTransport::Url(format!("{scheme}://{host}").parse()?, path)
            }
            _ => return Err("an MCP server needs either a `command` or a `url`".into()),
        };
        let tidy = |name: &str| name.trim().to_lowercase();
        Ok(Self {
            transport,
            profile: tidy(table.profile.as_deref().unwrap_or(DEFAULT_PROFILE)),
            agents: table
                .agents
                .map(|names| names.iter().map(|it| tidy(it)).collect()),
        })
    }
}
