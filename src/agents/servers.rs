//! Chooses the config's MCP servers for one run of an agent, and tells the agent where they are.
//!
//! To the agent, each is an address at its proxy, whatever is behind that.

use std::ffi::OsString;
use std::path::Path;
use std::{fs, io};

use cordon_policy::config::{McpServer, McpSettings, McpTransport, Origin, OutputFormat};
use cordon_policy::paths::Resolved;
use cordon_policy::planner::PlanContext;
use cordon_sandbox::plan::{Access, ListenerRole};
use http::uri::PathAndQuery;
use serde_json::{Value, json};

use super::install::Install;
use super::settings_file::Format;
use super::state::create_file;
use crate::net::MCP_ROUTE;

/// The first word after one of these, options aside, is a program too.
const INTERPRETERS: [&str; 14] = [
    "node", "python", "bash", "sh", "deno", "bun", "ruby", "perl", "php", "java", "npx", "tsx",
    "uv", "uvx",
];

pub struct Server {
    pub name: String,
    /// Where the agent finds it.
    pub url: String,
    pub context: PlanContext,
    pub place: ServerPlace,
}

pub enum ServerPlace {
    Command(Vec<OsString>),
    Url(Origin, PathAndQuery),
}

impl Server {
    /// Those for the agent of `context`. For one that can't be had, it adds a note. It blocks.
    pub(super) fn all_for(context: &PlanContext, notes: &mut Vec<String>) -> Vec<Self> {
        let profile = &context.profile;
        let can_take = profile
            .agent
            .as_ref()
            .is_some_and(|it| it.mcp.is_some() || it.output == OutputFormat::Acp);
        let mut all = Vec::new();
        for (name, server) in &context.settings.config.mcp {
            let is_named = |names: &Vec<String>| {
                profile
                    .agent_names(|_| true)
                    .any(|own| names.iter().any(|it| it == own))
            };
            let found = match server.agents.as_ref().map(is_named) {
                Some(false) => continue,
                None if !can_take => continue,
                _ if !can_take => Err(format!("the profile {} has no [agent.mcp]", profile.name)),
                _ => Self::new(name.get_ref(), server, context),
            };
            match found {
                Ok(server) => all.push(server),
                Err(cause) => notes.push(format!(
                    "the agent did not get the MCP server {name}: {cause}"
                )),
            }
        }
        all
    }

    fn new(name: &str, server: &McpServer, agent: &PlanContext) -> Result<Self, String> {
        let profile = agent
            .settings
            .profile(&server.profile)
            .map_err(|error| error.message)?;
        let mut context = agent.for_mcp_server(profile);
        let place = match &server.transport {
            McpTransport::Url(origin, path) => ServerPlace::Url(origin.clone(), path.clone()),
            McpTransport::Command(words) => ServerPlace::Command(locate(words, &mut context)?),
        };
        Ok(Self {
            name: name.to_owned(),
            url: format!(
                "http://{}{MCP_ROUTE}{name}",
                agent.address_of(ListenerRole::Proxy)
            ),
            context,
            place,
        })
    }
}

/// Grants `context` the program's install, and returns the command.
fn locate(words: &[String], context: &mut PlanContext) -> Result<Vec<OsString>, String> {
    let Install {
        mut command,
        mut files,
        ..
    } = Install::of(context, words[0].trim())?;
    let name = Path::new(words[0].trim())
        .file_name()
        .unwrap_or_default()
        .to_string_lossy();
    let name = name.trim_end_matches(|it: char| it.is_ascii_digit() || it == '.');
    let mut awaits_script = INTERPRETERS.contains(&name);
    for word in &words[1..] {
        let word = word.replace("{cwd}", &context.workspace.cwd.to_string_lossy());
        let path = context.account().absolute(&word, Path::new(""));
        if awaits_script && !word.starts_with('-') && word != "run" {
            awaits_script = false;
            if path.is_absolute() {
                files.extend(Install::around(context, &path)?);
            }
        }
        command.push(if word.starts_with("~/") {
            path.into()
        } else {
            word.into()
        });
    }
    let readable = |files: Resolved| (files, Access::Read);
    context.grants = files.into_iter().map(readable).collect();
    Ok(command)
}

/// Lists `servers` in the agent's `state`, in the place of those that an earlier job has had.
pub(super) fn announce(servers: &[Server], mcp: &McpSettings, state: &Path) -> io::Result<()> {
    let file = state.join(&mcp.file.0);
    let unfit = || io::Error::other("it can't be parsed");
    let format = Format::of(&file).ok_or_else(unfit)?;
    let text = fs::read(&file).unwrap_or_default();
    let has_earlier = memchr::memmem::find(&text, MCP_ROUTE.as_bytes()).is_some();
    if servers.is_empty() && !has_earlier {
        return Ok(());
    }
    let settings = (!text.trim_ascii().is_empty()).then(|| format.parse(&text).ok_or_else(unfit));
    let mut settings = settings
        .transpose()?
        .filter(Value::is_object)
        .unwrap_or(json!({}));
    let mut table = settings[&mcp.key].as_object().cloned().unwrap_or_default();
    let is_brokers = |entry: &Value| {
        entry
            .to_string()
            .split("http://127.0.0.1:")
            .skip(1)
            .any(|it| it.contains(MCP_ROUTE))
    };
    table.retain(|_, entry| !is_brokers(entry));
    for server in servers {
        let entry = json!(mcp.entry).to_string().replace("{url}", &server.url);
        table.insert(server.name.clone(), serde_json::from_str(&entry)?);
    }
    settings[&mcp.key] = table.into();
    for (key, value) in &mcp.settings {
        settings[key] = json!(value);
    }
    create_file(
        &file,
        format.render(&settings).ok_or_else(unfit)?.as_bytes(),
        false,
    )
}
