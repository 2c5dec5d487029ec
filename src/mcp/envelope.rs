//! Reads a client's message as leniently as `tools::arguments` reads what is in it, for every
//! transport. What has one sensible reading is put into the form that rmcp takes.

use rmcp::model::{ErrorData, RequestId};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::outline::Outline;
use crate::api::json::parse_lossy;
use crate::tools::is_word_for_nothing;

/// The parts of a message that must arrive exactly as they were sent.
#[derive(Deserialize)]
struct Exact {
    #[serde(rename = "id")]
    _id: Option<Value>,
    #[serde(rename = "params")]
    _params: Option<ExactParams>,
}

#[derive(Deserialize)]
struct ExactParams {
    #[serde(rename = "arguments")]
    _arguments: Option<Value>,
}

pub fn read(json: &[u8]) -> Result<Value, ErrorData> {
    let invalid = |reason| ErrorData::invalid_request(reason, None);
    let mut message = match parse(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json))? {
        Value::Object(message) => message,
        Value::Array(_) => return Err(invalid("MCP has no batches; send each request by itself")),
        _ => return Err(invalid("a message must be a JSON object")),
    };
    let version = message.entry("jsonrpc").or_insert(Value::Null);
    if version.is_null() || version == "2" || version.as_f64() == Some(2.0) {
        *version = "2.0".into();
    }
    if !message.contains_key("method") {
        return Ok(message.into());
    }
    // rmcp could take a request with any other id for a notification, which gets no answer.
    if let Some(id) = message.get_mut("id") {
        let usable = RequestId::deserialize(&*id);
        *id = json!(usable.map_err(|_| invalid("an id must be a string or an integer"))?);
    }
    if let Some(params) = object_at(&mut message, "params")? {
        params.retain(|_, value| !value.is_null());
        object_at(params, "arguments")?;
        if let Some(meta) = object_at(params, "_meta")? {
            meta.retain(|_, value| !value.is_null());
        }
    }
    Ok(message.into())
}

/// Makes the member `name` an object, or removes it if it means nothing.
fn object_at<'a>(
    parent: &'a mut Map<String, Value>,
    name: &str,
) -> Result<Option<&'a mut Map<String, Value>>, ErrorData> {
    let invalid = |cause: String| {
        ErrorData::invalid_params(format!("`{name}` must be a JSON object{cause}"), None)
    };
    let object = match parent.shift_remove(name).unwrap_or_default() {
        Value::Object(object) => object,
        Value::Null => return Ok(None),
        Value::Array(items) if items.is_empty() => return Ok(None),
        Value::String(text) if is_word_for_nothing(&text) => return Ok(None),
        Value::String(text) => {
            // As a string, it has counted as one value so far.
            let limits = Outline::of(text.as_bytes()).check_limits();
            limits.map_err(|error| ErrorData::invalid_request(error.message, None))?;
            serde_json::from_str(&text).map_err(|error| invalid(format!(": {error}")))?
        }
        _ => return Err(invalid(String::new())),
    };
    Ok(parent.entry(name).or_insert(object.into()).as_object_mut())
}

/// Half a surrogate pair is read as U+FFFD, but not in an argument, which may end up in a user's
/// file.
fn parse(json: &[u8]) -> Result<Value, ErrorData> {
    if let Ok(message) = serde_json::from_slice(json) {
        return Ok(message);
    }
    let mended = parse_lossy(json)
        .map_err(|error| ErrorData::parse_error(format!("this is not JSON: {error}"), None))?;
    let mut reader = serde_json::Deserializer::from_slice(json);
    match serde_path_to_error::deserialize(&mut reader) {
        Ok(Exact { .. }) => Ok(mended),
        Err(error) => Err(ErrorData::invalid_params(
            format!(
                "{} holds half of a UTF-16 surrogate pair, as is left when an emoji is cut in two, \
                 so nothing was done; send the whole character, or leave it out",
                error.path()
            ),
            None,
        )),
    }
}
