//! The tools that run commands, and the one that says what can run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordon_policy::config::{AccessLevel, CommandRule, Roots, VariableName, split_words};
use cordon_policy::planner::PlanContext;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::arguments::VERBATIM;
use super::launch::{JobRequest, Timing};
use super::{Effect, Tool, detach, launch};
use crate::api::{Cause, Code, JobId, Result, Run, Span};
use crate::broker::Call;
use crate::review::ViewChoice;
use crate::run::{ProgramSpec, RunSpec};

const SYSTEM_RUN_TIMEOUT: Span = Span::seconds(60);

/// Runs a program (argv) or a bash script in a fresh sandbox. Use it for any command that no other
/// tool covers. It reads the roots and writes its workspace: the git work tree that holds cwd, else
/// cwd. By default it has no network. $HOME, /tmp and background processes are lost at the end, but
/// package caches and installs last.
///
/// A non-zero exit_code is no error; denials says what was refused. If state is "running", use
/// job_wait.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    /// Run without a shell.
    argv: Option<Vec<String>>,
    script: Option<String>,
    #[schemars(extend("format" = VERBATIM))]
    stdin: Option<String>,
    /// The project to write. Default, and start of a relative path: the first root.
    cwd: Option<String>,
    /// Further projects to write, like cwd's.
    also: Option<Vec<String>>,
    env: Option<BTreeMap<String, String>>,
    /// Seconds until it is ended. Default 600; 14400 with wait 0, service or tty.
    timeout: Option<Span>,
    /// Another sandbox profile, if one is offered.
    profile: Option<String>,
    /// Seconds until the call returns and leaves it running. Default 50.
    wait: Option<Span>,
    /// Work on a view, and change nothing until job_apply.
    review: Option<bool>,
    /// A review run's job_id, to work on its view.
    resume: Option<JobId>,
    /// For a database or dev server. Returns once a port listens, which later runs in this
    /// workspace reach on localhost.
    service: Option<bool>,
    /// Gives it a terminal for job_input: a REPL, debugger or prompt.
    tty: Option<bool>,
    /// The job outlasts this server and your connection.
    #[serde(skip_serializing)]
    detach: Option<bool>,
}

impl Tool for Exec {
    type Output = Run;
    const IS_RECORDED_WITH_JOB: bool = true;
    const WAITS: bool = true;
    const LEVEL: AccessLevel = AccessLevel::Exec;
    const EFFECT: Effect = Effect::Runs;

    async fn act(self, call: &mut Call) -> Result<Run> {
        let detached = (self.detach == Some(true)).then(|| serde_json::json!({ "exec": self }));
        if detached.is_some() {
            detach::admit(call)?;
            if self.service == Some(true) {
                let error =
                    "a service can't be detached, since only its own server's runs reach it";
                return Err(Code::InvalidArgument
                    .because(error)
                    .fix("leave one of the two out"));
            }
        }
        let Self {
            argv,
            script,
            stdin,
            mut cwd,
            also,
            env,
            timeout,
            profile,
            wait,
            review,
            resume,
            service,
            tty,
            ..
        } = self;
        let has_terminal = tty.unwrap_or(false);
        // Some models fill in every argument, and leave the unused ones empty.
        let (summary, argv) = match (
            argv.filter(|argv| !argv.is_empty()),
            script.filter(|script| !script.is_empty()),
        ) {
            (Some(argv), None) => (quoted(&argv)?, argv),
            (None, Some(script)) => (script.clone(), in_shell(script)?),
            _ => {
                return Err(
                    Code::InvalidArgument.because("give either `argv` or `script`, and not both")
                );
            }
        };
        let profile = call.choose_profile(profile.as_deref().filter(|name| !name.is_empty()))?;
        let mut program = ProgramSpec::new(argv);
        program.is_service = service.unwrap_or(false);
        if has_terminal {
            program.give_terminal();
        }
        for (name, value) in env.unwrap_or_default() {
            reject_nul("`env`", &value)?;
            let name: VariableName = name
                .parse()
                .map_err(|error| Code::InvalidArgument.because(error))?;
            program.variables.push((name.as_str().into(), value.into()));
        }
        let mut view = None;
        if let Some(id) = resume {
            call.record().await?;
            let record = call
                .history()?
                .read(move |history| history.own_record(id))
                .await?;
            view = Some(record.require_view()?);
            cwd.get_or_insert_with(|| record.cwd.to_string_lossy().into_owned());
        }
        let also = also.unwrap_or_default();
        let (context, viewing) = launch::locate(
            call,
            profile,
            cwd.as_deref(),
            &also,
            review.unwrap_or(false),
            view,
        )
        .await?;

        call.confirm(|| {
            let variables: String = program
                .variables
                .iter()
                .map(|(name, value)| format!("Variable: {name:?} = {value:?}\n"))
                .collect();
            let input = stdin
                .as_ref()
                .map(|stdin| format!("Input: {stdin:?}\n"))
                .unwrap_or_default();
            let service = match (program.is_service, &detached) {
                (true, _) => "Service: it goes on after this call\n",
                (_, Some(_)) => detach::FOR_CONSENT,
                _ => "",
            };
            format!(
                "{}{service}{variables}{input}Command: {summary}",
                launch::folders_for_consent(&context)
            )
        })
        .await?;
        if let Some(work) = detached {
            drop(viewing);
            return detach::hand_over(call, work, wait).await;
        }
        let timing = Timing {
            timeout,
            wait: Some(call.wait_time(wait)),
            ends_at_prompt: has_terminal && wait.is_none(),
        };
        let request = JobRequest {
            stdin,
            viewing,
            ..JobRequest::new(RunSpec::program(context, program), summary, timing)
        };
        launch::run_job(call, request).await
    }
}

