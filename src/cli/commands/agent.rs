//! `cordon agent`: a coding agent in its sandbox, on one prompt or interactively.

use std::ffi::OsString;
use std::io;
use std::io::Read;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use cordon_policy::config::{AccessLevel, HostRule, Overrides, Scope, Settings};
use cordon_sandbox::Cgroups;
use futures_util::FutureExt;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::run::{TIMED_OUT, exit_code};
use crate::agents::{Mode, Request, Resumption};
use crate::api::{CheckpointId, Code, Context, Redacted, Result, Run, Span, State};
use crate::broker::{Answer, Broker, Caller, Client, ToolSpec};
use crate::cli::job_name::JobName;
use crate::cli::open_store;
use crate::cli::operator::Operator;
use crate::cli::output::{log, print};
use crate::cli::session::Session;
use crate::cli::terminal::{Asker, Turn};
use crate::cli::{OWN_FAILURE, absolute};
use crate::jobs::History;
use crate::run::Runner;
use crate::server::Role;
use crate::tools::{Prompt, Timing, find_checkpoint, prompt_agent};

#[derive(clap::Args)]
pub struct Args {
    /// claude, codex, hermes, grok, or a profile of your own
    name: String,
    /// The task, or - to read it from standard input. Without one, the agent runs interactively
    #[arg(allow_hyphen_values = true, value_parser = prompt)]
    prompt: Option<String>,
    /// Work here. Its repository, or else the folder itself, is the workspace
    #[arg(long, value_name = "DIR", value_parser = absolute)]
    cwd: Option<PathBuf>,
    /// The model, by a name that the agent knows
    #[arg(long, value_name = "M")]
    model: Option<String>,
    /// Go on with that job's conversation, and with its view
    #[arg(long, value_name = "JOB")]
    resume: Option<JobName>,
    /// End it after this many seconds
    #[arg(long, value_name = "S")]
    timeout: Option<Span>,
    /// Let it reach this host, on port 443 unless given
    #[arg(long, value_name = "HOST[:PORT]")]
    allow_host: Vec<HostRule>,
    /// Work on a frozen copy, and leave the changes to `cordon job diff` and `apply`
    #[arg(long)]
    review: bool,
    /// The same, on a copy of the workspace as it was at this checkpoint
    #[arg(long, value_name = "CHECKPOINT", conflicts_with = "resume")]
    from: Option<CheckpointId>,
    /// Print the result as JSON
    #[arg(long, requires = "prompt")]
    json: bool,
    /// Further arguments for the agent
    #[arg(last = true, value_name = "ARG")]
    extra_args: Vec<OsString>,
}

/// A prompt may start with a dash, but a misspelt flag must not become one.
fn prompt(text: &str) -> Result<String, &'static str> {
    match text.len() > 1 && text.starts_with('-') && !text.contains(char::is_whitespace) {
        true => Err("it looks like a flag, and there is no such flag"),
        false => Ok(text.to_owned()),
    }
}

impl Args {
    pub fn run(self, config: Option<PathBuf>) -> ExitCode {
        let json = self.json;
        self.dispatch(config).unwrap_or_else(|error| {
            if json {
                print::json(&json!({ "error": error }));
            }
            print::failure(&error, OWN_FAILURE)
        })
    }

