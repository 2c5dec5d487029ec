//! Lets all of an agent's HTTP sessions share one server on standard streams, which knows only one.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::answer::failure;

/// How many messages can wait for the agent on one stream.
const BACKLOG: usize = 64;

#[derive(Default)]
pub struct Requests {
    /// By the ids that the server knows them by.
    open: BTreeMap<u64, Open>,
    last_id: u64,
    /// For what the server says by itself.
    listener: Option<mpsc::Sender<Value>>,
    /// The result of `initialize`, which a server answers once.
    greeting: Option<Value>,
    is_initialized: bool,
    /// Whether it has been asked, and has not said a word so far.
    pub is_silent: bool,
}

struct Open {
    /// The agent's.
    id: Value,
    is_greeting: bool,
    stream: mpsc::Sender<Value>,
}

impl Requests {
    pub fn listen(&mut self) -> mpsc::Receiver<Value> {
        let (sender, messages) = mpsc::channel(BACKLOG);
        self.listener = Some(sender);
        messages
    }

    /// The response to `request`, if the server need not see it.
    pub fn known_answer(&self, request: &Value) -> Option<Value> {
        let result = self
            .greeting
            .as_ref()
            .filter(|_| request["method"] == "initialize")?;
        Some(json!({ "jsonrpc": "2.0", "id": request["id"], "result": result }))
    }

    /// Gives `request` an id of its own. Returns what the server says to it.
    pub fn open(&mut self, request: &mut Value) -> mpsc::Receiver<Value> {
        self.open.retain(|_, open| !open.stream.is_closed());
        self.is_silent |= self.last_id == 0;
        self.last_id += 1;
        let (stream, messages) = mpsc::channel(BACKLOG);
        let open = Open {
            id: std::mem::replace(&mut request["id"], self.last_id.into()),
            is_greeting: request["method"] == "initialize",
            stream,
        };
        self.open.insert(self.last_id, open);
        messages
    }

    /// For a notification or a response of the agent's. Returns whether the server is to get it.
    pub fn adapt(&mut self, message: &mut Value) -> bool {
        match message["method"].as_str() {
            Some("notifications/initialized") => !std::mem::replace(&mut self.is_initialized, true),
            Some("notifications/cancelled") => {
                let mut open = self.open.iter();
                let own = open
                    .rfind(|(_, it)| it.id == message["params"]["requestId"])
                    .map(|(id, _)| *id);
                // Its stream ends, since no response will come.
                own.inspect(|id| drop(self.open.remove(id)))
                    .map(|id| message["params"]["requestId"] = id.into())
                    .is_some()
            }
            _ => true,
        }
    }

    /// Where a message of the server's goes. A response gets the agent's id back.
    pub fn route(&mut self, message: &mut Value) -> Option<mpsc::Sender<Value>> {
        self.is_silent = false;
        if message["method"].is_string() {
            let newest = self.open.values().rev().map(|open| &open.stream);
            return newest
                .chain(&self.listener)
                .find(|it| !it.is_closed())
                .cloned();
        }
        let open = self.open.remove(&message["id"].as_u64()?)?;
        message["id"] = open.id;
        if open.is_greeting {
            self.greeting = message.get("result").cloned();
        }
        Some(open.stream)
    }

    /// For a server that has ended.
    pub fn fail_all(&mut self, cause: &str) {
        self.listener = None;
        for open in std::mem::take(&mut self.open).into_values() {
            let _ = open.stream.try_send(failure(&open.id, cause));
        }
    }
}
