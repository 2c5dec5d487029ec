//! Copies the user's own instructions, skills and settings into a new conversation, without
//! credentials.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::{fs, io};

use cordon_policy::config::{Account, AgentState};
use cordon_policy::paths::{Resolved, open_plain_file};
use cordon_policy::planner::PlanContext;
use cordon_policy::redact::Redactor;
use rustix::fs::CWD;
use serde_json::Value;

use super::settings_file::Format;
use super::state::{create_file, is_executable};

const MAX_BYTES: u64 = 64 << 20;
const MAX_FILES: usize = 20_000;
const SKIPPED_NAMES: [&str; 7] = [
    ".git",
    ".env",
    ".netrc",
    ".npmrc",
    "auth.json",
    "credentials.json",
    ".credentials.json",
];
/// Tables whose values are anyone's guess, and often keys. An MCP server's are also in its URL and
/// arguments.
const SECRET_TABLES: [&str; 4] = ["env", "headers", "mcp_servers", "mcpservers"];
const SECRET_ENDINGS: [&str; 7] = [
    "key",
    "token",
    "secret",
    "password",
    "credential",
    "credentials",
    "authorization",
];

struct Import<'a> {
    context: &'a PlanContext,
    redactor: &'a Redactor,
    omit: &'a [String],
    bytes_left: u64,
    files_left: usize,
    /// The folders being copied, since links can make a circle.
    within: Vec<PathBuf>,
    notes: Vec<String>,
}

/// Returns notes on what could not be copied.
pub fn import(
    settings: &AgentState,
    context: &PlanContext,
    redactor: &Redactor,
    state: &Path,
) -> Vec<String> {
    let own = own_folder(settings, context.account());
    let bytes_left = MAX_BYTES;
    let files_left = MAX_FILES;
    let within = Vec::new();
    let notes = Vec::new();
    let mut import = Import {
        context,
        redactor,
        omit: &settings.omit,
        bytes_left,
        files_left,
        within,
        notes,
    };
    for name in &settings.import {
        import.entry(&own.join(&name.0), &state.join(&name.0));
    }
    import.notes.truncate(5);
    import.notes
}

/// Where the user's own agent keeps its settings.
pub fn own_folder(settings: &AgentState, account: &Account) -> PathBuf {
    let moved = settings
        .env
        .as_ref()
        .and_then(|name| std::env::var_os(name.as_str()));
    let moved = moved.map(PathBuf::from).filter(|path| path.is_absolute());
    moved.unwrap_or_else(|| account.home.path.join(&settings.folder.0))
}

impl Import<'_> {
    fn entry(&mut self, from: &Path, to: &Path) {
        if let Err(error) = self.copy(from, to) {
            self.notes
                .push(format!("the agent did not get {}: {error}", from.display()));
        }
    }

    fn copy(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let source = Resolved::new(from);
        let is_skipped = |path: &Path| SKIPPED_NAMES.iter().any(|name| path.ends_with(name));
        if source.inode.is_none()
            || is_skipped(from)
            || is_skipped(&source.path)
            || self.within.contains(&source.path)
        {
            return Ok(());
        }
        if source
            .links
            .iter()
            .any(|(link, _)| self.context.is_in_a_root(link))
        {
            return Err(io::Error::other(
                "it goes through a link inside a root, which a run could have made",
            ));
        }
        if (self.within.is_empty() || !source.links.is_empty() || source.is_folder())
            && self.context.is_private(&source.path)
        {
            return Err(io::Error::other("it is one of cordon's own files"));
        }
        self.files_left = self
            .files_left
            .checked_sub(1)
            .ok_or_else(|| io::Error::other("there are too many files"))?;
        if !source.is_folder() {
            return self.file(&source.path, to);
        }
        let entries = fs::read_dir(&source.path)?;
        self.within.push(source.path);
        entries
            .flatten()
            .for_each(|entry| self.entry(&entry.path(), &to.join(entry.file_name())));
        self.within.pop();
        Ok(())
    }

    fn file(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let source = open_plain_file(CWD, from)?;
        let mut content = Vec::new();
        let length = source.metadata()?.len();
        self.bytes_left = self
            .bytes_left
            .checked_sub(length)
            .ok_or_else(|| io::Error::other("there is more than 64 MiB"))?;
        (&source).take(length).read_to_end(&mut content)?;
        // A file that the profile names is a setting. One inside a folder is a skill's own
        // business.
        if self.within.is_empty() {
            content = self.without_credentials(to, content)?;
        }
        create_file(
            to,
            &self.redactor.part(&content, 0..content.len()),
            is_executable(&source),
        )
    }

    fn without_credentials(&self, name: &Path, content: Vec<u8>) -> io::Result<Vec<u8>> {
        let Some(format) = Format::of(name) else {
            return Ok(content);
        };
        let rewritten = format
            .parse(&content)
            .and_then(|it| format.render(&self.scrub(it)));
        rewritten.map(String::into_bytes).ok_or_else(|| {
            io::Error::other("it can't be parsed, so its credentials can't be taken out")
        })
    }

    fn scrub(&self, value: Value) -> Value {
        let is_dropped = |key: &String, value: &Value| {
            let lower = key.to_lowercase();
            self.omit.contains(key)
                || SECRET_TABLES.iter().any(|table| lower.ends_with(table))
                || (value.is_string()
                    && SECRET_ENDINGS.iter().any(|ending| lower.ends_with(ending)))
        };
        match value {
            Value::Array(items) => items.into_iter().map(|item| self.scrub(item)).collect(),
            Value::Object(fields) => {
                let kept = fields
                    .into_iter()
                    .filter(|(key, value)| !is_dropped(key, value));
                Value::Object(kept.map(|(key, value)| (key, self.scrub(value))).collect())
            }
            other => other,
        }
    }
}
