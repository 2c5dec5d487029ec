//! What omarchy-mcp's own clients send and expect, where that is not MCP.

use axum::response::{IntoResponse, Response};
use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use serde_json::{Value, json};

const VERSION: &str = "mcp-protocol-version";

pub fn unauthorized(has_token: bool) -> Response {
    let body = json!({ "error": if has_token { "Unauthorized: invalid token" } else { "Unauthorized: missing Bearer token" } });
    (
        StatusCode::UNAUTHORIZED,
        [
            (CONTENT_TYPE, "application/json"),
            (WWW_AUTHENTICATE, "Bearer"),
        ],
        body.to_string(),
    )
        .into_response()
}

/// They accept `*/*`, and ask for a session under 2026-07-28, which has none.
pub fn conform(head: &mut Parts, body: &mut Vec<u8>) {
    head.headers.insert(
        ACCEPT,
        HeaderValue::from_static("application/json, text/event-stream"),
    );
    if head.headers.contains_key("mcp-session-id") {
        head.headers.remove(VERSION);
    } else if let Ok(mut message) = serde_json::from_slice::<Value>(body)
        && message["method"] == "initialize"
        && message["params"]["protocolVersion"].as_str() >= Some("2026")
    {
        message["params"]["protocolVersion"] = "2025-11-25".into();
        head.headers.remove(VERSION);
        head.headers.remove(CONTENT_LENGTH);
        *body = message.to_string().into();
    }
}
