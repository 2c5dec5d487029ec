//! Tells the operator of a job that needs them, by running the command under `[notify]`.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use cordon_policy::host::is_program;
use cordon_policy::planner::PlanContext;
use tokio::process::{Child, Command};

use super::table::Jobs;
use crate::api::text::{abridged, name_of, printable};
use crate::api::{DenialKind, Run, State};
use crate::blocking::unblock;
use crate::store::Notice;

/// What happens within this time makes one message.
const GATHER_TIME: Duration = Duration::from_secs(1);
const LEAST_INTERVAL: Duration = Duration::from_secs(5);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_LINES: usize = 5;
const MAX_LINE_BYTES: usize = 300;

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

    fn tell(&self, jobs: &Arc<Jobs>, title: &str, run: &Run, text: &str) {
        let PlanContext {
            settings,
            workspace,
            ..
        } = &*self.context;
        let id = run.job_id.map(String::from).unwrap_or_default();
        let project = workspace
            .path
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        // It starts with the id, so no program can take it for an option or a file's name.
        let line = format!("{id} ({} in {project}) {text}", run.sandbox.profile);
        let notice = Notice {
            title: title.into(),
            text: as_plain_text(&settings.redactor.text(&line)),
        };
        let sending = send(Arc::clone(jobs), Arc::clone(&self.context), notice);
        jobs.tasks.spawn(async {
            if let Err(error) = sending.await {
                tracing::warn!("the operator is not told: {error}");
            }
        });
    }
}

/// A process that stops waits only until the command has started.
async fn send(jobs: Arc<Jobs>, context: Arc<PlanContext>, notice: Notice) -> io::Result<()> {
    let store = Arc::clone(&jobs.store);
    let prepare = move || {
        let command = notify_command(&context).map_err(io::Error::other)?;
        command
            .map(|command| store.add_notice(&notice).map(|()| command))
            .transpose()
    };
    let Some(mut command) = unblock(prepare).await? else {
        return Ok(());
    };
    let mut pause = GATHER_TIME;
    let notices = loop {
        let waited = jobs
            .stopping
            .run_until_cancelled(tokio::time::sleep(pause))
            .await;
        let interval = waited.map_or(Duration::ZERO, |()| LEAST_INTERVAL);
        let store = Arc::clone(&jobs.store);
        match unblock(move || store.take_notices(interval)).await? {
            Ok(notices) => break notices,
            Err(rest) => pause = rest,
        }
    };
    let title = match &notices[..] {
        // It has gone with another's message.
        [] => return Ok(()),
        [only] => only.title.clone(),
        all => format!("cordon: {} notices", all.len()),
    };
    let mut lines = Vec::from_iter(notices.iter().take(MAX_LINES).map(|it| it.text.clone()));
    let more = notices.len() - lines.len();
    lines.extend((more > 0).then(|| format!("and {more} more")));
    command
        .args([title, lines.join("\n")])
        .current_dir("/")
        .process_group(0);
    // A client waits for the end of this process's streams.
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    tokio::spawn(see_out(command.spawn()?));
    Ok(())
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

/// `None` if nobody is to be told. It can block.
pub fn notify_command(context: &PlanContext) -> Result<Option<Command>, String> {
    let config = &context.settings.config;
    let Some(words) = &config.notify.command else {
        let found = desktop().and_then(|it| Some((it, context.trusted_program("notify-send")?)));
        return Ok(found.map(|(variable, program)| {
            let mut command = Command::new(program);
            command.envs(variable);
            command
        }));
    };
    let Some((name, args)) = words.split_first() else {
        return Ok(None);
    };
    let program = match name.contains('/') {
        true => Some(config.path(name, context.account()))
            .filter(|it| is_program(it) && context.is_trusted_folder(it)),
        false => context.trusted_program(name.trim()),
    };
    let program = program.ok_or_else(|| format!("there is no program {name} outside the roots"))?;
    let mut command = Command::new(program);
    command.args(args);
    Ok(Some(command))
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
