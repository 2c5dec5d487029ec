//! The tools that run commands, and those that say what can run.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Effect, Tool};
use crate::broker;
use crate::broker::{Call, Timing, Work};
use crate::policy::{AccessLevel, CommandRule};
use crate::wire::{Code, JobId, Result, Run, Span};

/// Describes the machine: its load, memory and disk, the roots (the folders that you can work in), the sandbox
/// layers, which coding agents are ready, and how many jobs are running.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Status {}

impl Tool for Status {
    type Output = broker::Status;
    const LEVEL: AccessLevel = AccessLevel::None;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<Self::Output> {
        call.status().await
    }
}

/// Runs a program (argv) or a bash script (script) in a fresh sandbox. Give exactly one of the two.
///
/// By default it can read the roots, write its workspace (the git work tree that holds cwd, else cwd), and reach
/// no network. $HOME, /tmp and /dev/shm are scratch: they start empty and are lost when the run ends, as are
/// background processes. Only package caches last. ps and df describe the sandbox, not the machine; status does that.
///
/// A non-zero exit_code is an ordinary result; denials says what the sandbox refused. If state is "running", the
/// job goes on: follow it with job_wait. Long output is cut in the middle, and job_output has all of it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    /// The program and its arguments, passed as they are, with no shell.
    argv: Option<Vec<String>>,
    /// A script for bash, or for sh where there is no bash. At most 128 KiB.
    script: Option<String>,
    /// Text for standard input. Without it, input is empty.
    stdin: Option<String>,
    /// A folder within the roots. Default, and start of a relative path: the first root.
    cwd: Option<String>,
    /// Further environment variables.
    env: Option<BTreeMap<String, String>>,
    /// Seconds until the work is ended. Default 600, or the profile's maximum with wait: 0.
    timeout: Option<Span>,
    /// Another sandbox profile, if the operator offers one.
    profile: Option<String>,
    /// Seconds until this call returns and leaves the job running. Default 50. 0 starts a background job.
    wait: Option<Span>,
    /// Work on a copy-on-write view. The workspace stays as it is until job_apply; job_diff shows the changes.
    review: Option<bool>,
    /// The job_id of a finished review run. Goes on with its view, for example to test an agent's work.
    resume: Option<JobId>,
}

impl Tool for Exec {
    type Output = Run;
    const WAITS: bool = true;
    const LEVEL: AccessLevel = AccessLevel::Exec;
    const EFFECT: Effect = Effect::Runs;

    async fn act(self, call: &mut Call) -> Result<Run> {
        let Self { argv, script, stdin, cwd, env, timeout, profile, wait, review, resume } = self;
        // Some models fill in every argument, and leave the unused ones empty.
        let work = match (argv.filter(|argv| !argv.is_empty()), script.filter(|script| !script.is_empty())) {
            (Some(argv), None) => Work::Argv(argv),
            (None, Some(script)) => Work::Script(script),
            _ => return Err(Code::InvalidArgument.because("give either `argv` or `script`, and not both")),
        };
        let (profile, timing) =
            (profile.filter(|name| !name.is_empty()), Timing { timeout, wait: Some(call.patience(wait)) });
        let (env, review) = (env.unwrap_or_default(), review.unwrap_or(false));
        call.exec(broker::Exec { work, stdin, cwd, env, profile, review, resume, timing }).await
    }
}

/// Runs one command from the operator's allow-list (see list_allowed_commands) in a fresh sandbox, and waits for it.
///
/// There is no shell. The line is split into words, with quotes honoured, and nothing is expanded: not *, not ~,
/// not $NAME. For pipes, redirections or several commands, use exec.
///
/// $HOME, /tmp and /dev/shm are scratch and are lost when the run ends. ps and df describe the sandbox, not the
/// machine; status does that. A non-zero exit_code is an ordinary result.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SystemRun {
    /// For example: git log --oneline -5
    command: String,
    /// A folder within the roots. Default, and start of a relative path: the first root.
    cwd: Option<String>,
    /// Seconds until the command is ended. Default 60.
    timeout: Option<Span>,
}

impl Tool for SystemRun {
    type Output = Run;
    const LEVEL: AccessLevel = AccessLevel::Exec;
    const EFFECT: Effect = Effect::Runs;

    async fn act(self, call: &mut Call) -> Result<Run> {
        call.system_run(&self.command, self.cwd.as_deref(), self.timeout).await
    }
}

/// Lists the commands that system_run accepts, and any rules on their subcommands, flags and paths.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListAllowed {}

#[derive(Serialize, JsonSchema)]
pub struct Allowed {
    commands: Vec<String>,
    /// For the commands that have any.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    rules: BTreeMap<String, CommandRule>,
}

impl Tool for ListAllowed {
    type Output = Allowed;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<Allowed> {
        let mut rules = call.settings.commands.0.clone();
        let commands = rules.keys().cloned().collect();
        rules.retain(|_, rule| [&rule.subcommands, &rule.flags, &rule.paths].iter().any(|list| list.is_some()));
        Ok(Allowed { commands, rules })
    }
}
