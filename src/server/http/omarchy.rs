//! What omarchy-mcp's own clients send and expect, where that is not MCP.

use axum::response::{IntoResponse, Response};
use cordon_policy::config::{Host, Target};
use http::header::{ACCEPT, CONTENT_TYPE, HOST, ORIGIN, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, StatusCode};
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

/// They often know the machine by an address that its certificate lacks. No web page can send such
/// a request: rebinding needs a name of its own, and a browser would add `Origin`.
pub fn is_to_an_address(headers: &HeaderMap) -> bool {
    let target = headers
        .get(HOST)
        .and_then(|host| Target::parse(host.to_str().ok()?, 443).ok());
    let is_address =
        |host: Host| matches!(host, Host::Address(_)) || host.to_string() == "localhost";
    target.is_some_and(|target| is_address(target.host)) && !headers.contains_key(ORIGIN)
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
        *body = message.to_string().into();
    }
}
