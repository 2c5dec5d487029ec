//! A server at a URL. The agent's own headers and credentials don't reach it, and its don't reach the agent.

use std::sync::Arc;

use cordon_policy::config::Origin;
use cordon_policy::planner::PlanContext;
use futures_util::StreamExt;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::request::Parts;
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use parking_lot::Mutex;
use serde_json::Value;
use sse_stream::SseStream;

use super::answer::{Answer, Content, MAX_MESSAGE_BYTES};
use crate::net::{Endpoint, body};

pub struct Remote {
    endpoint: Endpoint,
    path: PathAndQuery,
    profile: String,
    /// The first.
    trouble: Mutex<Option<String>>,
}

impl Remote {
    pub fn new(context: PlanContext, origin: Origin, path: PathAndQuery) -> Self {
        Self {
            profile: context.profile.name.clone(),
            endpoint: Endpoint::new(&Arc::new(context), origin),
            path,
            trouble: Mutex::default(),
        }
    }

    pub fn trouble(&self) -> Vec<String> {
        Vec::from_iter(self.trouble.lock().clone())
    }

    pub async fn exchange(&self, head: Parts, message: Value) -> Result<Answer, String> {
        let answer = self.send(head, &message).await;
        answer.inspect_err(|cause| {
            // Without a stream or a goodbye, a conversation still works.
            if !message.is_null() {
                self.trouble.lock().get_or_insert_with(|| cause.clone());
            }
        })
    }

    async fn send(&self, head: Parts, message: &Value) -> Result<Answer, String> {
        let text = if message.is_null() {
            String::new()
        } else {
            message.to_string()
        };
        let mut request = Request::new(body(text));
        (*request.method_mut(), *request.uri_mut()) = (head.method, self.path.clone().into());
        let headers = request.headers_mut();
        *headers = of_protocol(&head.headers);
        headers.insert(
            ACCEPT,
            HeaderValue::from_static("application/json, text/event-stream"),
        );
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));

        let (reply, content) = self.endpoint.send(request).await?.into_parts();
        let status = reply.status;
        // The agent would look for a login of its own.
        if [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&status) {
            return Err(format!(
                "it refused the request (HTTP {}); the operator can set its secret under [credentials] in the profile {}",
                status.as_u16(),
                self.profile
            ));
        }
        if status.is_redirection()
            || status.is_server_error()
            || (status == StatusCode::NOT_FOUND && message["method"] == "initialize")
        {
            return Err(format!(
                "it answered HTTP {status}; the operator can check its `url`"
            ));
        }
        let kind = reply
            .headers
            .get(CONTENT_TYPE)
            .map_or(&[][..], HeaderValue::as_bytes);
        let content = Limited::new(content, MAX_MESSAGE_BYTES);
        let content = if kind.starts_with(b"text/event-stream") {
            let events = SseStream::new(content.map_err(std::io::Error::other));
            let events = events.take_while(|event| std::future::ready(event.is_ok()));
            let messages =
                events.filter_map(|event| async { serde_json::from_str(&event.ok()?.data?).ok() });
            Content::Messages(messages.boxed())
        } else {
            let text = content
                .collect()
                .await
                .map_err(|error| format!("its answer broke off: {error}"))?;
            serde_json::from_slice(&text.to_bytes()).map_or(Content::Nothing, Content::Message)
        };
        Ok(Answer {
            status,
            headers: of_protocol(&reply.headers),
            content,
        })
    }
}

fn of_protocol(headers: &HeaderMap) -> HeaderMap {
    let own = headers
        .iter()
        .filter(|(name, _)| name.as_str().starts_with("mcp-"));
    own.map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}
