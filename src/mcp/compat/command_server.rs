//! mcp-command-server's tools, both as its code has them and as its documentation does.

use std::path::PathBuf;

use cordon_policy::config::Settings;
use cordon_policy::config::compat::Extras;
use serde_json::{Value, json};

use super::native::{NativeTools, return_code, start_error};
use super::{Listing, adapter, python};
use crate::api::{Cause, Code, Error, Result};
use crate::broker::Call;
use crate::tools::{Entry, start_folder};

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
        let vetted = vet(call, command, args, path).await?;
        execute(call, vetted).await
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
    words: Vec<String>,
    cwd: PathBuf,
    max_entries: Option<usize>,
}

async fn execute(call: &mut Call, vetted: Vetted) -> Result<String> {
    let Vetted {
        words,
        cwd,
        max_entries,
    } = vetted;
    let cwd = cwd.to_string_lossy();
    let patience = call.settings.config.tool("system_run").confirm_timeout.0;
    let reword = |error: Error| match (start_error(&error, &words[0], &cwd), &error.cause) {
        (Some((_, text)), _) => error.code.because(text),
        (_, Cause::Refused) => error
            .code
            .because("Command execution not confirmed by user"),
        (_, Cause::NoAnswer) => {
            let seconds = patience.as_secs_f64();
            let message = format!("User confirmation timeout after {seconds} seconds");
            error.code.because(message).caused_by(Cause::Reworded)
        }
        _ => error,
    };
    let arguments = json!({ "command": words.join(" "), "cwd": cwd });
    let run = NativeTools::here(call).run("system_run", arguments).await;
    let run = run.map_err(reword)?;

    let ending = match (run.exit_code, &run.signal) {
        (Some(0), _) => {
            let lines = run.stdout.split_inclusive('\n');
            return Ok(lines.take(max_entries.unwrap_or(usize::MAX)).collect());
        }
        (None, Some(name)) => format!("died with <Signals.{name}: {}>", -return_code(&run)),
        _ => format!("returned non-zero exit status {}", return_code(&run)),
    };
    let words: Vec<_> = words.iter().map(|word| python::repr(word)).collect();
    let message = format!("Command '[{}]' {ending}.\n{}", words.join(", "), run.stderr);
    Err(Code::Unavailable.because(message.trim_end()))
}

/// The program and its arguments, if the list has them. The checks come in the original's order.
fn allowed_words(settings: &Settings, command: &str, args: Vec<String>) -> Result<Vec<String>> {
    // The original's code reads no settings. Who has some knows its documentation's words.
    let either = |code: Code, of_code: &str, of_documentation: &str| {
        if settings.drop_in.is_built_in {
            code.because(of_code)
        } else {
            code.because(of_documentation).caused_by(Cause::Reworded)
        }
    };
    let is_made_of = |word: &str, signs: &str| {
        let is_safe = |it: char| it.is_ascii_alphanumeric() || signs.contains(it);
        !word.is_empty() && word.chars().all(is_safe)
    };
    let commands = &settings.commands;
    let spelt_out = command.replacen('-', " ", 1);
    let is_subcommand = commands.0.contains_key(&spelt_out);
    let name = if is_subcommand { &spelt_out } else { command };
    let is_listed = commands
        .0
        .keys()
        .any(|key| key.split(' ').next() == Some(command));

    if !is_listed && !is_made_of(command, "_-") {
        return Err(Code::InvalidArgument.because("Command contains disallowed characters"));
    }
    if !args.iter().all(|arg| is_made_of(arg, "_./-")) {
        return Err(either(
            Code::InvalidArgument,
            "Arguments contain disallowed characters",
            "Invalid argument format: contains unsafe characters",
        ));
    }
    if !is_listed && !is_subcommand {
        return Err(either(
            Code::NotAllowed,
            &format!("Command '{command}' is not allowed"),
            &format!("Command '{command}' is not in the allowed commands list"),
        ));
    }
    let words: Vec<_> = name.split(' ').map(String::from).chain(args).collect();
    let after_cd = || words.get(1).filter(|_| command == "cd");
    let Some(arg) = commands.refused_argument(&words).or_else(after_cd) else {
        return Ok(words);
    };
    let refusal = format!("Argument '{arg}' is not allowed for command '{command}'");
    let line = words.join(" ");
    let unlisted = format!("{refusal}: '{line}' is not in the allowed commands list");
    Err(match commands.find(&words[0], &words[1..]) {
        Some(_) => Code::NotAllowed.because(refusal),
        None => either(Code::NotAllowed, &refusal, &unlisted),
    })
}

async fn vet(
    call: &mut Call,
    command: String,
    args: Vec<String>,
    path: Option<String>,
) -> Result<Vetted> {
    let settings = call.settings.clone();
    let words = allowed_words(&settings, &command, args)?;
    let (key, rule) = settings
        .commands
        .find(&words[0], &words[1..])
        .ok_or_else(|| {
            Code::NotAllowed.because(format_args!(
                "Command '{command}' is not allowed without a subcommand"
            ))
        })?;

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
    let start = start_folder(call, rule, cwd.as_deref()).map_err(|error| match error.cause {
        Cause::OutsideRoots => error.code.because(format_args!(
            "Path '{}' is not allowed for command '{command}'",
            cwd.unwrap_or_default()
        )),
        _ => first_line(error),
    })?;
    if start
        .to_string_lossy()
        .contains([';', '&', '|', '`', '<', '>'])
        && !start.is_dir()
    {
        let error = "Invalid path: Path contains disallowed characters";
        return Err(Code::InvalidArgument.because(error));
    }
    for word in words[1..]
        .iter()
        .filter(|word| max_file_size.is_some() && !word.starts_with('-'))
    {
        // As a read, unlike file_stat, follows a link.
        let size = match NativeTools::here(call)
            .read(&start.join(word).to_string_lossy(), u64::MAX, 1)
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
        words,
        cwd: start,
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
