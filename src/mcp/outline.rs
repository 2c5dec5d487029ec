//! What can be told of a message without parsing it: whether it keeps to the limits, and which ids
//! await an answer. So a message that is too large, or is no JSON, can still be refused by its id.

use std::mem::take;

use rmcp::model::ErrorData;
use serde::Serialize;
use serde_json::value::RawValue;

use crate::api::{Code, Result};

pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// Once parsed, a value of two bytes takes hundreds.
const MAX_VALUES: usize = 100_000;
const MAX_MEMBER_BYTES: usize = 1 << 10;
const MAX_IDS: usize = 1000;

#[derive(Default)]
pub struct Outline {
    bytes: usize,
    /// Each value but the outermost follows a comma or an opening bracket.
    values: usize,
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    is_batch: bool,
    /// The beginning of the message's current member, such as `"id": 1`.
    member: Vec<u8>,
    current: Members,
    /// As they were written, since an id need not be one that rmcp can hold.
    ids: Vec<Box<RawValue>>,
}

#[derive(Default)]
struct Members {
    id: Option<Box<RawValue>>,
    has_method: bool,
    has_outcome: bool,
}

#[derive(Serialize)]
struct Refusal<'a> {
    jsonrpc: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a RawValue>,
    error: &'a ErrorData,
}

impl Outline {
    pub fn of(message: &[u8]) -> Self {
        let mut outline = Self::default();
        outline.push(message);
        outline
    }

    /// Takes the next piece of the message.
    pub fn push(&mut self, piece: &[u8]) {
        self.bytes += piece.len();
        for &byte in piece {
            let member_depth = 1 + usize::from(self.is_batch);
            let ends_member =
                !self.in_string && self.depth == member_depth && matches!(byte, b',' | b'}');
            if ends_member {
                self.end_member();
            } else if self.depth >= member_depth && self.member.len() < MAX_MEMBER_BYTES {
                self.member.push(byte);
            }
            if ends_member && byte == b'}' {
                let id = take(&mut self.current).into_request_id();
                self.ids.extend(id.filter(|_| self.ids.len() < MAX_IDS));
            }
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' => self.is_escaped = self.in_string,
                b'"' => self.in_string = !self.in_string,
                _ if self.in_string => {}
                b',' => self.values += 1,
                b'[' | b'{' => {
                    self.is_batch |= self.values == 0 && byte == b'[';
                    self.values += 1;
                    self.depth += 1;
                }
                b']' | b'}' => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
        }
    }

    fn end_member(&mut self) {
        let member = String::from_utf8_lossy(&self.member);
        let (name, value) = member.split_once(':').unwrap_or_default();
        match name.trim() {
            r#""id""# => self.current.id = serde_json::from_str(value).ok(),
            r#""method""# => self.current.has_method = true,
            r#""result""# | r#""error""# => self.current.has_outcome = true,
            _ => {}
        }
        self.member.clear();
    }

    pub fn check_limits(&self) -> Result<()> {
        if self.bytes > MAX_MESSAGE_BYTES {
            return Err(Code::TooLarge.because("the message is larger than the limit of 16 MiB"));
        }
        if self.values > MAX_VALUES {
            return Err(Code::TooLarge
                .because("the message has more than the limit of 100,000 JSON values"));
        }
        Ok(())
    }

    /// The JSON that refuses each request in the message, or the message as such if it has no id.
    pub fn refuse(mut self, error: &ErrorData) -> Vec<u8> {
        // The message may have broken off after its id.
        self.ids.extend(self.current.into_request_id());
        let refusal = |id| Refusal {
            jsonrpc: "2.0",
            id,
            error,
        };
        let refusals = self.ids.iter().map(|id| refusal(Some(&**id)));
        let json = match self.ids.len() {
            0 => serde_json::to_string(&refusal(None)),
            _ if self.is_batch => serde_json::to_string(&Vec::from_iter(refusals)),
            // More than one, if the line break between two requests is missing.
            _ => refusals
                .map(|refusal| serde_json::to_string(&refusal))
                .collect::<Result<Vec<_>, _>>()
                .map(|lines| lines.join("\n")),
        };
        json.unwrap_or_default().into()
    }
}

impl Members {
    /// The id in a client's own answer is the server's, and one of its requests may have the same.
    fn into_request_id(self) -> Option<Box<RawValue>> {
        self.id.filter(|_| self.has_method || !self.has_outcome)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn what_a_string_holds_is_not_counted() {
        let outline = Outline::of(br#"{"a,[": [1, "\",{\\", 3], "b": 4}"#);
        assert_eq!(outline.values, 5);
    }

    proptest! {
        #[test]
        fn the_id_is_the_one_that_a_parser_finds(
            id in r#"[]\[{}",:\\a]{0,9}"#,
            text in r#"([]\[{}",:\\]|"id":){0,9}"#,
            place in 0..3_usize,
            piece_bytes in 1..9_usize,
        ) {
            let mut message = json!({ "method": text, "params": { "id": [text, { "id": 0 }] } });
            message.as_object_mut().unwrap().shift_insert(place, "id".into(), json!(id));
            let mut outline = Outline::default();
            for piece in format!("{message:#}").as_bytes().chunks(piece_bytes) {
                outline.push(piece);
            }
            let refusal = outline.refuse(&ErrorData::invalid_request("no", None));
            prop_assert_eq!(&serde_json::from_slice::<Value>(&refusal)?["id"], &message["id"]);
        }
    }
}
