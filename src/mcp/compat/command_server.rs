//! mcp-command-server's tools, both as its code has them and as its documentation does.

use std::path::Path;

use serde_json::{Value, json};

use super::native::{NativeTools, exit_code};
use super::{Listing, adapter};
use crate::broker::Call;
use crate::config::Settings;
use crate::config::compat::Extras;
use crate::tools::{Entry, start_folder};
use crate::wire::{Cause, Code, Error, Result};

pub const TOOLS: &[Listing] = &[
    ("execute_command", "system_run", Entry::drop_in::<Execute>),
    (
        "check_command_allowed",
        "list_allowed_commands",
        Entry::drop_in::<Check>,
    ),
    (
        "list_allowed_commands",
        "list_allowed_commands",
        Entry::drop_in::<List>,
    ),
];

adapter! {
    /// Runs an allowed command in a sandbox, once the user has agreed, and returns its output. path
    /// is where it starts.
    Execute { command: String, #[serde(default)] args: Vec<String>, path: Option<String> }
    Runs, |call| -> String {
        let Vetted { line, cwd, max_entries } = vet(call, command, args, path).await?;
        let timeout = call.settings.config.tool("system_run").confirm_timeout.0.as_secs_f64();
        let run = NativeTools::here(call).run("system_run", json!({ "command": line, "cwd": cwd })).await.map_err(|error| match error.code {
            Code::Declined if error.cause == Cause::NoAnswer => error.code.because(format_args!("User confirmation timeout after {timeout} seconds")),
            _ => error,
        })?;
        match exit_code(&run) {
            0 => Ok(run.stdout.split_inclusive('\n').take(max_entries.unwrap_or(usize::MAX)).collect()),
            code => Err(Code::Unavailable.because(format_args!("Command failed with exit code {code}: {}", run.stderr.trim_end()))),
        }
    }
}

adapter! {
    /// Says whether execute_command would accept this, and runs nothing.
    Check { command: String, #[serde(default)] args: Vec<String>, path: Option<String> }
    Reads, |call| -> bool { Ok(vet(call, command, args, path).await.is_ok()) }
}

adapter! {
    /// Lists the allowed commands.
    List {}
    Reads, |call| -> Vec<String> { Ok(call.settings.commands.0.keys().map(|name| name.replacen(' ', "-", 1)).collect()) }
}

struct Vetted {
    line: String,
    cwd: Option<String>,
    max_entries: Option<usize>,
}

async fn vet(
    call: &mut Call,
    command: String,
    args: Vec<String>,
    path: Option<String>,
) -> Result<Vetted> {
    let settings = call.settings.clone();
    let spelt_out = command.replacen('-', " ", 1);
    let name = if settings.commands.0.contains_key(&spelt_out) {
        &spelt_out
    } else {
        &command
    };
    let words: Vec<_> = name.split(' ').map(String::from).chain(args).collect();
    let Some((key, _)) = settings
        .commands
        .find(&words[0], &words[1..])
        .filter(|_| !command.contains(' '))
    else {
        return Err(Code::NotAllowed.because(format_args!(
            "Command '{command}' is not in the allowed commands list"
        )));
    };
    let is_safe = |word: &String| {
        !word.is_empty()
            && word
                .chars()
                .all(|it| it.is_ascii_alphanumeric() || "_./-".contains(it))
    };
    if !words.iter().all(is_safe) {
        return Err(
            Code::InvalidArgument.because("Invalid argument format: contains unsafe characters")
        );
    }
    let rule = settings
        .commands
        .check(&words[0], &words[1..])
        .map_err(first_line)?;

    let Extras {
        max_file_size,
        working_dir,
        max_entries,
        ..
    } = settings
        .drop_in
        .extras
        .get(key)
        .cloned()
        .unwrap_or_default();
    let cwd = path
        .filter(|path| !path.is_empty())
        .or(working_dir.map(|folder| folder.to_string_lossy().into_owned()));
    let start = start_folder(call, rule, cwd.as_deref()).map_err(first_line)?;
    for word in words[1..]
        .iter()
        .filter(|word| max_file_size.is_some() && !word.starts_with('-'))
    {
        // As a read, unlike file_stat, follows a link.
        let size = match NativeTools::here(call)
            .read(&Path::new(&start).join(word).to_string_lossy(), u64::MAX, 1)
            .await
        {
            Err(error) if matches!(error.code, Code::NotFound | Code::InvalidArgument) => 0,
            other => other.map_err(first_line)?.size,
        };
        if let Some(limit) = max_file_size.filter(|limit| size > limit.0) {
            return Err(Code::TooLarge.because(format_args!(
                "File '{word}' is larger than max_file_size, {limit}"
            )));
        }
    }
    Ok(Vetted {
        line: words.join(" "),
        cwd,
        max_entries,
    })
}

/// The fix would name tools that this client does not have.
fn first_line(error: Error) -> Error {
    error.code.because(error.summary())
}

pub fn descriptions(settings: &Settings) -> String {
    let described = settings
        .drop_in
        .extras
        .iter()
        .filter(|(name, _)| settings.commands.0.contains_key(*name));
    described
        .filter_map(|(name, extras)| Some(format!("{name}: {}\n", extras.description.as_ref()?)))
        .collect()
}

pub fn audit_record(record: &Value) -> Option<Value> {
    let arguments = &record["arguments"];
    let mut shown = json!({
        "timestamp": record["time"], "command": arguments["command"], "arguments": arguments.get("args").unwrap_or(&json!([])),
        "path": arguments["path"], "status": if record["exit_code"] == 0 { "success" } else { "failed" }, "user": record["client"],
    });
    if record["exit_code"] != 0 {
        shown["error"] = record.get("message").cloned().unwrap_or_else(|| {
            format!(
                "{}, exit code {}",
                record["outcome"].as_str().unwrap_or_default(),
                record["exit_code"]
            )
            .into()
        });
    }
    (record["tool"] == "execute_command" && record["outcome"] != "asked").then_some(shown)
}
