//! Sees to it that the refusal of a message is a JSON-RPC error with the request's id.

use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use rmcp::model::{ErrorCode, ErrorData};
use serde_json::Value;

use crate::mcp::outline::{MAX_MESSAGE_BYTES, Outline};

pub fn refuse(status: StatusCode, outline: Outline, error: &ErrorData) -> Response {
    let json = outline.refuse(error);
    (status, [(CONTENT_TYPE, "application/json")], json).into_response()
}

/// Clients take any status but 200 for a fault of the connection, and a bad argument is none.
pub fn status_of(error: &ErrorData) -> StatusCode {
    if error.code == ErrorCode::INVALID_PARAMS {
        StatusCode::OK
    } else {
        StatusCode::BAD_REQUEST
    }
}

/// rmcp words some of its refusals as plain text, and gives others no id.
pub async fn with_id(response: Response, outline: Outline) -> Response {
    if response.status().is_success() {
        return response;
    }
    let (mut head, body) = response.into_parts();
    let body = axum::body::to_bytes(body, MAX_MESSAGE_BYTES).await;
    let body = body.unwrap_or_default();
    let mut answer: Value = serde_json::from_slice(&body).unwrap_or_default();
    if answer.get("id").is_some_and(|id| !id.is_null()) {
        return Response::from_parts(head, body.into());
    }
    let error = answer
        .get_mut("error")
        .and_then(|error| serde_json::from_value(error.take()).ok())
        .unwrap_or_else(|| {
            ErrorData::invalid_request(String::from_utf8_lossy(&body).into_owned(), None)
        });
    head.headers.remove(CONTENT_LENGTH);
    head.headers.remove(CONTENT_TYPE);
    (head.headers, refuse(head.status, outline, &error)).into_response()
}