    fn dispatch(self, config: Option<PathBuf>) -> Result<ExitCode> {
        // An interactive session is this process's own child, so it is cloned before any secret is
        // read.
        let runner = self
            .prompt
            .is_none()
            .then(Runner::for_one_run)
            .transpose()?;
        let store = open_store()?;
        let resumed = self
            .resume
            .as_ref()
            .map(|job| job.find(&store))
            .transpose()?;
        let earlier_cwd = resumed
            .map(|id| store.job(id))
            .transpose()?
            .flatten()
            .map(|job| job.cwd);
        let from = self
            .from
            .map(|id| find_checkpoint(&store, id))
            .transpose()?;
        let cwd = self
            .cwd
            .clone()
            .or(earlier_cwd)
            .or(from.as_ref().map(|record| record.workspace.clone()))
            .map_or_else(|| absolute("."), Ok)?;
        let overrides = Overrides {
            config,
            around: Some(cwd.clone()),
            allow_hosts: self.allow_host.clone(),
            ..Overrides::default()
        };
        let settings = Settings::load(&overrides, Scope::Everything)?;
        log::redact_with(&settings.redactor);
        let profile = settings.profile(&self.name)?;
        profile.agent()?;

        if let Some(runner) = runner {
            let Resumption {
                conversation: resume,
                view,
                ..
            } = resumed
                .map(|id| Resumption::of(&History::whole(&store), id, profile))
                .transpose()?
                .unwrap_or_default();
            let request = Request {
                mode: Mode::Interactive,
                model: self.model.as_deref(),
                resume,
                extra_args: &self.extra_args,
            };
            let session = Session {
                settings: &settings,
                store: &store,
                profile: Arc::clone(profile),
                cwd: &cwd,
                timeout: self.timeout,
                review: self.review,
                view,
                from,
            };
            let finished = session.run(runner, &request)?;
            print::aftermath(&finished.run);
            return Ok(exit_code(&finished.run, finished.exit));
        }

        let text = self.read_prompt()?;

        let tool = ToolSpec::new(&profile.tool_name(), AccessLevel::Exec, Some(&profile.name));
        let Self {
            model,
            review,
            extra_args,
            timeout,
            json,
            ..
        } = self;
        let prompt = Prompt {
            text,
            cwd: Some(cwd.to_string_lossy().into()),
            model,
            resume: resumed,
            review,
            from,
            extra_args,
            timing: Timing {
                ends_at_prompt: false,
                timeout,
                wait: None,
            },
        };
        let operator =
            Operator::start(Arc::clone(&settings), Cgroups::discover(), Role::JobCommand)?;
        Ok(report(
            &operator.block_on(run_job(operator.broker(), &tool, prompt))?,
            json,
        ))
    }

    fn read_prompt(&self) -> Result<String> {
        if self.prompt.as_deref() != Some("-") {
            return Ok(self.prompt.clone().unwrap_or_default());
        }
        // Enough to see that it is too long.
        let mut bytes = Vec::new();
        io::stdin()
            .take(2 << 20)
            .read_to_end(&mut bytes)
            .cannot("read the prompt")?;
        Ok(String::from_utf8_lossy(&bytes)
            .trim_start_matches('\u{feff}')
            .to_owned())
    }
}

/// Takes the same path as an MCP client's call, so it is audited, and can be resumed.
async fn run_job(broker: &Arc<Broker>, tool: &ToolSpec, prompt: Prompt) -> Result<Run> {
    let (progress, mut steps) = mpsc::channel::<String>(64);
    // Whoever typed the command has agreed to it.
    let ask = Box::new(|_, _| std::future::ready(Answer::Yes).boxed());
    let client = Client {
        progress,
        ask,
        ..Client::unattended(Caller::operator().into())
    };
    let cancel = client.cancel.clone();
    let arguments = [
        ("prompt".to_owned(), json!(prompt.text)),
        ("cwd".to_owned(), json!(prompt.cwd)),
    ]
    .into_iter()
    .collect();
    let mut call = std::pin::pin!(broker.call(client, tool, arguments, |call, _| {
        async {
            let run = prompt_agent(call, prompt).await?;
            Redacted::of(&call.settings.redactor, &run)
        }
        .boxed()
    }));

    let listen = |kind| signal(kind).cannot("handle signals");
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    let turn = Turn::default();
    let mut questions = std::pin::pin!(Asker::ask_all(Asker::new(&broker.settings(), &turn)));
    print::step("starting");
    let outcome = loop {
        tokio::select! {
            outcome = &mut call => break outcome,
            never = &mut questions => match never {},
            Some(step) = steps.recv() => drop(turn.try_lock().map(|_turn| print::step(&step))),
            _ = interrupt.recv() => cancel.cancel(),
            _ = terminate.recv() => cancel.cancel(),
        }
    };
    print::step("");
    serde_json::from_value(outcome?).map_err(|error| Code::Internal.because(error))
}

fn report(run: &Run, json: bool) -> ExitCode {
    let agent = run.agent.clone().unwrap_or_default();
    let id = run.job_id.map(String::from).unwrap_or_default();
    if json {
        print::json(run);
    } else {
        if agent.failed {
            print::remark(format_args!("the agent failed: {}", agent.answer))
        } else {
            print::line(&agent.answer)
        }
        print::aftermath(run);
        let tokens = agent
            .input_tokens
            .zip(agent.output_tokens)
            .map(|(input, output)| format!(", {input} tokens in, {output} out"));
        let cost = agent.cost_usd.map(|cost| format!(", ${cost:.4}"));
        print::remark(format_args!(
            "job {id}{}{}",
            tokens.unwrap_or_default(),
            cost.unwrap_or_default()
        ));
    }
    ExitCode::from(match run.state {
        State::TimedOut => TIMED_OUT,
        State::Cancelled => 130,
        _ => u8::from(agent.failed),
    })
}
