//! Agents that are talked with while they work, in JSON lines on their standard input and output.
//!
//! Each protocol is one function that gives the task, follows it, and passes on callers' messages.
//! It returns when the agent has acted on all that it was sent. Input then ends, so a message that
//! comes too late is refused.

mod acp;
mod claude;
mod codex;
mod retries;

use std::collections::VecDeque;
use std::path::PathBuf;

use cordon_policy::config::Steering;
use serde::Serialize;
use serde_json::{Value, json};

pub use claude::STATE_EVENTS;

use super::slash_commands::SlashCommands;
use super::transcript::{EXIT_TIMEOUT, Findings, Lines, Transcript};
use crate::api::Code;
use crate::api::json::parse_lossy;
use crate::jobs::{Arrival, Delivery, Streams};

const METHOD_NOT_FOUND: i32 = -32601;

pub struct Dialogue {
    /// Without one, it is the Agent Client Protocol and takes no messages.
    pub steering: Option<Steering>,
    pub prompt: String,
    pub(super) commands: SlashCommands,
    pub cwd: PathBuf,
    /// These two are absent if the agent's arguments have them.
    pub model: Option<String>,
    pub session: Option<String>,
    /// It is to go on with a session whose id only the agent knows.
    pub resumes_latest: bool,
    /// The name and address of each MCP server that the protocol is to pass on.
    pub servers: Vec<(String, String)>,
}

/// The agent, as a protocol sees it.
struct Peer<'a, 'b> {
    streams: &'a mut Streams<'b>,
    transcript: &'a mut Transcript,
    lines: Lines,
    unread: VecDeque<Value>,
    last_id: u64,
}

enum Heard {
    Agent(Value),
    /// Its caller has been told that the agent gets it.
    Caller(String),
}

/// Why a dialogue is over early.
enum Break {
    Gone,
    Refused(String),
}

impl Dialogue {
    pub(super) async fn hold(self, streams: &mut Streams<'_>, transcript: &mut Transcript) {
        let mut peer = Peer {
            streams,
            transcript,
            lines: Lines::default(),
            unread: VecDeque::new(),
            last_id: 0,
        };
        let outcome = match self.steering {
            Some(Steering::Claude) => claude::talk(&mut peer, self).await,
            Some(Steering::Codex) => codex::talk(&mut peer, self).await,
            _ => acp::talk(&mut peer, self).await,
        };
        match outcome {
            Ok(()) => peer.findings().complete = true,
            Err(Break::Refused(cause)) => peer.findings().fail(cause),
            Err(Break::Gone) => {}
        }
        peer.streams.end_input();
        let exit = async { while peer.hear(false).await.is_ok() {} };
        if tokio::time::timeout(EXIT_TIMEOUT, exit).await.is_err() {
            peer.dismiss();
        }
    }
}

impl Peer<'_, '_> {
    fn findings(&mut self) -> &mut Findings {
        &mut self.transcript.findings
    }

    fn dismiss(&mut self) {
        self.transcript.dismiss(self.streams);
    }

    fn send(&mut self, message: &Value) {
        self.streams.send(format!("{message}\n").as_bytes());
    }

    /// Safe to cancel.
    async fn hear(&mut self, takes_messages: bool) -> Result<Heard, Break> {
        loop {
            if let Some(message) = self.unread.pop_front() {
                return Ok(Heard::Agent(message));
            }
            self.transcript.tell(self.streams);
            match self.streams.next(takes_messages).await.ok_or(Break::Gone)? {
                // Redaction could hold the end of a line back, and the agent would wait for ever.
                Arrival::Output { raw, .. } => {
                    let lines = self.lines.push(&raw);
                    let messages = lines.iter().flat_map(|line| parse_lossy(line.as_bytes()));
                    self.unread.extend(messages.filter(Value::is_object));
                }
                Arrival::Input(Delivery { input, verdict, .. })
                    if input.text.trim().is_empty() || input.eof || !input.keys.is_empty() =>
                {
                    let error = Code::InvalidArgument
                        .because("an agent takes a message in `text`, and no `eof`");
                    let _ = verdict.send(Err(error));
                }
                Arrival::Input(Delivery { input, verdict, .. }) => {
                    if verdict.send(Ok(())).is_ok() {
                        self.findings().messages += 1;
                        return Ok(Heard::Caller(input.text));
                    }
                }
            }
        }
    }

    /// Sends a JSON-RPC request, and returns its id.
    fn request(&mut self, method: &str, params: impl Serialize) -> u64 {
        self.last_id += 1;
        self.send(
            &json!({ "jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params }),
        );
        self.last_id
    }

    /// Waits for the answer too. Notifications that come before it are passed over.
    async fn call(&mut self, method: &str, params: impl Serialize) -> Result<Value, Break> {
        self.call_noting(method, params, |_| ()).await
    }

    /// Shows `note` what comes before the answer.
    async fn call_noting(
        &mut self,
        method: &str,
        params: impl Serialize,
        mut note: impl FnMut(&Value),
    ) -> Result<Value, Break> {
        let id = self.request(method, params);
        loop {
            if let Heard::Agent(message) = self.hear(false).await? {
                if answered(&message) == Some(id) {
                    return result_of(message);
                }
                note(&message);
                self.decline(&message);
            }
        }
    }

    /// Answers a request of the agent's. The broker does no file or terminal work for it.
    fn decline(&mut self, message: &Value) {
        if let (Some(id), Some(_)) = (message.get("id"), message.get("method")) {
            let error =
                json!({ "code": METHOD_NOT_FOUND, "message": "this client does not offer that" });
            self.send(&json!({ "jsonrpc": "2.0", "id": id, "error": error }));
        }
    }
}

/// The id of the request that `message` answers.
fn answered(message: &Value) -> Option<u64> {
    message["id"]
        .as_u64()
        .filter(|_| message.get("method").is_none())
}

fn result_of(mut answer: Value) -> Result<Value, Break> {
    let error = &answer["error"];
    if error.is_null() {
        return Ok(answer["result"].take());
    }
    let message = error["message"].as_str().unwrap_or("the agent has refused");
    Err(Break::Refused(match &error["data"] {
        Value::Null => message.to_owned(),
        Value::String(detail) => format!("{message}: {detail}"),
        detail => format!("{message}: {detail}"),
    }))
}
