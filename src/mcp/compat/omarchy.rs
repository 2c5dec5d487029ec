//! omarchy-mcp's nine tools. Each returns one string, and a refusal is an ordinary result.

use std::path::Path;

use serde_json::{Value, json};

use super::native::{NativeTools, content, exit_code};
use super::{Listing, adapter};
use crate::broker::Call;
use crate::paths::Resolved;
use crate::tools::Entry;
use crate::wire::files::EntryKind;
use crate::wire::{Cause, Code, Error, Result, State};

pub const TOOLS: &[Listing] = &[
    ("claude_execute", "claude_execute", Entry::drop_in::<Claude>),
    ("codex_execute", "codex_execute", Entry::drop_in::<Codex>),
    ("hermes_execute", "hermes_execute", Entry::drop_in::<Hermes>),
    ("grok_execute", "grok_execute", Entry::drop_in::<Grok>),
    ("system_run", "system_run", Entry::drop_in::<SystemRun>),
    ("file_read", "file_read", Entry::drop_in::<FileRead>),
    ("file_write", "file_write", Entry::drop_in::<FileWrite>),
    ("file_list", "file_list", Entry::drop_in::<FileList>),
    ("status", "status", Entry::drop_in::<Status>),
];
const MAX_ENTRIES: usize = 100_000;

const fn number<const N: i64>() -> i64 {
    N
}

fn overwrite() -> String {
    "overwrite".into()
}

