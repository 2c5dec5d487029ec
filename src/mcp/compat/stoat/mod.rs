//! stoat's tools for work inside a machine. Its `vm` is a host.

mod files;
mod jobs;

use cordon_policy::config::AccessLevel;
use cordon_policy::config::AccessLevel::{Manage, Observe};
use rmcp::model::{CallToolResult, ContentBlock};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::native::{NativeTools, exit_code};
use super::{Listing, adapter};
use crate::api::host::ProcessList;
use crate::api::{Code, Error, Result, Run, State};
use crate::broker::Call;
use crate::tools::{Entry, list_hosts};

pub const TOOLS: &[Listing] = &[
    ("read_file", "file_read", Entry::drop_in::<files::Read>),
    ("write_file", "file_write", Entry::drop_in::<files::Write>),
    ("list_dir", "file_list", Entry::drop_in::<files::List>),
    ("stat", "file_stat", Entry::drop_in::<files::Stat>),
    ("copy_to", "file_write", Entry::drop_in::<files::CopyTo>),
    ("copy_from", "file_write", Entry::drop_in::<files::CopyFrom>),
    ("ps", "ps", Entry::drop_in::<Ps>),
    ("svc_status", "svc_status", Entry::drop_in::<ServiceStatus>),
    ("tail_log", "tail_log", Entry::drop_in::<TailLog>),
    ("svc", "svc", Entry::drop_in::<Service>),
    ("pkg_install", "pkg_install", Entry::drop_in::<Install>),
    ("exec", "exec", Entry::drop_in::<jobs::Exec>),
    ("exec_bg", "exec", Entry::drop_in::<jobs::Background>),
    ("job_status", "job_status", Entry::drop_in::<jobs::Status>),
    ("job_wait", "job_wait", Entry::drop_in::<jobs::Wait>),
    ("job_output", "job_output", Entry::drop_in::<jobs::Output>),
    ("job_kill", "job_kill", Entry::drop_in::<jobs::Kill>),
    ("list_jobs", "job_list", Entry::drop_in::<jobs::List>),
    ("list_vms", "host_list", Entry::drop_in::<Machines>),
];

#[derive(Default, Serialize, JsonSchema)]
pub struct Cmd {
    stdout: String,
    stderr: String,
    exit_code: i32,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    timed_out: bool,
}

adapter! {
    /// Lists the machine's processes, at most 2000.
    #[serde(deny_unknown_fields)]
    Ps { vm: String }
    Reads, |call| -> Value {
        let ProcessList { processes, truncated } = enter(call, &vm, Observe)?.tool("ps", json!({})).await?;
        let shown = processes.iter().map(|it| {
            let elapsed = format!("{:02}:{:02}:{:02}", it.elapsed_s / 3600, it.elapsed_s / 60 % 60, it.elapsed_s % 60);
            json!({ "pid": it.pid, "ppid": it.ppid, "user": it.user, "elapsed": elapsed, "command": it.command })
        });
        Ok(json!({ "processes": Vec::from_iter(shown), "truncated": truncated }))
    }
}

adapter! {
    /// Gives a service's state. exit_code is 0 if it is active, 3 if not, and 4 if there is none.
    #[serde(deny_unknown_fields)]
    ServiceStatus { vm: String, name: String }
    Reads, |call| -> Cmd {
        match enter(call, &vm, Observe)?.tool::<serde_json::Map<_, _>>("svc_status", json!({ "name": name })).await {
            Ok(unit) => {
                let lines = unit.iter().map(|(key, value)| format!("{key}: {}\n", value.as_str().map_or_else(|| value.to_string(), String::from)));
                Ok(Cmd { stdout: lines.collect(), exit_code: if unit["active_state"] == "active" { 0 } else { 3 }, ..Cmd::default() })
            }
            Err(error) if error.code == Code::NotFound => Ok(Cmd { stderr: error.message, exit_code: 4, ..Cmd::default() }),
            Err(error) => Err(error),
        }
    }
}

adapter! {
    /// Gives the last lines of a file, or else of a unit's journal. lines is 100 unless given, and
    /// at most 2000.
    #[serde(deny_unknown_fields)]
    TailLog { vm: String, unit: Option<String>, path: Option<String>, lines: Option<usize> }
    Reads, |call| -> Value {
        let path = path.filter(|path| !path.is_empty());
        let arguments = json!({ "unit": unit.filter(|_| path.is_none()), "path": path.as_deref().map(files::absolute).transpose()?, "lines": lines });
        let log: Value = enter(call, &vm, Observe)?.tool("tail_log", arguments).await?;
        Ok(json!({ "lines": Vec::from_iter(log["content"].as_str().unwrap_or_default().lines()) }))
    }
}

adapter! {
    /// Starts, stops or restarts a service that the machine's administrator has listed.
    #[serde(deny_unknown_fields)]
    Service { vm: String, name: String, action: String }
    Runs, |call| -> Cmd { enter(call, &vm, Manage)?.run("svc", json!({ "name": name, "action": action })).await.map(Cmd::from) }
}

adapter! {
    /// Installs packages that the machine's administrator has listed.
    #[serde(deny_unknown_fields)]
    Install { vm: String, packages: Vec<String> }
    Runs, |call| -> Cmd { enter(call, &vm, Manage)?.run("pkg_install", json!({ "packages": packages })).await.map(Cmd::from) }
}

adapter! {
    /// Lists the machines, and what you may do on each.
    #[serde(deny_unknown_fields)]
    Machines {}
    Reads, |call| -> Value {
        let shown = list_hosts(call).into_iter().map(|host| {
            let state = if host.connected { "running" } else { "unknown" };
            json!({ "name": host.name, "state": state, "agent_access": host.access, "allow_exec": host.access == "exec" })
        });
        Ok(json!({ "vms": Vec::from_iter(shown) }))
    }
}

impl From<Run> for Cmd {
    fn from(run: Run) -> Self {
        Self {
            exit_code: exit_code(&run),
            timed_out: run.state == State::TimedOut,
            stdout: run.stdout,
            stderr: run.stderr,
        }
    }
}

/// Some of stoat's tools need a higher level than cordon's.
fn enter<'a>(call: &'a mut Call, vm: &'a str, needed: AccessLevel) -> Result<NativeTools<'a>> {
    match call
        .settings
        .drop_in
        .access_on(call.settings.machines.get(vm)?)
    {
        access if access < needed => Err(Code::AccessDenied.because(format_args!(
            "vm {vm:?} has agent_access = {access}; needs {needed}"
        ))),
        _ => Ok(NativeTools::on(call, vm)),
    }
}

pub fn failure(error: &Error) -> CallToolResult {
    let code = match error.code {
        Code::AccessDenied | Code::NotAllowed | Code::Declined => "access_denied",
        Code::RateLimited | Code::Busy => "rate_limited",
        Code::NotFound => "not_found",
        Code::InvalidArgument | Code::TooLarge | Code::Conflict => "usage",
        Code::Unavailable => "cannot_reach",
        Code::Internal => "internal",
    };
    let detail = json!({ "code": code, "message": error.message });
    let mut result = CallToolResult::error(vec![
        ContentBlock::text(&error.message),
        ContentBlock::text(json!({ "error": detail }).to_string()),
    ]);
    result.meta = serde_json::from_value(json!({ "io.github.novusedge.stoat/error": detail })).ok();
    result
}
