//! Hands a call over to a cordon process of its own, so that its job outlasts this one.
//!
//! The call has been admitted, audited and confirmed here. That process does the rest of it, and
//! sends back its progress and its result, each as a line of JSON.

use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::sync::Arc;

use cordon_policy::config::Overrides;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::launch;
use crate::api::{Code, Context, Error, Result, Run, Span};
use crate::blocking::unblock;
use crate::broker::{Call, Caller, CallerKind};
use crate::store::{AuditId, CallRecord, Token};

/// The argument that makes this binary such a process.
pub const DETACHED_ARGUMENT: &str = "--internal-detached-job";

pub const FOR_CONSENT: &str = "Detached: it goes on after this server has ended\n";

#[derive(Serialize, Deserialize)]
pub struct Handover<Work> {
    /// With the secrets, so that no password manager is asked again.
    pub overrides: Overrides,
    pub caller: Caller,
    pub tool: String,
    pub profile: String,
    pub audit: AuditId,
    pub work: Work,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    /// From now on, every server counts it towards `max_running`.
    Announced,
    Progress(String),
    Done(Box<Run>),
    Refused(Code, String),
}

impl Report {
    pub fn of(outcome: Result<Run>) -> Self {
        match outcome {
            Ok(run) => Self::Done(run.into()),
            Err(Error { code, message, .. }) => Self::Refused(code, message),
        }
    }
}

/// Refuses what may not be detached, before anyone is asked.
pub fn admit(call: &Call) -> Result<()> {
    if call.settings.config.jobs.detach || call.client.caller.kind == CallerKind::Operator {
        return Ok(());
    }
    let error = Code::NotAllowed.because("the operator has switched `detach` off under [jobs]");
    Err(error.fix("leave it out; with `wait: 0`, a job goes on while this server does"))
}

/// The same for a call that goes to another host.
pub fn admit_elsewhere(call: &Call) -> Result<()> {
    if Token::is_owner(&call.client.caller.owner) {
        let error =
            "a token can't detach a job on another host, since revoking it would not end that";
        return Err(Code::NotAllowed.because(error).fix("leave `detach` out"));
    }
    admit(call)
}

pub async fn hand_over(call: &mut Call, work: impl Serialize, wait: Option<Span>) -> Result<Run> {
    call.record().await?;
    let Some(CallRecord::Stored(audit)) = call.audit else {
        return Err(Code::Internal.because("a job's call has no record"));
    };
    let mut slot = Some(launch::take_place(call, wait.map(|it| it.0)).await?);
    let handover = Handover {
        overrides: call.settings.overrides_again(),
        caller: Caller::clone(&call.client.caller),
        tool: call.tool().name.clone(),
        profile: call.detail.profile.clone().unwrap_or_default(),
        audit,
        work,
    };
    let step = "start the job's own process";
    let mut reports = BufReader::new(start(&handover).await.cannot(step)?).lines();
    loop {
        let line = call.unless_cancelled(reports.next_line()).await;
        // The job goes on, and completes the record.
        let line = line.inspect_err(|_| call.audit = None)?.cannot(step)?;
        let line = line.ok_or_else(|| {
            Code::Unavailable
                .because("the job's own process has died")
                .fix("see the list of jobs")
        })?;
        match serde_json::from_str(&line)
            .map_err(io::Error::from)
            .cannot(step)?
        {
            Report::Announced => {
                let jobs = Arc::clone(&call.broker.jobs);
                unblock(move || jobs.count_detached()).await;
                slot.take();
            }
            Report::Progress(step) => drop(call.client.progress.try_send(step)),
            Report::Done(run) => {
                call.audit = None;
                return Ok(*run);
            }
            Report::Refused(code, message) => return Err(code.because(message)),
        }
    }
}

async fn start(handover: &impl Serialize) -> io::Result<UnixStream> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let theirs = theirs.into_std()?;
    theirs.set_nonblocking(false)?;
    // This name still works after an upgrade has replaced the file.
    let mut command = tokio::process::Command::new("/proc/self/exe");
    command
        .arg0("cordon")
        .arg(DETACHED_ARGUMENT)
        .env_remove("NOTIFY_SOCKET");
    command
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    // That one only starts the next, so that the job is no descendant of its client.
    let mut first = command.spawn()?;
    drop(command);
    first.wait().await?;
    ours.write_all(&serde_json::to_vec(handover)?).await?;
    ours.shutdown().await?;
    Ok(ours)
}
