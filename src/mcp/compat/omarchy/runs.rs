//! omarchy-mcp's tools that start a program: the four agents, and `system_run`.

use cordon_policy::config::compat::OMARCHY_COMMANDS;
use serde_json::{Value, json};

use super::{ROOM, absolute, fitting, number};
use crate::api::{Code, Error, Result, State};
use crate::broker::Call;
use crate::mcp::compat::adapter;
use crate::mcp::compat::native::{NativeTools, return_code, start_error};
use crate::mcp::compat::python::{self, dumps};

/// What is kept of the end of an output that does not fit.
const END_BYTES: usize = 4 << 10;

macro_rules! agent {
    ($name:ident, $program:literal, $default:literal, $most:literal) => {
        adapter! {
            /// Gives this coding agent a task in a sandbox, waits, and returns its answer. timeout
            /// is in seconds.
            $name { prompt: String, cwd: Option<String>, #[serde(default = $default)] timeout: i64 }
            Runs, |call| -> String { Ok(prompt_agent(call, $program, prompt, cwd, timeout.clamp(30, $most)).await) }
        }
    };
}
agent!(Claude, "claude", "number::<300>", 1800);
agent!(Codex, "codex", "number::<120>", 600);
agent!(Hermes, "hermes", "number::<300>", 1800);
agent!(Grok, "grok", "number::<300>", 1800);

adapter! {
    /// Runs one command from the allow-list in a sandbox, with no shell. timeout is in seconds,
    /// from 5 to 300.
    SystemRun { command: String, cwd: Option<String>, #[serde(default = "number::<60>")] timeout: i64 }
    Runs, |call| -> String { Ok(dumps(&system_run(call, &command, cwd, timeout.clamp(5, 300)).await?)) }
}

async fn prompt_agent(
    call: &mut Call,
    program: &str,
    prompt: String,
    cwd: Option<String>,
    timeout: i64,
) -> String {
    let cwd = absolute(call, cwd.as_deref());
    let arguments = json!({ "prompt": prompt, "cwd": cwd, "timeout": timeout });
    let tool = format!("{program}_execute");
    let (text, code) = match NativeTools::here(call).run(&tool, arguments).await {
        Ok(run) if run.state == State::TimedOut => return timed_out(timeout),
        Ok(run) => match (return_code(&run), run.agent.unwrap_or_default()) {
            (_, report) if !report.failed => return report.answer.trim().to_owned(),
            (code, report) => (report.answer, if code == 0 { 1 } else { code }),
        },
        Err(error) => (not_started(call, error, program, &cwd), -1),
    };
    format!("{}\n\n---\nExited {code}", text.trim())
}

async fn system_run(
    call: &mut Call,
    command: &str,
    cwd: Option<String>,
    timeout: i64,
) -> Result<Value> {
    let words = python::split(command).map_err(|error| Code::InvalidArgument.because(error))?;
    if let Some(refusal) = refusal(call, command, &words) {
        call.note_refusal(&Code::NotAllowed.because(refusal["error"].as_str().unwrap_or_default()));
        return Ok(refusal);
    }
    let failure = |message: &str| (message.to_owned(), -1, 0, Some(message.to_owned()));
    let cwd = absolute(call, cwd.as_deref());
    // Quoted anew, so that `<` and `>` are plain arguments.
    let (output, code, duration_ms, error) = match shlex::try_join(words.iter().map(String::as_str))
    {
        Err(_) => failure("embedded null byte"),
        Ok(line) => {
            let arguments = json!({ "command": line, "cwd": cwd, "timeout": timeout });
            match NativeTools::here(call).run("system_run", arguments).await {
                Ok(run) if run.state == State::TimedOut => (
                    timed_out(timeout),
                    -1,
                    run.duration_ms,
                    Some("timeout".into()),
                ),
                Ok(run) => {
                    let code = return_code(&run);
                    let error = (code != 0).then(|| format!("exit code {code}"));
                    (run.stdout + &run.stderr, code, run.duration_ms, error)
                }
                Err(error) => failure(&not_started(call, error, &words[0], &cwd)),
            }
        }
    };
    Ok(json!({
        "ok": error.is_none(),
        "output": shortened(output.trim()),
        "exit_code": code,
        "duration_s": (duration_ms as f64 / 10.0).round() / 100.0,
        "error": error,
    }))
}

fn refusal(call: &Call, command: &str, words: &[String]) -> Option<Value> {
    let allowed = &call.settings.commands.0;
    match words {
        [] => Some(json!({ "error": "empty command" })),
        [name, ..] if !allowed.contains_key(name) => {
            let mut names = Vec::from_iter(allowed.keys());
            names.sort_by_key(|name| OMARCHY_COMMANDS.split(' ').position(|own| own == *name));
            let error = format!("Command '{name}' is not in the whitelist");
            Some(json!({ "error": error, "whitelist": names }))
        }
        _ if command.contains([';', '&', '|', '`', '$', '(', ')', '{', '}']) => Some(json!({
            "error": "Shell metacharacters are not allowed in system_run",
            "command": command,
        })),
        _ => None,
    }
}

fn timed_out(seconds: i64) -> String {
    format!("Command timed out after {seconds}s ()")
}

fn not_started(call: &mut Call, error: Error, program: &str, cwd: &str) -> String {
    call.note_refusal(&error);
    match start_error(&error, program, cwd) {
        Some((libc::ENOENT, text)) => format!("Command not found: {text}"),
        Some((_, text)) => text,
        None => error.message,
    }
}

fn shortened(output: &str) -> String {
    if fitting(output, ROOM).len() == output.len() {
        return output.to_owned();
    }
    let start = fitting(output, ROOM - 8 * END_BYTES);
    let end = &output[output.ceil_char_boundary(output.len() - END_BYTES)..];
    format!("{start}\n[… more left out …]\n{end}")
}
