//! omarchy-mcp's nine tools. Each returns one string, and a refusal is an ordinary result.

mod files;
mod runs;

use std::path::PathBuf;
use std::time::Duration;

use cordon_policy::paths::Resolved;
use cordon_policy::planner::PlanContext;
use rmcp::model::{CallToolResult, ContentBlock};
use serde_json::{Value, json};

use super::native::NativeTools;
use super::python::dumps;
use super::{Listing, adapter};
use crate::api::Result;
use crate::broker::Call;
use crate::run::{ProgramSpec, RunSpec, ShortRun};
use crate::tools::Entry;

pub const TOOLS: &[Listing] = &[
    (
        "claude_execute",
        "claude_execute",
        Entry::drop_in::<runs::Claude>,
    ),
    (
        "codex_execute",
        "codex_execute",
        Entry::drop_in::<runs::Codex>,
    ),
    (
        "hermes_execute",
        "hermes_execute",
        Entry::drop_in::<runs::Hermes>,
    ),
    ("grok_execute", "grok_execute", Entry::drop_in::<runs::Grok>),
    (
        "system_run",
        "system_run",
        Entry::drop_in::<runs::SystemRun>,
    ),
    ("file_read", "file_read", Entry::drop_in::<files::Read>),
    ("file_write", "file_write", Entry::drop_in::<files::Write>),
    ("file_list", "file_list", Entry::drop_in::<files::List>),
    ("status", "status", Entry::drop_in::<Status>),
];
pub const INSTRUCTIONS: &str = "Omarchy VM remote execution server.";

/// A result holds its text twice, and the Python SDK takes 1 MiB in one event.
const ROOM: usize = 500 << 10;
const VERSION_TIMEOUT: Duration = Duration::from_secs(10);

adapter! {
    /// Describes the machine, and says which agents are installed.
    Status {}
    Reads, |call| -> String { status(call).await }
}

async fn status(call: &mut Call) -> Result<String> {
    let status: Value = NativeTools::here(call).tool("status", json!({})).await?;
    let mebibytes = |key: &str| {
        let bytes = status["memory"][key].as_u64();
        bytes.map(|bytes| (bytes + (1 << 19)) >> 20)
    };
    let has = |agent: &str| status["agents"][agent]["available"] == true;
    Ok(dumps(&json!({
        "ok": true,
        "hostname": status["hostname"],
        "platform": "linux",
        "python_version": python_version(call).await.unwrap_or_default(),
        "uptime_s": status["uptime_s"],
        "load_avg": status["load"],
        "memory_total_mb": mebibytes("total_bytes"),
        "memory_available_mb": mebibytes("available_bytes"),
        "claude_available": has("claude"),
        "codex_available": has("codex"),
        "version": "1.0.0",
    })))
}

async fn python_version(call: &Call) -> Result<String> {
    let context = PlanContext::without_data(&call.settings, call.settings.profile("base")?)?;
    let spec = RunSpec::program(context, ProgramSpec::new(["python3", "--version"]));
    let output = ShortRun::within(VERSION_TIMEOUT)
        .succeed(&call.broker.runner, spec)
        .await?;
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

pub fn answer(text: String) -> CallToolResult {
    let mut result = CallToolResult::success(vec![ContentBlock::text(text.clone())]);
    result.structured_content = Some(json!({ "result": text }));
    result
}

pub fn output_schema() -> Value {
    json!({
        "properties": { "result": { "type": "string" } },
        "required": ["result"],
        "type": "object",
    })
}

const fn number<const N: i64>() -> i64 {
    N
}

/// The start of `text` that takes at most `room` bytes as JSON inside a string of JSON.
fn fitting(text: &str, room: usize) -> &str {
    let mut spent = 0;
    let overflow = text.find(|character: char| {
        spent += match character {
            '"' | '\\' => 4,
            '\n' | '\r' | '\t' => 3,
            ' '..='~' => 1,
            _ => 7 * character.len_utf16(),
        };
        spent > room
    });
    &text[..overflow.unwrap_or(text.len())]
}

/// From the original's home folder, if the roots hold that.
fn absolute(call: &Call, path: Option<&str>) -> String {
    let settings = &call.settings;
    let account = &settings.account;
    let home = settings.drop_in.start_folder.as_deref().filter(|home| {
        settings
            .roots
            .holding(&Resolved::new(home).path, account)
            .is_some()
    });
    account
        .absolute(
            path.unwrap_or_default(),
            home.unwrap_or(settings.roots.first()),
        )
        .components()
        .collect::<PathBuf>()
        .to_string_lossy()
        .into_owned()
}
