//! Carries a stdio client's messages to a remote server, and the answers back.

mod remote;

use std::collections::HashMap;
use std::sync::Arc;

use http::StatusCode;
use tokio::sync::Notify;

use parking_lot::Mutex;
use remote::Session;
pub use remote::{Remote, Url};
use serde_json::{Value, json};
use tokio::io::BufReader;
use tokio::task::{AbortHandle, JoinSet};

use super::output::Output;
use super::stdio::{Line, next_line};
use crate::api::{Code, Context, Result};

struct Bridge {
    remote: Remote,
    session: Mutex<Session>,
    /// The client's `initialize`, with which a session is made anew when the server has restarted.
    greeting: tokio::sync::Mutex<Option<Value>>,
    /// Hears of each session that is ready.
    session_began: Notify,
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
        session_began: Notify::new(),
        output,
    });
    let read = async {
        let mut input = BufReader::new(input);
        let mut tasks = JoinSet::new();
        tasks.spawn(Arc::clone(&bridge).pass_notifications());
        let mut calls = HashMap::<String, AbortHandle>::new();
        while let Some(line) = next_line::<Value>(&mut input).await? {
            let message = match line {
                Line::Message(message) => message,
                Line::Refusal(refusal) => {
                    bridge.output.write(refusal, None).await?;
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
                (Some("initialize"), _) => Arc::clone(&bridge).pass(message).await,
                (Some("notifications/initialized"), _) => {
                    Arc::clone(&bridge).pass(message).await;
                    bridge.session_began.notify_one();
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

    /// Such as that the tools have changed.
    async fn pass_notifications(self: Arc<Self>) {
        loop {
            self.session_began.notified().await;
            let session = self.session.lock().clone();
            if let Ok(mut reply) = self.remote.listen(&session).await {
                while let Ok(Some(message)) = reply.next_message().await {
                    self.send(message).await;
                }
            }
        }
    }

    /// A request always gets an answer.
    async fn pass(self: Arc<Self>, message: Value) {
        let Err(error) = self.exchange(&message).await else {
            return;
        };
        tracing::warn!("{error}");
        if let Some(id) = request_id(&message) {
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

        let mut is_answered = request_id(message).is_none();
        while let Some(incoming) = reply.next_message().await? {
            is_answered |= incoming.get("method").is_none() && incoming["id"] == message["id"];
            if let (true, Some(version)) =
                (is_greeting, incoming["result"]["protocolVersion"].as_str())
            {
                self.session.lock().version = Some(version.to_owned());
            }
            self.send(incoming).await;
        }
        match status {
            _ if is_answered && (status.is_success() || message.get("id").is_some()) => Ok(()),
            _ if status.is_success() => Err(Code::Unavailable
                .because("the connection broke before the answer, which cancels the call")),
            _ => Err(self.remote.refusal(status, &reply.unread)),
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
        while reply.next_message().await?.is_some() {}
        self.remote
            .post(
                &json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }),
                &session,
            )
            .await?;
        *self.session.lock() = session.clone();
        self.session_began.notify_one();
        Ok(session)
    }
}

/// The id that awaits an answer. A client's own answer has an id too, but awaits none.
fn request_id(message: &Value) -> Option<&Value> {
    let has = |name| message.get(name).is_some();
    message
        .get("id")
        .filter(|_| has("method") || !(has("result") || has("error")))
}
