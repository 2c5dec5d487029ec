//! stoat's commands and background jobs.

use std::collections::BTreeMap;

use cordon_policy::config::AccessLevel;
use serde_json::{Value, json};

use super::files::{absolute, capped, content};
use super::{Cmd, enter};
use crate::api::{Code, Result, Run, State};
use crate::mcp::compat::adapter;
use crate::mcp::compat::native::{Paged, exit_code};

const LEVEL: AccessLevel = AccessLevel::Exec;
const TAIL_BYTES: usize = 4096;
const MAX_JOBS: usize = 2000;

adapter! {
    /// Runs a program in a sandbox on the machine, with no shell, and waits. timeout_seconds is 60
    /// unless given, and at most 600.
    #[serde(deny_unknown_fields)]
    Exec { vm: String, argv: Vec<String>, stdin: Option<String>, cwd: Option<String>, env: Option<BTreeMap<String, String>>, timeout_seconds: Option<u64> }
    Runs, |call| -> Cmd {
        let arguments = json!({ "argv": argv, "stdin": stdin, "cwd": folder(&cwd)?, "env": env, "timeout": seconds(timeout_seconds)? });
        enter(call, &vm, LEVEL)?.run("exec", arguments).await.map(Cmd::from)
    }
}

adapter! {
    /// Starts a program in a sandbox on the machine, as a background job.
    #[serde(deny_unknown_fields)]
    Background { vm: String, argv: Vec<String>, cwd: Option<String>, env: Option<BTreeMap<String, String>> }
    Runs, |call| -> Value {
        let run: Run = enter(call, &vm, LEVEL)?.tool("exec", json!({ "argv": argv, "cwd": folder(&cwd)?, "env": env, "wait": 0 })).await?;
        Ok(json!({ "job_id": run.job_id, "dir": "" }))
    }
}

adapter! {
    /// Gives a job's state: running, exited or unknown.
    #[serde(deny_unknown_fields)]
    Status { vm: String, job_id: String }
    Reads, |call| -> Value { Ok(status(&enter(call, &vm, LEVEL)?.tool("job_status", json!({ "job_id": job_id })).await?)) }
}

adapter! {
    /// Waits for a job, and gives its state and the end of its output. timeout_seconds is 60 unless
    /// given, and at most 600.
    #[serde(deny_unknown_fields)]
    Wait { vm: String, job_id: String, timeout_seconds: Option<u64> }
    Reads, |call| -> Value {
        let arguments = json!({ "job_id": job_id, "wait": seconds(timeout_seconds.map(|seconds| seconds.min(600)))? });
        let run: Run = enter(call, &vm, LEVEL)?.tool("job_wait", arguments).await?;
        let tail = |text: &str| json!(text[text.ceil_char_boundary(text.len().saturating_sub(TAIL_BYTES))..]);
        let mut answer = status(&run);
        answer["timed_out"] = json!(run.state == State::Running);
        answer["stdout"] = tail(&run.stdout);
        answer["stderr"] = tail(&run.stderr);
        Ok(answer)
    }
}

adapter! {
    /// Reads a job's stdout or stderr, at most 1 MiB from the byte at offset.
    #[serde(deny_unknown_fields)]
    Output { vm: String, job_id: String, stream: Option<String>, offset: Option<u64>, max_bytes: Option<usize> }
    Reads, |call| -> Value {
        let most = capped(max_bytes);
        let stream = stream.filter(|name| !name.is_empty());
        let arguments = json!({ "job_id": job_id, "stream": stream, "max_bytes": most });
        enter(call, &vm, LEVEL)?.pages(Paged::JobOutput, arguments, offset.unwrap_or(0), most).await.map(content)
    }
}

adapter! {
    /// Sends a job a signal, TERM unless given.
    #[serde(deny_unknown_fields)]
    Kill { vm: String, job_id: String, signal: Option<String> }
    Runs, |call| -> Value {
        let run: Run = enter(call, &vm, LEVEL)?.tool("job_kill", json!({ "job_id": job_id, "signal": signal })).await?;
        let signaled = matches!(run.state, State::Killed | State::Running);
        Ok(json!({ "stdout": "", "stderr": "", "exit_code": 0, "job_id": job_id, "state": state(run.state), "signaled": signaled }))
    }
}

adapter! {
    /// Lists your jobs on the machine, by id.
    #[serde(deny_unknown_fields)]
    List { vm: String }
    Reads, |call| -> Value {
        let mut own = enter(call, &vm, LEVEL)?;
        let mut jobs = Vec::new();
        loop {
            let page: Value = own.tool("job_list", json!({ "offset": jobs.len() })).await?;
            jobs.extend(page["jobs"].as_array().into_iter().flatten().map(|job| {
                let command = job["command"].as_str().unwrap_or_default();
                let argv = shlex::split(command).unwrap_or_else(|| vec![command.to_owned()]);
                let state = serde_json::from_value(job["state"].clone()).map_or("unknown", state);
                json!({ "job_id": job["job_id"], "argv": argv, "user": job["client"], "cwd": job["cwd"], "started": job["started"], "state": state })
            }));
            if page["truncated"] != true || jobs.len() >= MAX_JOBS {
                break;
            }
        }
        jobs.sort_by_key(|job| job["job_id"].to_string());
        Ok(json!({ "jobs": jobs }))
    }
}

/// Without one, a command has the whole of the first root.
fn folder(cwd: &Option<String>) -> Result<&str> {
    cwd.as_deref()
        .filter(|cwd| !cwd.is_empty())
        .map_or(Ok("."), absolute)
}

fn seconds(given: Option<u64>) -> Result<u64> {
    match given {
        None | Some(0) => Ok(60),
        Some(seconds @ ..=600) => Ok(seconds),
        Some(_) => Err(Code::InvalidArgument.because("timeout_seconds must be from 1 to 600")),
    }
}

fn state(state: State) -> &'static str {
    match state {
        State::Running => "running",
        State::Interrupted => "unknown",
        _ => "exited",
    }
}

fn status(run: &Run) -> Value {
    let mut status = json!({ "job_id": run.job_id, "state": state(run.state) });
    if status["state"] == "exited" {
        status["exit_code"] = exit_code(run).into();
    }
    status
}
