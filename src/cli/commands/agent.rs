//! `cordon agent`: a coding agent in its sandbox, on one prompt or interactively.

use std::ffi::OsString;
use std::io;
use std::io::{IsTerminal, Read};
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use cordon_policy::config::{AccessLevel, Account, Config, HostRule, Overrides, Scope, Settings};
use cordon_policy::paths::Resolved;
use cordon_sandbox::Cgroups;
use futures_util::FutureExt;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::attach::attach;
use super::run::{TIMED_OUT, exit_code};
use crate::agents::{Mode, Request, Resumption};
use crate::api::{CheckpointId, Code, Context, JobId, Name, Redacted, Result, Run, Span, State};
use crate::broker::{Answer, Broker, Caller, Client, ToolSpec};
use crate::cli::attended::Viewing;
use crate::cli::job_name::JobName;
use crate::cli::open_store;
use crate::cli::operator::Operator;
use crate::cli::output::{log, print};
use crate::cli::session::Session;
use crate::cli::terminal::{Asker, Turn};
use crate::cli::{OWN_FAILURE, absolute};
use crate::jobs::{History, PAGE_JOBS};
use crate::review::ViewChoice;
use crate::run::Runner;
use crate::server::Role;
use crate::store::{JobFilter, JobRecord, Store, Token, Visible};
use crate::tools::{Prompt, find_checkpoint, prompt_agent};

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
    /// Have this project count as the workspace too
    #[arg(long, value_name = "DIR", value_parser = absolute)]
    also: Vec<PathBuf>,
    /// The model, by a name that the agent knows
    #[arg(long, value_name = "M")]
    model: Option<String>,
    /// Go on with that job's conversation, and with its view
    #[arg(long, value_name = "JOB")]
    resume: Option<JobName>,
    /// The same for this project's latest conversation with the agent
    #[arg(long = "continue", conflicts_with_all = ["resume", "from"])]
    goes_on: bool,
    /// Give the job a process of its own, so that it outlasts this terminal
    #[arg(long)]
    detach: bool,
    /// End it when it has taken this many tokens, in and out
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroU64>,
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
        let runner = (self.prompt.is_none() && !self.detach)
            .then(Runner::for_one_run)
            .transpose()?;
        let store = open_store()?;
        let resumed = match &self.resume {
            Some(job) => Some(job.find(&store)?),
            None => self
                .goes_on
                .then(|| self.latest_conversation(&store, config.as_deref()))
                .transpose()?,
        };
        let earlier = resumed.map(|id| store.job(id)).transpose()?.flatten();
        let also = earlier.iter().flat_map(JobRecord::also);
        let also = Vec::from_iter(also.chain(self.also.iter().cloned()));
        let earlier_cwd = earlier.map(|job| job.cwd);
        let from = self
            .from
            .map(|id| find_checkpoint(&store, id))
            .transpose()?;
        let cwd = self
            .cwd
            .clone()
            .filter(|_| !self.goes_on)
            .or(earlier_cwd)
            .or(from.as_ref().map(|record| record.workspace.clone()))
            .map_or_else(|| absolute("."), Ok)?;
        let overrides = Overrides {
            config,
            around: Some(cwd.clone()),
            also: also.clone(),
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
            let viewing = match (view, from) {
                (Some(view), _) => Viewing::Resumed(view),
                (_, Some(record)) => Viewing::Chosen(ViewChoice::From(record.into())),
                _ if self.review => Viewing::Chosen(ViewChoice::New),
                _ => Viewing::Chosen(ViewChoice::None),
            };
            let session = Session {
                runner,
                settings: &settings,
                store: &store,
                profile: Arc::clone(profile),
                cwd: &cwd,
                also: &also,
            };
            let (run, exit) = session.converse(&request, viewing, self.timeout, self.max_tokens)?;
            take_leave(&run);
            return Ok(exit_code(&run, exit));
        }

        let tool = ToolSpec::new(&profile.tool_name(), AccessLevel::Exec, Some(&profile.name));
        // Not waiting for it is no reason to give it longer.
        let usual = profile
            .limits
            .timeout()
            .filter(|_| self.detach && self.prompt.is_some());
        let prompt = Prompt {
            text: self.read_prompt()?,
            cwd: Some(cwd.to_string_lossy().into()),
            also: also.into_iter().map(|path| Name(path).into()).collect(),
            model: self.model,
            resume: resumed,
            review: self.review,
            max_tokens: self.max_tokens,
            timeout: self.timeout.or(usual.map(Span)),
            wait: self.detach.then_some(Span(Duration::ZERO)),
            detach: self.detach,
            from: self.from,
            extra_args: self.extra_args,
        };
        let operator =
            Operator::start(Arc::clone(&settings), Cgroups::discover(), Role::JobCommand)?;
        let run = operator.block_on(run_job(operator.broker(), &tool, prompt))?;
        drop(operator);
        let Some(id) = run.job_id.filter(|_| run.state == State::Running) else {
            return Ok(report(&run, self.json));
        };
        if self.json {
            print::json(&run);
        } else if self.prompt.is_some() || !io::stdin().is_terminal() {
            print::line(id);
            print::remark(format_args!("follow it with `cordon job attach {id}`"));
        } else if let Some(run) = attach(&History::whole(&store), id)? {
            take_leave(&run);
            return Ok(ExitCode::from(run.exit_code.map_or(1, |code| code as u8)));
        }
        Ok(ExitCode::SUCCESS)
    }

    /// One that was left before anything was said is passed over.
    fn latest_conversation(&self, store: &Arc<Store>, config: Option<&Path>) -> Result<JobId> {
        let account = Account::current()?;
        let profile = Config::load(config, &account)?.catalog()?.get(&self.name)?;
        let here = self.cwd.clone().map_or_else(|| absolute("."), Ok)?;
        let project = account.project_of(&Resolved::new(&here).path);
        let filter = JobFilter {
            folder: Some(project.clone()),
            profile: Some(profile.name.clone()),
            ..JobFilter::default()
        };
        let history = History::whole(store);
        let agent = profile.agent()?;
        let can_tell =
            agent.api.is_some() || agent.state.as_ref().is_some_and(|it| it.session.is_some());
        for job in store.jobs(&Visible::default(), &filter, 0, PAGE_JOBS)? {
            let has_spent = job.run.agent.is_some_and(|it| it.tokens().is_some());
            // What a guest has planted in its agent's state must not become the operator's unasked.
            if !Token::is_owner(&job.owner)
                && job.owner != Caller::of_environment().owner
                && account.project_of(&job.cwd) == project
                && store.agent_folder(job.id).exists()
                && let Some(resume) = Resumption::of(&history, job.id, &profile)?.conversation
                && (resume.session.is_some() || has_spent || !can_tell)
            {
                print::remark(format_args!("going on with {}: {}", job.id, job.command));
                return Ok(job.id);
            }
        }
        let error = format!(
            "{} has had no conversation in {}",
            profile.name,
            project.display()
        );
        Err(Code::NotFound.because(error).fix("leave --continue out"))
    }

    fn read_prompt(&self) -> Result<Option<String>> {
        if self.prompt.as_deref() != Some("-") {
            return Ok(self.prompt.clone());
        }
        // Enough to see that it is too long.
        let mut bytes = Vec::new();
        io::stdin()
            .take(2 << 20)
            .read_to_end(&mut bytes)
            .cannot("read the prompt")?;
        let text = String::from_utf8_lossy(&bytes);
        Ok(Some(text.trim_start_matches('\u{feff}').to_owned()))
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
    let mut arguments = json!({
        "prompt": prompt.text, "cwd": prompt.cwd, "also": prompt.also, "resume": prompt.resume, "max_tokens": prompt.max_tokens,
        "review": prompt.review, "detach": prompt.detach,
    });
    let mut arguments = arguments
        .as_object_mut()
        .map(std::mem::take)
        .unwrap_or_default();
    arguments.retain(|_, value| !value.is_null() && *value != false && *value != json!([]));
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

/// The agent's own hint on how to resume would find nothing, since its state is the job's.
fn take_leave(run: &Run) {
    print::aftermath(run);
    let (id, name) = (
        run.job_id.map(String::from).unwrap_or_default(),
        &run.sandbox.profile,
    );
    print::remark(format_args!(
        "job {id}{}; to go on with it: cordon agent {name} --resume {id}",
        print::spending(run)
    ));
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
        print::remark(format_args!("job {id}{}", print::spending(run)));
    }
    ExitCode::from(match run.state {
        State::TimedOut => TIMED_OUT,
        State::Cancelled => 130,
        _ => u8::from(agent.failed),
    })
}
