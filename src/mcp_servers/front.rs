//! One server as its agent sees it: MCP over HTTP. Each call is audited, and each answer redacted.

use std::sync::Arc;

use cordon_policy::redact::Redactor;
use futures_util::StreamExt;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::Frame;
use serde_json::{Value, json};

use super::answer::{Answer, Content, MAX_MESSAGE_BYTES, failure, is_request};
use super::command::Command;
use super::remote::Remote;
use crate::api::{AuditDetail, Redacted};
use crate::broker::{Call, Trail};
use crate::net::{Body, Reply, body, plain};
use crate::store::AuditId;

/// These, lists and notifications only set the conversation up.
const UNAUDITED: [&str; 4] = ["initialize", "ping", "server/discover", "logging/setLevel"];

pub struct Front {
    pub name: String,
    pub profile: String,
    pub back: Back,
    pub trail: Arc<Trail>,
    pub redactor: Arc<Redactor>,
}

pub enum Back {
    Command(Box<Command>),
    Remote(Box<Remote>),
}

/// The way of one answer to the agent. Dropping it completes the call's record.
struct Passage {
    front: Arc<Front>,
    record: Option<AuditId>,
}

impl Front {
    pub async fn answer(self: Arc<Self>, request: Request<Body>) -> Reply {
        let (head, content) = request.into_parts();
        let mut message = Value::Null;
        if head.method == Method::POST {
            let Ok(text) = Limited::new(content, MAX_MESSAGE_BYTES).collect().await else {
                return plain(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    "a message must be smaller than 32 MiB",
                );
            };
            // What is passed on is written anew, so that the server can read nothing but what is audited.
            match serde_json::from_slice(&text.to_bytes()) {
                Ok(object @ Value::Object(_)) => message = object,
                _ => return plain(StatusCode::BAD_REQUEST, "that is not one JSON-RPC message"),
            }
        } else if ![Method::GET, Method::DELETE].contains(&head.method) {
            return plain(StatusCode::METHOD_NOT_ALLOWED, "MCP has no such request");
        }
        let mut passage = Passage {
            front: Arc::clone(&self),
            record: None,
        };
        if let Some(arguments) = for_record(&message) {
            match self
                .trail
                .open(&format!("mcp.{}", self.name), &arguments)
                .await
            {
                Ok(record) => passage.record = Some(record),
                Err(error) => {
                    return plain(StatusCode::SERVICE_UNAVAILABLE, Call::unaudited(error));
                }
            }
        }
        let id = is_request(&message).then(|| message["id"].clone());
        let answer = match &self.back {
            Back::Command(command) => command.exchange(&head.method, message).await,
            Back::Remote(remote) => remote.exchange(head, message).await,
        };
        passage.deliver(answer.unwrap_or_else(|cause| match id {
            Some(id) => Answer::new(StatusCode::OK, Content::Message(failure(&id, &cause))),
            None => Answer::new(StatusCode::BAD_GATEWAY, Content::Nothing),
        }))
    }
}

/// `None` if `message` needs no record.
fn for_record(message: &Value) -> Option<Value> {
    let method = message["method"].as_str()?;
    if UNAUDITED.contains(&method)
        || method.ends_with("/list")
        || method.starts_with("notifications/")
    {
        return None;
    }
    let mut fields = json!({ "method": method });
    let parameters = message["params"].as_object().into_iter().flatten();
    for (name, value) in
        parameters.filter(|(name, _)| !["_meta", "method"].contains(&name.as_str()))
    {
        fields[name] = value.clone();
    }
    Some(fields)
}

impl Passage {
    fn deliver(
        mut self,
        Answer {
            status,
            mut headers,
            content,
        }: Answer,
    ) -> Reply {
        let (kind, content) = match content {
            Content::Nothing => ("text/plain", body("")),
            Content::Message(message) => ("application/json", body(self.pass(&message))),
            Content::Messages(messages) => {
                let event = move |message| {
                    Ok(Frame::data(
                        format!("event: message\ndata: {}\n\n", self.pass(&message)).into(),
                    ))
                };
                (
                    "text/event-stream",
                    StreamBody::new(messages.map(event)).boxed_unsync(),
                )
            }
        };
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(kind));
        let mut reply = Response::new(content);
        (*reply.status_mut(), *reply.headers_mut()) = (status, headers);
        reply
    }

    /// Returns the text for the agent.
    fn pass(&mut self, message: &Value) -> String {
        if message["method"].is_null() {
            let has_failed = !message["error"].is_null() || message["result"]["isError"] == true;
            let outcome = if has_failed { "error" } else { "ok" };
            self.complete(outcome, message["error"]["message"].as_str());
        }
        Redacted::of(&self.front.redactor, message).map_or_else(
            |error| failure(&message["id"], &error.message).to_string(),
            |clean| clean.into_json().to_string(),
        )
    }

    fn complete(&mut self, outcome: &str, message: Option<&str>) {
        if let Some(record) = self.record.take() {
            let detail = AuditDetail {
                message: message.map(String::from),
                profile: Some(self.front.profile.clone()),
                ..AuditDetail::with_outcome(outcome)
            };
            drop(self.front.trail.close(record, detail));
        }
    }
}

impl Drop for Passage {
    fn drop(&mut self) {
        self.complete("cancelled", None);
    }
}
