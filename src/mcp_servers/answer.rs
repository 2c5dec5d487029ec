//! What a server gives back for one HTTP request of the agent's.

use futures_util::stream::BoxStream;
use http::{HeaderMap, StatusCode};
use serde_json::{Value, json};

pub const MAX_MESSAGE_BYTES: usize = 32 << 20;
const INTERNAL_ERROR: i32 = -32603;

pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub content: Content,
}

pub enum Content {
    Nothing,
    Message(Value),
    /// For a request, the last of them is the response.
    Messages(BoxStream<'static, Value>),
}

impl Answer {
    pub fn new(status: StatusCode, content: Content) -> Self {
        Self {
            status,
            headers: HeaderMap::new(),
            content,
        }
    }
}

pub fn is_request(message: &Value) -> bool {
    message["method"].is_string() && !message["id"].is_null()
}

/// The response to the request `id`, where the server has given none.
pub fn failure(id: &Value, cause: &str) -> Value {
    let error = json!({ "code": INTERNAL_ERROR, "message": format!("cordon: {cause}") });
    json!({ "jsonrpc": "2.0", "id": id, "error": error })
}
