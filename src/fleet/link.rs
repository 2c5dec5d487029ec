//! One connection: a child process whose stdio is that of a remote `cordon serve`.

use std::process::Stdio;
use std::time::Duration;

use cordon_policy::config::{Machine, NEVER_PASSED};
use rmcp::model::{
    CallToolRequest, CallToolRequestParams, CallToolResult, ClientConfig, ClientRequest,
    Implementation, PingRequest, ProgressNotificationParam, ProtocolVersion, ServerResult,
};
use rmcp::service::{NotificationContext, PeerRequestOptions, RunningService, ServiceError};
use rmcp::{ClientHandler, Peer, RoleClient, ServiceExt};
use serde_json::{Map, Value, json};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, ChildStderr, Command};
use tokio::sync::{broadcast, mpsc, watch};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;

use super::{CAPABILITY, Principal};
use crate::api::{Code, Context, Error, Result};

const GREETING_TIMEOUT: Duration = Duration::from_secs(30);
/// Time for the far side to end its jobs, after which the command is killed.
const GRACE: Duration = Duration::from_secs(5);
const KEPT_ERROR_BYTES: usize = 1000;
/// What a shell exits with when it finds no such program.
const NOT_FOUND: i32 = 127;

/// Dropping it closes the connection, which ends its jobs.
pub struct Link {
    host: String,
    peer: Peer<RoleClient>,
    progress: broadcast::Sender<ProgressNotificationParam>,
    /// Why it has ended, once it has.
    ended: watch::Receiver<Option<String>>,
    closing: CancellationToken,
    _tie: DropGuard,
}

struct Handler {
    principal: Principal,
    progress: broadcast::Sender<ProgressNotificationParam>,
}

struct Process {
    child: Child,
    errors: AbortOnDropHandle<String>,
}

impl Link {
    pub(super) async fn open(
        machine: &Machine,
        principal: &Principal,
        closing: CancellationToken,
    ) -> Result<Self> {
        let host = &machine.name;
        let program = &machine.command[0];
        let mut command = Command::new(program);
        // Away from any workspace, and out of reach of the terminal's signals.
        command
            .args(&machine.command[1..])
            .current_dir("/")
            .process_group(0)
            .kill_on_drop(true);
        NEVER_PASSED
            .iter()
            .fold(&mut command, |command, name| command.env_remove(name));
        let child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        let mut child = child
            .cannot(format_args!("run {program} for the host {host}"))
            .map_err(|error| Code::Unavailable.because(error))?;
        let (Some(input), Some(output), Some(errors)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(Code::Internal.because("the host's command has no pipes"));
        };
        let process = Process {
            child,
            errors: AbortOnDropHandle::new(tokio::spawn(last_words(errors))),
        };

        let progress = broadcast::Sender::new(64);
        let greeting = Handler {
            principal: principal.clone(),
            progress: progress.clone(),
        }
        .serve((output, input));
        // A scheduler may keep a call in its queue for any time.
        let service = match timeout(
            if machine.per_call {
                Duration::MAX
            } else {
                GREETING_TIMEOUT
            },
            greeting,
        )
        .await
        {
            Ok(Ok(service))
                if service.peer_info().is_some_and(|it| {
                    it.server_info
                        .as_ref()
                        .is_some_and(|it| it.name == "cordon")
                }) =>
            {
                service
            }
            Ok(Ok(_)) => return Err(without_cordon(host, "another MCP server answers there")),
            Ok(Err(_)) => return Err(process.failure(host).await),
            Err(_) => {
                return Err(Code::Unavailable.because(format_args!(
                    "the host {host} gave no answer in {GREETING_TIMEOUT:?}"
                )));
            }
        };
        let (reporter, ended) = watch::channel(None);
        let peer = service.peer().clone();
        let limit = machine.link_timeout.0;
        let closed = closing.clone();
        tokio::spawn(async move {
            reporter.send_replace(Some(watch_link(service, process, limit, closed).await))
        });
        Ok(Self {
            host: host.clone(),
            peer,
            progress,
            ended,
            _tie: closing.clone().drop_guard(),
            closing,
        })
    }

    pub fn is_open(&self) -> bool {
        !self.closing.is_cancelled() && !self.peer.is_transport_closed()
    }

    /// Sends the call once, whatever becomes of it. When `cancelled` ends, so does the call on the
    /// far side.
    pub async fn call(
        &self,
        tool: &str,
        arguments: Map<String, Value>,
        steps: &mpsc::Sender<String>,
        cancelled: impl Future<Output = Error>,
    ) -> Result<Value> {
        let request = CallToolRequest::new(
            CallToolRequestParams::new(tool.to_owned()).with_arguments(arguments),
        );
        let mut progress = self.progress.subscribe();
        let sent = self.peer.send_cancellable_request(
            ClientRequest::CallToolRequest(request),
            PeerRequestOptions::no_options(),
        );
        let Ok(mut handle) = sent.await else {
            return Err(self.loss().await);
        };
        let mut cancelled = std::pin::pin!(cancelled);
        loop {
            tokio::select! {
                biased;
                answer = &mut handle.rx => return match answer {
                    Ok(Ok(ServerResult::CallToolResult(result))) => unpack(result),
                    Ok(Err(ServiceError::McpError(error))) => Err(Code::NotFound.because(format_args!("on the host {}, {}", self.host, error.message))),
                    Ok(Ok(_)) => Err(Code::Unavailable.because(format_args!("the host {} gave no tool result", self.host))),
                    _ => Err(self.loss().await),
                },
                error = &mut cancelled => {
                    let _ = timeout(GRACE, handle.cancel(None)).await;
                    return Err(error);
                }
                () = self.closing.cancelled() => return Err(self.loss().await),
                step = progress.recv() => {
                    let own = step.ok().filter(|step| step.progress_token == handle.progress_token);
                    let _ = own.and_then(|step| step.message).map(|message| steps.try_send(message));
                }
            }
        }
    }

