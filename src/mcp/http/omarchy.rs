//! What omarchy-mcp's own clients send and expect, where that is not MCP.

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{HeaderValue, Method, StatusCode};
use serde_json::{Value, json};

use crate::mcp::MAX_MESSAGE_BYTES;

const VERSION: &str = "mcp-protocol-version";

pub fn unauthorized(has_token: bool) -> Response {
    let body = json!({ "error": if has_token { "Unauthorized: invalid token" } else { "Unauthorized: missing Bearer token" } });
    (StatusCode::UNAUTHORIZED, [(CONTENT_TYPE, "application/json"), (WWW_AUTHENTICATE, "Bearer")], body.to_string())
        .into_response()
}

/// They accept `*/*`, and ask for a session under 2026-07-28, which has none.
pub async fn conform(request: Request) -> Request {
    let (mut head, mut body) = request.into_parts();
    head.headers.insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
    if head.headers.contains_key("mcp-session-id") {
        head.headers.remove(VERSION);
    } else if head.method == Method::POST {
        let bytes = to_bytes(body, MAX_MESSAGE_BYTES).await.unwrap_or_default();
        let is_modern = |message: &Value| message["params"]["protocolVersion"].as_str() >= Some("2026");
        body = match serde_json::from_slice::<Value>(&bytes) {
            Ok(mut message) if message["method"] == "initialize" && is_modern(&message) => {
                message["params"]["protocolVersion"] = "2025-11-25".into();
                head.headers.remove(VERSION);
                head.headers.remove(CONTENT_LENGTH);
                Body::from(message.to_string())
            }
            _ => Body::from(bytes),
        };
    }
    Request::from_parts(head, body)
}
