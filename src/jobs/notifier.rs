//! Tells the operator of a job that needs them, by running the command under `[notify]`.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use cordon_policy::planner::PlanContext;
use parking_lot::Mutex;
use tokio::process::{Child, Command};
use tokio::time::Instant;

use super::table::Jobs;
use crate::api::text::{abridged, name_of, printable};
use crate::api::{DenialKind, Run, State};
use crate::blocking::unblock;

/// What happens within this time makes one message.
const GATHER_TIME: Duration = Duration::from_secs(1);
const LEAST_INTERVAL: Duration = Duration::from_secs(10);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_LINES: usize = 5;
const MAX_LINE_BYTES: usize = 300;

#[derive(Default)]
pub struct Notifier(Mutex<Pending>);

#[derive(Default)]
struct Pending {
    title: &'static str,
    lines: Vec<String>,
    count: usize,
    /// The next message comes no sooner.
    due: Option<Instant>,
}

/// One job, as a message names it.
pub struct Subject {
    /// Its settings have the command, and its roots say where no program may come from.
    pub context: Arc<PlanContext>,
    pub is_unattended_agent: bool,
}

impl Subject {
    /// `run` must be redacted, here and below.
    pub(super) fn tell_of_requests(&self, jobs: &Arc<Jobs>, before: &Run, run: &Run) {
        for request in &run.requests {
            if !before.requests.contains(request) {
                let (target, id) = (&request.target, request.request_id);
                let text = format!("waits to reach {target}: cordon request allow {id}");
                self.tell(jobs, "cordon: a job waits for you", run, &text);
            }
        }
    }

    pub(super) fn tell_of_end(&self, jobs: &Arc<Jobs>, run: &Run) {
        let mut limits = run.denials.iter().filter(|it| it.kind == DenialKind::Limit);
        let limit = match run.state {
            State::TimedOut => Some("time"),
            // A refused fork ends nothing.
            _ if run.exit_code == Some(0) && run.state == State::Exited => None,
            _ => limits.find(|it| it.target != "pids").map(|it| &*it.target),
        };
        if let Some(limit) = limit {
            let text = format!("has reached its limit on {limit}");
            self.tell(jobs, "cordon: a limit has ended a job", run, &text);
        } else if let Some(agent) = run.agent.as_ref().filter(|_| self.is_unattended_agent) {
            let (title, outcome) = match (run.state, agent.failed) {
                (State::Exited, false) => ("cordon: an agent has finished", "says".into()),
                (State::Exited, true) => ("cordon: an agent has failed", "has failed".into()),
                (state, _) => (
                    "cordon: an agent was ended",
                    format!("was {}", name_of(state)),
                ),
            };
            self.tell(jobs, title, run, &format!("{outcome}: {}", agent.answer));
        }
    }

    fn tell(&self, jobs: &Arc<Jobs>, title: &'static str, run: &Run, text: &str) {
        let PlanContext {
            settings,
            workspace,
            ..
        } = &*self.context;
        if settings
            .config
            .notify
            .command
            .as_ref()
            .is_some_and(Vec::is_empty)
        {
            return;
        }
        let id = run.job_id.map(String::from).unwrap_or_default();
        let project = workspace
            .path
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        // It starts with the id, so no program can take it for an option or a file's name.
        let line = format!("{id} ({} in {project}) {text}", run.sandbox.profile);
        let line = as_plain_text(&settings.redactor.text(&line));

        let mut pending = jobs.notifier.0.lock();
        pending.count += 1;
        if pending.lines.len() < MAX_LINES {
            pending.lines.push(line);
        }
        if pending.count == 1 {
            pending.title = title;
            let soonest = Instant::now() + GATHER_TIME;
            let due = pending.due.map_or(soonest, |due| due.max(soonest));
            jobs.tasks
                .spawn(send(Arc::clone(jobs), Arc::clone(&self.context), due));
        }
    }
}

/// A process that stops waits only until the command has started.
async fn send(jobs: Arc<Jobs>, context: Arc<PlanContext>, due: Instant) {
    jobs.stopping
        .run_until_cancelled(tokio::time::sleep_until(due))
        .await;
    let next = Pending {
        due: Some(Instant::now() + LEAST_INTERVAL),
        ..Pending::default()
    };
    let Pending {
        title,
        mut lines,
        count,
        ..
    } = std::mem::replace(&mut *jobs.notifier.0.lock(), next);
    lines.extend((count > lines.len()).then(|| format!("and {} more", count - lines.len())));
    let title = match count {
        1 => title.to_owned(),
        _ => format!("cordon: {count} notices"),
    };
    let Some(mut command) = unblock(move || command_of(&context)).await else {
        return;
    };
    command
        .args([title, lines.join("\n")])
        .current_dir("/")
        .process_group(0);
    // A client waits for the end of this process's streams.
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    match command.spawn() {
        Ok(child) => drop(tokio::spawn(see_out(child))),
        Err(error) => tracing::warn!("can't run the command under [notify]: {error}"),
    }
}

async fn see_out(mut child: Child) {
    match tokio::time::timeout(COMMAND_TIMEOUT, child.wait()).await {
        Ok(Ok(status)) if status.success() => {}
        Ok(Ok(status)) => tracing::warn!("the command under [notify] ended with {status}"),
        _ => {
            tracing::warn!("the command under [notify] takes too long, and is ended");
            let _ = child.kill().await;
        }
    }
}

fn command_of(context: &PlanContext) -> Option<Command> {
    let config = &context.settings.config;
    let Some((name, args)) = config
        .notify
        .command
        .as_deref()
        .and_then(<[_]>::split_first)
    else {
        let variables = desktop()?;
        let mut command = Command::new(context.trusted_program("notify-send")?);
        command.envs(variables);
        return Some(command);
    };
    let program = match name.contains('/') {
        true => {
            Some(config.path(name, context.account())).filter(|it| context.is_trusted_folder(it))
        }
        false => context.trusted_program(name.trim()),
    };
    let Some(program) = program else {
        tracing::warn!("there is no {name} outside the roots, so [notify] does nothing");
        return None;
    };
    let mut command = Command::new(program);
    command.args(args);
    Some(command)
}

/// What a program needs to find it, if there is one. Some clients clear their server's environment.
fn desktop() -> Option<Option<(&'static str, PathBuf)>> {
    let names = ["DBUS_SESSION_BUS_ADDRESS", "DISPLAY", "WAYLAND_DISPLAY"];
    if names
        .into_iter()
        .any(|name| std::env::var_os(name).is_some())
    {
        return Some(None);
    }
    let usual = || Path::new("/run/user").join(rustix::process::getuid().as_raw().to_string());
    let folder = std::env::var_os("XDG_RUNTIME_DIR").map_or_else(usual, PathBuf::from);
    folder
        .join("bus")
        .exists()
        .then_some(Some(("XDG_RUNTIME_DIR", folder)))
}

/// Desktops read markup and backslashes in a message, so those become characters that look alike.
fn as_plain_text(text: &str) -> String {
    let words = Vec::from_iter(text.split_whitespace().take(MAX_LINE_BYTES)).join(" ");
    let look_alike = |character| match character {
        '<' => '‹',
        '>' => '›',
        '&' => '＆',
        '\\' => '∖',
        other => other,
    };
    let line = printable(&abridged(&words, MAX_LINE_BYTES), false);
    line.chars().map(look_alike).collect()
}
