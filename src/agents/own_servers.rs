//! The MCP servers in the user's own settings for an agent. The import leaves them out.

use std::collections::BTreeMap;
use std::path::Path;

use cordon_policy::config::{Agent, Settings};
use cordon_policy::paths::{Resolved, read_plain_file};
use rustix::fs::CWD;
use serde_json::Value;

use super::import::own_folder;
use super::settings_file::Format;

const MAX_BYTES: u64 = 64 << 20;
const SECRET_WORDS: [&str; 5] = ["key", "token", "secret", "password", "auth"];
const WITHHELD: &str = "SECRET";

pub struct OwnServer {
    /// As `[mcp.NAME]` can have it.
    pub name: String,
    entry: Value,
}

impl OwnServer {
    /// Those that the config lacks. With `project`, of the servers for single projects only that one's.
    pub fn missing(agent: &Agent, settings: &Settings, project: Option<&Path>) -> Vec<Self> {
        let Some((state, mcp)) = agent.state.as_ref().zip(agent.mcp.as_ref()) else {
            return Vec::new();
        };
        let folder = own_folder(state, &settings.account);
        let mut files = Vec::from_iter(
            state
                .import
                .iter()
                .chain([&mcp.file])
                .map(|it| folder.join(&it.0)),
        );
        // Claude Code has such a file beside its folder, unless that is moved.
        files.extend(
            mcp.file
                .to_string()
                .starts_with('.')
                .then(|| settings.account.home.path.join(&mcp.file.0)),
        );
        let read = |file: &Path| {
            let format = Format::of(file)?;
            format.parse(&read_plain_file(CWD, &Resolved::new(file).path, MAX_BYTES).ok()?)
        };
        let mut entries = BTreeMap::new();
        for all in files.iter().filter_map(|file| read(file)) {
            let projects = all["projects"].as_object().into_iter().flatten();
            let projects =
                projects.filter(|(folder, _)| project.is_none_or(|it| it == Path::new(folder)));
            for table in [&all].into_iter().chain(projects.map(|(_, table)| table)) {
                entries.extend(table[&mcp.key].as_object().cloned().unwrap_or_default());
            }
        }
        let is_plain = |it: char| it.is_ascii_alphanumeric() || it == '_';
        let all = entries.into_iter().map(|(name, entry)| Self {
            name: name.replace(|it| !is_plain(it), "-"),
            entry,
        });
        all.filter(|it| it.is_wanted() && !settings.config.mcp.contains_key(it.name.as_str()))
            .collect()
    }

    /// cordon itself is no server for a run.
    fn is_wanted(&self) -> bool {
        let is_cordon = self.name == "cordon"
            || self
                .words()
                .first()
                .is_some_and(|it| Path::new(it).ends_with("cordon"));
        !is_cordon && self.entry["enabled"] != false && self.entry["disabled"] != true
    }

    fn words(&self) -> Vec<&str> {
        let parts = [&self.entry["command"], &self.entry["args"]].into_iter();
        let words = parts.flat_map(|part| {
            part.as_array()
                .map_or(std::slice::from_ref(part), Vec::as_slice)
        });
        words.filter_map(Value::as_str).collect()
    }

    /// Its table for the config, without any secret.
    pub fn as_config(&self, settings: &Settings) -> String {
        let mut table = toml::Table::new();
        match ["url", "httpUrl"]
            .iter()
            .find_map(|key| self.entry[key].as_str())
        {
            Some(url) => table.insert("url".into(), bare_url(url).into()),
            None => table.insert("command".into(), without_secrets(&self.words()).into()),
        };
        let tables = ["env", "environment", "headers", "http_headers"]
            .map(|key| self.entry[key].as_object());
        let names = Vec::from_iter(
            tables
                .into_iter()
                .flatten()
                .flat_map(|it| it.keys().map(|name| name.escape_debug().to_string())),
        );
        let mut more = match names.is_empty() {
            true => String::new(),
            false => format!(
                "# For {}, give it a `profile` with [credentials] or [env.set].\n",
                names.join(", ")
            ),
        };
        if self.entry["type"] == "sse" {
            more += "# That is an address for SSE. Give its one for Streamable HTTP instead.\n";
        }
        settings
            .redactor
            .text(&format!("[mcp.{}]\n{table}{more}", self.name))
            .into_owned()
    }
}

fn without_secrets(words: &[&str]) -> Vec<String> {
    let is_secret = |name: &str| {
        SECRET_WORDS
            .iter()
            .any(|word| name.to_lowercase().contains(word))
    };
    let before = [""].into_iter().chain(words.iter().copied());
    let clean = |(before, word): (&str, &&str)| match word.split_once(['=', ':']) {
        _ if before.starts_with('-') && !before.contains('=') && is_secret(before) => {
            WITHHELD.into()
        }
        Some((name, _)) if is_secret(name) => format!("{}{WITHHELD}", &word[..=name.len()]),
        _ if word.contains("://") => bare_url(word),
        _ => (*word).to_owned(),
    };
    before.zip(words).map(clean).collect()
}

/// Without a sign-in or a query.
fn bare_url(url: &str) -> String {
    let url = url.split(['?', '#']).next().unwrap_or_default();
    let (scheme, rest) = url.split_once("://").unwrap_or(("https", url));
    let end = rest.find('/').unwrap_or(rest.len());
    format!(
        "{scheme}://{}",
        &rest[rest[..end].rfind('@').map_or(0, |at| at + 1)..]
    )
}