macro_rules! agent {
    ($name:ident, $tool:literal, $default:literal, $most:literal) => {
        adapter! {
            /// Gives this coding agent a task in a sandbox, waits, and returns its answer. timeout
            /// is in seconds.
            $name { prompt: String, cwd: Option<String>, #[serde(default = $default)] timeout: i64 }
            Runs, |call| -> String { Ok(prompt_agent(call, $tool, prompt, cwd, timeout.clamp(30, $most)).await) }
        }
    };
}
agent!(Claude, "claude_execute", "number::<300>", 1800);
agent!(Codex, "codex_execute", "number::<120>", 600);
agent!(Hermes, "hermes_execute", "number::<300>", 1800);
agent!(Grok, "grok_execute", "number::<300>", 1800);

adapter! {
    /// Runs one command from the allow-list in a sandbox, with no shell. timeout is in seconds,
    /// from 5 to 300.
    SystemRun { command: String, cwd: Option<String>, #[serde(default = "number::<60>")] timeout: i64 }
    Runs, |call| -> String { Ok(system_run(call, command, cwd, timeout.clamp(5, 300)).await.to_string()) }
}

adapter! {
    /// Reads lines of a file within the roots. offset counts from 0.
    FileRead { path: String, #[serde(default)] offset: i64, #[serde(default = "number::<2000>")] limit: i64 }
    Reads, |call| -> String {
        let arguments = json!({ "path": absolute(call, Some(&path)), "offset": offset.max(0), "limit": limit.max(1) });
        let page = NativeTools::here(call).tool::<Value>("file_read", arguments).await;
        let page = page.map_err(|error| reword(error, &path, "File not found", "Path is a directory"))?;
        let mut answer = json!({ "content": String::from_utf8_lossy(&content(&page)) });
        ["total_lines", "offset", "returned_lines", "truncated"].into_iter().for_each(|key| answer[key] = page[key].clone());
        Ok(answer.to_string())
    }
}

adapter! {
    /// Writes a file within the roots, and makes its folders. mode is overwrite or append.
    FileWrite { path: String, content: String, #[serde(default = "overwrite")] mode: String }
    Changes, |call| -> String {
        let arguments = json!({ "path": absolute(call, Some(&path)), "content": content, "mode": (mode == "append").then_some(&mode) });
        let written = NativeTools::here(call).tool::<Value>("file_write", arguments).await;
        let written = written.map_err(|error| reword(error, &path, "cannot resolve path", "Path is a directory"))?;
        Ok(json!({ "ok": true, "path": written["path"], "mode": mode, "bytes": written["bytes"] }).to_string())
    }
}

adapter! {
    /// Lists a folder within the roots, by default the home folder.
    FileList { path: Option<String> }
    Reads, |call| -> String { file_list(call, path).await }
}

adapter! {
    /// Describes the machine, and says which agents are installed.
    Status {}
    Reads, |call| -> String {
        let status: Value = NativeTools::here(call).tool("status", json!({})).await?;
        let mebibytes = |key: &str| status["memory"][key].as_u64().map(|bytes| bytes >> 20);
        let has = |agent: &str| status["agents"][agent]["available"] == true;
        let answer = json!({
            "ok": true, "hostname": status["hostname"], "platform": "linux", "python_version": "",
            "uptime_s": status["uptime_s"], "load_avg": status["load"],
            "memory_total_mb": mebibytes("total_bytes"), "memory_available_mb": mebibytes("available_bytes"),
            "claude_available": has("claude"), "codex_available": has("codex"), "version": "1.0.0",
        });
        Ok(answer.to_string())
    }
}

async fn prompt_agent(
    call: &mut Call,
    tool: &str,
    prompt: String,
    cwd: Option<String>,
    timeout: i64,
) -> String {
    let arguments =
        json!({ "prompt": prompt, "cwd": absolute(call, cwd.as_deref()), "timeout": timeout });
    let (text, code) = match NativeTools::here(call).run(tool, arguments).await {
        Ok(run) if run.state == State::TimedOut => {
            return format!("Command timed out after {timeout}s ()");
        }
        Ok(run) => match (exit_code(&run), run.agent.unwrap_or_default()) {
            (_, report) if !report.failed => return report.answer.trim().to_owned(),
            (code, report) => (report.answer, if code == 0 { 1 } else { code }),
        },
        Err(error) => {
            call.note_refusal(&error);
            (error.message, -1)
        }
    };
    format!("{}\n\n---\nExited {code}", text.trim())
}

async fn system_run(call: &mut Call, command: String, cwd: Option<String>, timeout: i64) -> Value {
    // For the original, `#` begins no comment. A NUL stands in for it while the line is split.
    let words = Some(command.replace('#', "\0"))
        .filter(|_| !command.contains('\0'))
        .and_then(|line| shlex::split(&line));
    let words = words.map(|words| {
        words
            .iter()
            .map(|word| word.replace('\0', "#"))
            .collect::<Vec<_>>()
    });
    let allowed = &call.settings.commands.0;
    let refusal = match words.as_deref() {
        Some([]) => Some(json!({ "error": "empty command" })),
        Some([name, ..]) if !allowed.contains_key(name) => Some(
            json!({ "error": format!("Command '{name}' is not in the whitelist"), "whitelist": Vec::from_iter(allowed.keys()) }),
        ),
        _ if command.contains([';', '&', '|', '`', '$', '(', ')', '{', '}']) => Some(
            json!({ "error": "Shell metacharacters are not allowed in system_run", "command": command }),
        ),
        _ => None,
    };
    if let Some(refusal) = refusal {
        call.note_refusal(&Code::NotAllowed.because(refusal["error"].as_str().unwrap_or_default()));
        return refusal;
    }
    // Quoted anew, so that `<` and `>` are plain arguments.
    let line = words
        .and_then(|words| shlex::try_join(words.iter().map(String::as_str)).ok())
        .unwrap_or(command);
    let arguments =
        json!({ "command": line, "cwd": absolute(call, cwd.as_deref()), "timeout": timeout });
    let (output, code, duration_ms, error) =
        match NativeTools::here(call).run("system_run", arguments).await {
            Ok(run) => {
                let code = if run.state == State::TimedOut {
                    -1
                } else {
                    exit_code(&run)
                };
                let error = if run.state == State::TimedOut {
                    Some("timeout".into())
                } else {
                    (code != 0).then(|| format!("exit code {code}"))
                };
                (run.stdout + &run.stderr, code, run.duration_ms, error)
            }
            Err(error) => {
                call.note_refusal(&error);
                (String::new(), -1, 0, Some(error.message))
            }
        };
    json!({ "ok": error.is_none(), "output": output.trim(), "exit_code": code, "duration_s": duration_ms as f64 / 1000.0, "error": error })
}

async fn file_list(call: &mut Call, path: Option<String>) -> Result<String> {
    let folder = absolute(call, path.as_deref());
    let mut own = NativeTools::here(call);
    let listed = own.list(&folder, MAX_ENTRIES).await;
    let mut entries = Vec::new();
    for entry in listed
        .map_err(|error| {
            reword(
                error,
                path.as_ref().unwrap_or(&folder),
                "Directory not found",
                "Not a directory",
            )
        })?
        .0
    {
        let target = match entry.kind {
            // The sandbox still decides whether the target can be seen.
            EntryKind::Symlink => {
                let target = Resolved::new(&Path::new(&folder).join(&entry.name)).path;
                own.tool::<crate::wire::files::Entry>(
                    "file_stat",
                    json!({ "path": target.to_string_lossy() }),
                )
                .await
                .ok()
            }
            _ => None,
        };
        let shown = target.as_ref().unwrap_or(&entry);
        let kind = match shown.kind {
            EntryKind::Dir => "dir",
            EntryKind::File => "file",
            _ => "unknown",
        };
        entries.push(json!({ "name": entry.name, "type": kind, "size": shown.size, "mtime": shown.mtime as f64 }));
    }
    Ok(json!({ "entries": entries, "count": entries.len() }).to_string())
}

/// From the original's home folder, if the roots hold that.
fn absolute(call: &Call, path: Option<&str>) -> String {
    let settings = &call.settings;
    let account = &call.settings.account;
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
        .collect::<std::path::PathBuf>()
        .to_string_lossy()
        .into_owned()
}

fn reword(error: Error, path: &str, if_absent: &str, if_other_kind: &str) -> Error {
    let message = match error.code {
        Code::AccessDenied if error.cause == Cause::OutsideRoots => {
            "path must be under allowed roots".to_owned()
        }
        Code::NotFound => format!("{if_absent}: {path}"),
        Code::InvalidArgument if error.cause == Cause::WrongKindOfFile => {
            format!("{if_other_kind}: {path}")
        }
        Code::InvalidArgument => format!("cannot resolve path: {path}"),
        _ => return error,
    };
    // Only a call with bad arguments is an error to its clients.
    if error.code == Code::InvalidArgument {
        Code::NotAllowed
    } else {
        error.code
    }
    .because(message)
}