/// Runs one command of list_allowed_commands in a fresh sandbox, with no shell and no expansion.
/// Use it where exec is not offered.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SystemRun {
    /// For example: git log --oneline -5
    command: String,

    cwd: Option<String>,
    /// Seconds. Default 60.
    timeout: Option<Span>,
}

impl Tool for SystemRun {
    type Output = Run;
    const LEVEL: AccessLevel = AccessLevel::Exec;
    const EFFECT: Effect = Effect::Runs;

    async fn act(self, call: &mut Call) -> Result<Run> {
        let settings = Arc::clone(&call.settings);
        let mut profile = call.choose_profile(None)?;
        reject_nul("`command`", &self.command)?;
        let argv = split_words(&self.command)?;
        let rule = settings.commands.check(&argv[0], &argv[1..])?;
        if !rule.hide.is_empty() {
            Arc::make_mut(&mut profile)
                .files
                .hide
                .extend(rule.hide.clone());
        }
        let limits = profile
            .limits
            .timeout()
            .into_iter()
            .chain(profile.limits.max_timeout());
        let default_timeout = limits.map(Span).fold(SYSTEM_RUN_TIMEOUT, Span::min);
        let roots = roots_under(call, rule)?;
        let cwd = launch::absolute(&settings, &roots, self.cwd.as_deref().unwrap_or_default())?;
        let context = PlanContext {
            only_roots: rule.paths.is_some(),
            has_cwd: launch::is_given(self.cwd.as_deref()),
            ..PlanContext::in_folder(&settings, profile, roots, &cwd)?
        };
        let viewing = call
            .unless_cancelled(ViewChoice::unless_resumed(false, &context))
            .await??;

        let summary = quoted(&argv)?;
        call.confirm(|| format!("Folder: {:?}\nCommand: {summary}", context.workspace.cwd))
            .await?;
        let program = ProgramSpec {
            trusted_path_only: true,
            merges_output: settings.drop_in.merges_output(),
            ..ProgramSpec::new(argv)
        };
        let timing = Timing {
            ends_at_prompt: false,
            timeout: self.timeout.or(Some(default_timeout)),
            wait: None,
        };
        let request = JobRequest {
            viewing,
            ..JobRequest::new(RunSpec::program(context, program), summary, timing)
        };
        launch::run_job(call, request).await
    }
}

/// Lists what system_run accepts. Use it after a refusal there.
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
        rules.retain(|_, rule| {
            [&rule.subcommands, &rule.flags, &rule.paths]
                .iter()
                .any(|list| list.is_some())
        });
        Ok(Allowed { commands, rules })
    }
}

/// Where a command with this rule would start, whether or not there is such a folder.
pub fn start_folder(call: &Call, rule: &CommandRule, cwd: Option<&str>) -> Result<PathBuf> {
    let roots = roots_under(call, rule)?;
    let cwd = launch::absolute(&call.settings, &roots, cwd.unwrap_or_default())?;
    match roots.workspace(&cwd, &call.settings.account) {
        Err(error) if error.cause == Cause::NoWorkingFolder => Ok(cwd),
        workspace => Ok(workspace?.cwd),
    }
}

fn roots_under(call: &Call, rule: &CommandRule) -> Result<Roots> {
    let settings = &call.settings;
    let roots = call.roots()?;
    let Some(paths) = &rule.paths else {
        return Ok(roots);
    };
    let paths: Vec<_> = paths
        .iter()
        .map(|path| {
            settings
                .account
                .absolute(path.trim(), settings.roots.first())
        })
        .collect();
    let outside = || {
        Code::NotAllowed
            .because("none of the paths that the command is held to is a folder within the roots")
    };
    roots
        .narrowed(&paths, &settings.account)
        .ok_or_else(outside)
}

fn in_shell(script: String) -> Result<Vec<String>> {
    reject_nul("`script`", &script)?;
    let shell = ["/bin/bash", "/usr/bin/bash"]
        .into_iter()
        .find(|shell| Path::new(shell).exists());
    Ok(vec![
        shell.unwrap_or("/bin/sh").into(),
        "-c".into(),
        "--".into(),
        script,
    ])
}
/// As it would be typed into a shell.
fn quoted(argv: &[String]) -> Result<String> {
    argv.iter()
        .try_for_each(|word| reject_nul("an argument", word))?;
    shlex::try_join(argv.iter().map(String::as_str))
        .map_err(|error| Code::InvalidArgument.because(error))
}

fn reject_nul(what: &str, text: &str) -> Result<()> {
    if text.contains('\0') {
        return Err(Code::InvalidArgument.because(format_args!(
            "{what} holds a NUL character, which no program can be given"
        )));
    }
    Ok(())
}
