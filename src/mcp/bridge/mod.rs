//! Carries a stdio client's messages to a remote server, and the answers back.

mod remote;

use std::collections::HashMap;
use std::sync::Arc;

use http::StatusCode;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use remote::Session;
pub use remote::{Remote, Url};
use serde_json::{Value, json};
use tokio::io::BufReader;
use tokio::task::{AbortHandle, JoinSet};

use super::bounds::MAX_MESSAGE_BYTES;
use super::output::Output;
use super::stdio::{Line, next_line};
use crate::wire::{Code, Context, Result};

struct Bridge {
    remote: Remote,
    session: Mutex<Session>,
    /// The client's `initialize`, with which a session is made anew when the server has restarted.
    greeting: tokio::sync::Mutex<Option<Value>>,
    output: Arc<Output>,
}

/// Returns when standard input ends, which cancels every call.
pub async fn run(remote: Remote) -> Result<()> {
    let (input, stdout) = rmcp::transport::io::stdio_pipes();
    let output = Arc::new(Output::new(stdout));
    let bridge = Arc::new(Bridge {
        remote,
        session: Mutex::default(),
        greeting: None.into(),
        output,
    });
    let read = async {
        let mut input = BufReader::new(input);
        let mut tasks = JoinSet::new();
        let mut calls = HashMap::<String, AbortHandle>::new();
        while let Some(line) = next_line::<Value>(&mut input).await? {
            let message = match line {
                Line::Message(message) => message,
                Line::Refusal(refusal) => {
                    bridge.send(json!(refusal)).await;
                    continue;
                }
            };
            while tasks.try_join_next().is_some() {}
            calls.retain(|_, call| !call.is_finished());
            match (message["method"].as_str(), message.get("id")) {
                // In either protocol era, the server takes a closed connection for a cancel.
                (Some("notifications/cancelled"), _) => calls
                    .remove(&message["params"]["requestId"].to_string())
                    .iter()
                    .for_each(AbortHandle::abort),
                // What follows needs the session.
                (Some("initialize" | "notifications/initialized"), _) => {
                    Arc::clone(&bridge).pass(message).await
                }
                (Some(_), Some(id)) => {
                    bridge.output.admit(id.clone()).await;
                    drop(calls.insert(
                        id.to_string(),
                        tasks.spawn(Arc::clone(&bridge).pass(message)),
                    ))
                }
                _ => drop(tasks.spawn(Arc::clone(&bridge).pass(message))),
            }
        }
        std::io::Result::Ok(())
    };
    let outcome = bridge.output.broken.run_until_cancelled(read).await;
    outcome
        .unwrap_or_else(|| Err(std::io::ErrorKind::BrokenPipe.into()))
        .cannot("talk to the client")
}

impl Bridge {
    async fn send(&self, message: Value) {
        let answers = message
            .get("id")
            .filter(|_| message.get("method").is_none())
            .cloned();
        let output = Arc::clone(&self.output);
        // In a task of its own, since a call that is cancelled must not leave half a line.
        let _ =
            tokio::spawn(async move { output.write(message.to_string().into(), answers).await })
                .await;
    }

    /// A request always gets an answer.
    async fn pass(self: Arc<Self>, message: Value) {
        let Err(error) = self.exchange(&message).await else {
            return;
        };
        tracing::warn!("{error}");
        if let (Some(_), Some(id)) = (message.get("method"), message.get("id")) {
            let error = json!({ "code": -32603, "message": error.message });
            self.send(json!({ "jsonrpc": "2.0", "id": id, "error": error }))
                .await;
        }
    }

    async fn exchange(&self, message: &Value) -> Result<()> {
        let is_greeting = message["method"] == "initialize";
        let session = if is_greeting {
            Session::default()
        } else {
            self.session.lock().clone()
        };
        let mut reply = self.remote.post(message, &session).await?;
        // The server has not acted on it, so it is safe to send again.
        if reply.response.status() == StatusCode::NOT_FOUND && session.id.is_some() {
            reply = self
                .remote
                .post(message, &self.renew(&session).await?)
                .await?;
        }
        if is_greeting {
            *self.greeting.lock().await = Some(message.clone());
            *self.session.lock() = Session {
                id: reply.session_id(),
                version: None,
            };
        }

        let status = reply.response.status();
        let is_events = reply.is_events();
        let mut pending = Vec::new();
        let mut is_answered = message.get("method").is_none() || message.get("id").is_none();
        let mut deliver = async |bytes: &[u8]| {
            let Some(incoming) = serde_json::from_slice::<Value>(bytes)
                .ok()
                .filter(|it| it["jsonrpc"] == "2.0")
            else {
                return;
            };
            is_answered |= incoming.get("method").is_none() && incoming["id"] == message["id"];
            if let (true, Some(version)) =
                (is_greeting, incoming["result"]["protocolVersion"].as_str())
            {
                self.session.lock().version = Some(version.to_owned());
            }
            self.send(incoming).await;
        };
        while let Some(Ok(frame)) = reply.response.body_mut().frame().await {
            pending.extend_from_slice(frame.data_ref().map_or(&[][..], |data| data));
            while let Some(end) = memchr::memchr(b'\n', &pending).filter(|_| is_events) {
                deliver(pending[..end].strip_prefix(b"data:").unwrap_or_default()).await;
                pending.drain(..=end);
            }
            if pending.len() > MAX_MESSAGE_BYTES {
                return Err(Code::TooLarge
                    .because("the server's answer is larger than the limit of 16 MiB"));
            }
        }
        deliver(&pending).await;
        match status {
            _ if is_answered && (status.is_success() || message.get("id").is_some()) => Ok(()),
            _ if status.is_success() => Err(Code::Unavailable
                .because("the connection broke before the answer, which cancels the call")),
            _ => Err(self.remote.refusal(status, &pending)),
        }
    }

    async fn renew(&self, lost: &Session) -> Result<Session> {
        let greeting = self.greeting.lock().await;
        let current = self.session.lock().clone();
        let Some(greeting) = greeting.as_ref().filter(|_| current.id == lost.id) else {
            return Ok(current);
        };
        let mut reply = self.remote.post(greeting, &Session::default()).await?;
        let session = Session {
            id: reply.session_id(),
            version: current.version,
        };
        while let Some(Ok(_)) = reply.response.body_mut().frame().await {}
        self.remote
            .post(
                &json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }),
                &session,
            )
            .await?;
        *self.session.lock() = session.clone();
        Ok(session)
    }
}
