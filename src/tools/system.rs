//! The tools that look after the machine itself, and that list the others.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::Path;
use std::time::Duration;

use cordon_policy::config::AccessLevel;
use cordon_policy::planner::{PlanContext, Purpose};
use cordon_policy::redact::{AnsiStripper, MARGIN_BYTES, Redactor};
use nix::unistd::User;
use procfs_core::{FromRead, process};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::hosts::{HostSummary, list_hosts};
use super::launch::{JobRequest, Timing};
use super::target::{Target, Use};
use super::{Effect, Tool, launch, target};
use crate::api::files::{FileAction, FileOp};
use crate::api::host::{Log, ProcessList, Unit};
use crate::api::text::name_of;
use crate::api::{Code, Result, Run};
use crate::blocking::unblock;
use crate::broker::Call;
use crate::fileops::PAGE_BYTES;
use crate::run::{CommandOutput, ProgramSpec, RunSpec, ShortRun, Work};
use crate::system;
use crate::system::{Action, PrivilegedAction, UnitName};

const DEFAULT_LINES: usize = 100;
const MAX_LINES: usize = 2000;
const TIMEOUT: Duration = Duration::from_secs(30);

/// Lists the machine's processes, largest first. Use it since ps in exec sees only its sandbox.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Processes {}

impl Tool for Processes {
    type Output = ProcessList;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<ProcessList> {
        let context = host_context(call, "The list of processes".into()).await?;
        let proc = Path::new("/proc");
        let operation = FileOp::new(
            proc,
            FileAction::Processes {
                broker: std::process::id(),
            },
        );
        let run = RunSpec::new(context, Work::File(operation)).plan().await?;
        if run.planned().plan.access(proc).is_none() {
            let error = format!(
                "the profile {} does not show the host's processes",
                run.context().profile.name
            );
            return Err(Code::NotAllowed
                .because(error)
                .fix("the operator can set `proc = true` under [host]"));
        }
        let _slot = call
            .unless_cancelled(call.broker.file_slots.acquire())
            .await?;
        let list = target::operate(call, run, proc).await?;
        Ok(unblock(|| with_user_names(list)).await)
    }
}

/// Gives a systemd unit's state, to see whether it runs.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UnitStatus {
    /// For example: nginx, or backup.timer
    name: String,
}

impl Tool for UnitStatus {
    type Output = Unit;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<Unit> {
        let output = ask_systemd(call, self.name.parse::<UnitName>()?.status_command()).await?;
        system::parse_status(&String::from_utf8_lossy(&output.stdout))
    }
}

/// Gives the end of the journal, of a unit's, or of a file in /var/log or the roots. Use it to see
/// why a service fails.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TailLog {
    /// For example: nginx
    unit: Option<String>,

    path: Option<String>,
    /// Default 100, and at most 2000.
    lines: Option<NonZeroUsize>,
}

impl Tool for TailLog {
    type Output = Log;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<Log> {
        let [unit, path] =
            [self.unit, self.path].map(|given| given.filter(|text| !text.is_empty()));
        let lines = self
            .lines
            .map_or(DEFAULT_LINES, NonZeroUsize::get)
            .min(MAX_LINES);
        let mut notes = Vec::new();
        let bytes: Vec<u8> = match (unit, path) {
            (Some(_), Some(_)) => {
                return Err(
                    Code::InvalidArgument.because("give either `unit` or `path`, and not both")
                );
            }
            (None, Some(path)) => {
                Target::new(call, &path, Use::Read, String::new)
                    .await?
                    .operate(call, FileAction::Tail)
                    .await?
            }
            (unit, None) => {
                let unit = unit.as_deref().map(str::parse).transpose()?;
                let output =
                    ask_systemd(call, system::journal_command(unit.as_ref(), lines)).await?;
                notes.extend(
                    Some(output.stderr.trim().to_owned()).filter(|errors| !errors.is_empty()),
                );
                output.stdout
            }
        };
        Ok(Log {
            notes,
            ..last_lines(&bytes, lines, &call.settings.redactor)
        })
    }
}

/// Starts, stops or restarts a listed systemd unit, which exec can't.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Service {
    /// For example: nginx
    name: String,
    action: Action,
}

impl Tool for Service {
    type Output = Run;
    const LEVEL: AccessLevel = AccessLevel::Manage;
    const EFFECT: Effect = Effect::Changes;

    async fn act(self, call: &mut Call) -> Result<Run> {
        ask_root(
            call,
            PrivilegedAction::Service,
            Some(self.action),
            &[self.name],
        )
        .await
    }
}

/// Installs system packages, when a program or library is missing.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Install {
    packages: Vec<String>,
    /// For that project only. Otherwise listed ones, for the machine.
    cwd: Option<String>,
}