    /// Returns why it has ended.
    pub async fn close(&self) -> String {
        self.closing.cancel();
        self.ended
            .clone()
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|cause| cause.clone())
            .unwrap_or_default()
    }

    async fn loss(&self) -> Error {
        let error = format!(
            "the link to the host {} broke, which ends its jobs there: {}",
            self.host,
            self.close().await
        );
        Code::Unavailable
            .because(error)
            .fix("this call was not sent again, and may have run; look before you repeat it")
    }
}

impl ClientHandler for Handler {
    fn get_info(&self) -> ClientConfig {
        let mut info = ClientConfig::default();
        info.protocol_version = ProtocolVersion::V_2025_11_25;
        info.client_info = Implementation::new("cordon", env!("CARGO_PKG_VERSION"));
        info.capabilities.experimental =
            serde_json::from_value(json!({ CAPABILITY: self.principal })).ok();
        info
    }

    async fn on_progress(
        &self,
        step: ProgressNotificationParam,
        _: NotificationContext<RoleClient>,
    ) {
        let _ = self.progress.send(step);
    }
}

impl Process {
    /// Its exit code, and the last that it message.
    async fn finish(mut self, limit: Duration) -> (Option<i32>, String) {
        let status = timeout(limit, self.child.wait())
            .await
            .ok()
            .and_then(Result::ok);
        let _ = self.child.kill().await;
        let message = timeout(Duration::from_millis(200), &mut self.errors)
            .await
            .ok()
            .and_then(Result::ok)
            .filter(|message| !message.is_empty());
        (
            status.and_then(|status| status.code()),
            message
                .or(status.map(|status| format!("its command ended with {status}")))
                .unwrap_or_default(),
        )
    }

    async fn failure(self, host: &str) -> Error {
        match self.finish(GRACE).await {
            (Some(NOT_FOUND), message) => without_cordon(host, &message),
            // srun and kubectl have exit codes of their own.
            (_, message)
                if message.contains("cordon")
                    && ["not found", "No such file"]
                        .iter()
                        .any(|words| message.contains(words)) =>
            {
                without_cordon(host, &message)
            }
            (_, message) => Code::Unavailable.because(format_args!(
                "can't reach cordon on the host {host}: {message}"
            )),
        }
    }
}

/// Keeps the link alive, and returns why it has ended.
async fn watch_link(
    service: RunningService<RoleClient, Handler>,
    process: Process,
    limit: Duration,
    closing: CancellationToken,
) -> String {
    let peer = service.peer().clone();
    let stop = service.cancellation_token();
    let silence = async {
        loop {
            tokio::time::sleep(limit / 4).await;
            if timeout(
                limit * 3 / 4,
                peer.send_request(ClientRequest::PingRequest(PingRequest::default())),
            )
            .await
            .is_err()
            {
                return;
            }
        }
    };
    let is_silent = tokio::select! {
        _ = service.waiting() => false,
        () = closing.cancelled() => false,
        () = silence => true,
    };
    closing.cancel();
    stop.cancel();
    let (_, message) = process
        .finish(if is_silent { Duration::ZERO } else { GRACE })
        .await;
    if is_silent {
        format!("nothing came back for {limit:?}")
    } else {
        message
    }
}

async fn last_words(mut errors: ChildStderr) -> String {
    let mut kept = Vec::new();
    while let Ok(1..) = errors.read_buf(&mut kept).await {
        kept.drain(..kept.len().saturating_sub(KEPT_ERROR_BYTES));
        kept.reserve(KEPT_ERROR_BYTES);
    }
    String::from_utf8_lossy(&kept)
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
}

fn without_cordon(host: &str, cause: &str) -> Error {
    Code::Unavailable
        .because(format_args!(
            "the host {host} has no cordon, and nothing runs without a sandbox: {cause}"
        ))
        .fix(
            "install it there (`sudo pacman -U cordon-*.pkg.tar.zst`, or `cargo install --locked \
             --path .`), or give its path as `program` in hosts.toml",
        )
}

/// The result as the remote broker had it, before it became MCP.
fn unpack(result: CallToolResult) -> Result<Value> {
    let mut value = result.structured_content.unwrap_or_default();
    if result.is_error == Some(true) {
        let unreadable =
            |_| Code::Unavailable.because(format_args!("the host refused with {value}"));
        return Err(serde_json::from_value(value["error"].clone()).unwrap_or_else(unreadable));
    }
    if let (Some(image), Some(fields)) = (
        result.content.iter().find_map(|block| block.as_image()),
        value.as_object_mut(),
    ) {
        fields.extend([
            ("content".to_owned(), json!(image.data)),
            ("encoding".to_owned(), json!("base64")),
        ]);
    }
    Ok(value)
}