impl Tool for Install {
    type Output = Run;
    const LEVEL: AccessLevel = AccessLevel::Manage;
    const EFFECT: Effect = Effect::Runs;

    async fn act(self, call: &mut Call) -> Result<Run> {
        match self.cwd.filter(|it| !it.is_empty()) {
            Some(cwd) => super::packages::add(call, &cwd, &self.packages).await,
            None => ask_root(call, PrivilegedAction::Package, None, &self.packages).await,
        }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Hosts {
    hosts: Vec<HostSummary>,
}

/// Lists the machines that other tools take as host, which is local unless given. A job_id is good
/// only with its host.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct List {}

impl Tool for List {
    type Output = Hosts;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<Hosts> {
        Ok(Hosts {
            hosts: list_hosts(call),
        })
    }
}

/// In the sandbox every other user is nobody, so the names are looked up here.
fn with_user_names(mut list: ProcessList) -> ProcessList {
    let name = |uid: u32| {
        User::from_uid(uid.into())
            .ok()
            .flatten()
            .map_or_else(|| uid.to_string(), |user| user.name)
    };
    let mut names = HashMap::new();
    for process in &mut list.processes {
        if let Ok(status) = process::Status::from_file(format!("/proc/{}/status", process.pid)) {
            process.user.clone_from(
                names
                    .entry(status.euid)
                    .or_insert_with(|| name(status.euid)),
            );
        }
    }
    list
}

/// The last `lines` of `bytes` that fit in a page.
fn last_lines(bytes: &[u8], lines: usize, redactor: &Redactor) -> Log {
    let window = AnsiStripper::default()
        .push(&bytes[bytes.len().saturating_sub(PAGE_BYTES + MARGIN_BYTES)..]);
    // The first line of a full window may lack its beginning.
    let is_full = bytes.len() >= PAGE_BYTES + MARGIN_BYTES;
    let room = if is_full {
        PAGE_BYTES.min(window.len().saturating_sub(1))
    } else {
        PAGE_BYTES
    };
    let mut start = window.len();
    let mut returned_lines = 0;
    for line in window
        .split_inclusive(|byte| *byte == b'\n')
        .rev()
        .take(lines)
    {
        if window.len() - start + line.len() > room {
            break;
        }
        start -= line.len();
        returned_lines += 1;
    }
    let truncated = returned_lines < lines && start > 0;
    // One line fills the page. Its end is better than nothing.
    if returned_lines == 0 && truncated {
        start = window.len() - room;
        returned_lines = 1;
    }
    let content =
        String::from_utf8_lossy(&redactor.part(&window, start..window.len())).into_owned();
    Log {
        content,
        returned_lines,
        truncated,
        notes: Vec::new(),
    }
}

async fn ask_root(
    call: &mut Call,
    kind: PrivilegedAction,
    action: Option<Action>,
    names: &[String],
) -> Result<Run> {
    let argv = kind.command(action, names)?;
    let summary = format!(
        "{} {}",
        action.map_or("install".into(), name_of),
        names.join(" ")
    );
    let context = host_context(call, format!("As root: {summary}")).await?;
    let timing = Timing {
        ends_at_prompt: false,
        timeout: None,
        wait: Some(call.wait_time(None)),
    };
    launch::run_job(
        call,
        JobRequest::new(fixed_program(context, argv), summary, timing),
    )
    .await
}

async fn ask_systemd(call: &mut Call, argv: Vec<String>) -> Result<CommandOutput> {
    system::require_systemd()?;
    let context = host_context(call, format!("Command: {}", argv.join(" "))).await?;
    call.unless_cancelled(
        ShortRun::within(TIMEOUT).succeed(&call.broker.runner, fixed_program(context, argv)),
    )
    .await?
}

/// `what` is for the person who may have to agree.
async fn host_context(call: &mut Call, what: String) -> Result<PlanContext> {
    let profile = call.choose_profile(None)?;
    let roots = call.roots()?;
    let context = PlanContext::at_file(
        &call.settings,
        profile,
        roots.clone(),
        roots.first(),
        Purpose::HostTool,
    )?;
    call.confirm(|| what).await?;
    Ok(context)
}

/// Callers choose no program here, only names that have been checked.
fn fixed_program(context: PlanContext, argv: Vec<String>) -> RunSpec {
    let variables = system::ENVIRONMENT
        .map(|(name, value)| (name.into(), value.into()))
        .into();
    RunSpec::program(
        context,
        ProgramSpec {
            variables,
            starts_at_home: true,
            ..ProgramSpec::new(argv)
        },
    )
}
