//! Reads from an API's reply how many tokens it has taken, in the formats of Anthropic, OpenAI and
//! Google, streamed or whole.

use serde_json::Value;

use crate::net::traffic::Tokens;

/// For what the API does not count.
const BYTES_A_TOKEN: u64 = 4;
/// So much may follow the last count in a stream, to say that it is over.
const TRAILER_BYTES: u64 = 256;
/// A longer event or reply is only estimated.
const MAX_HELD_BYTES: usize = 8 << 20;
const PLACES: [&str; 5] = [
    "/usage",
    "/message/usage",
    "/response/usage",
    "/usageMetadata",
    "/response/usageMetadata",
];
/// Anthropic's `input_tokens` leave out the cache. OpenAI's cache is among the input.
const INPUT: [&str; 5] = [
    "input_tokens",
    "cache_creation_input_tokens",
    "cache_read_input_tokens",
    "prompt_tokens",
    "promptTokenCount",
];
const OUTPUT: [&str; 3] = ["output_tokens", "completion_tokens", "candidatesTokenCount"];
/// Only these have the reasoning, with some APIs.
const TOTAL: [&str; 2] = ["total_tokens", "totalTokenCount"];

/// For one reply.
#[derive(Default)]
pub struct Usage {
    /// Each count in a stream stands for all of the reply so far.
    pub counted: Tokens,
    /// Whether it is one JSON value, and not lines of events. Its first byte tells.
    is_whole: Option<bool>,
    held: Vec<u8>,
    /// The bytes since the last count.
    uncounted: u64,
}

impl Usage {
    pub fn push(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            let first = piece.trim_ascii_start().first();
            self.is_whole = self.is_whole.or(first.map(|byte| b"{[".contains(byte)));
            self.uncounted += piece.len() as u64;
            if self.held.len() < MAX_HELD_BYTES {
                self.held.extend_from_slice(piece);
            }
            if piece.ends_with(b"\n") && self.is_whole != Some(true) {
                self.read_held();
            }
        }
    }

    /// What the API has not counted by the end of its reply is estimated from the sizes.
    pub fn finish(&mut self, request_bytes: u64) -> Tokens {
        self.read_held();
        let Tokens { input, output } = self.counted;
        let is_complete = output > 0 && self.uncounted <= TRAILER_BYTES;
        Tokens {
            input: match input {
                0 => request_bytes.div_ceil(BYTES_A_TOKEN).max(1),
                counted => counted,
            },
            output: match is_complete {
                true => output,
                false => output.saturating_add(self.uncounted / BYTES_A_TOKEN),
            },
        }
    }

    fn read_held(&mut self) {
        let held = std::mem::take(&mut self.held);
        if memchr::memmem::find(&held, b"\"usage").is_none() {
            return;
        }
        let json = held.strip_prefix(b"data:").unwrap_or(&held);
        let events = match serde_json::from_slice(json) {
            Ok(Value::Array(events)) => events,
            other => Vec::from_iter(other.ok()),
        };
        let counts = events
            .iter()
            .flat_map(|event| PLACES.map(|place| event.pointer(place)))
            .flatten()
            .map(tokens_in);
        for new in counts.filter(|new| new.total() > 0) {
            self.counted.input = self.counted.input.max(new.input);
            self.counted.output = self.counted.output.max(new.output);
            self.uncounted = 0;
        }
    }
}

fn tokens_in(usage: &Value) -> Tokens {
    let sum = |names: &[&str]| {
        let numbers = names.iter().filter_map(|name| usage[name].as_u64());
        numbers.fold(0, u64::saturating_add)
    };
    let input = sum(&INPUT);
    Tokens {
        input,
        output: sum(&OUTPUT).max(sum(&TOTAL).saturating_sub(input)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The request has 400 bytes.
    fn tokens(reply: &str) -> (u64, u64) {
        let mut usage = Usage::default();
        reply.as_bytes().chunks(7).for_each(|it| usage.push(it));
        let Tokens { input, output } = usage.finish(400);
        (input, output)
    }

    const START: &str = "event: message_start\r\ndata: {\"message\":{\"usage\":{\"input_tokens\":10,\
        \"cache_read_input_tokens\":15,\"cache_creation_input_tokens\":5,\"output_tokens\":1}}}\r\n\r\n";

    #[test]
    fn every_format_is_read_streamed_or_whole() {
        for reply in [
            &format!("{START}data: {{\"usage\":{{\"output_tokens\":7}}}}\n\ndata: {{}}\n\n"),
            "       \ndata: {\"usage\":{\"input_tokens\":30,\"output_tokens\":7}}\n",
            "\n{\n \"usage\": {\"input_tokens\": 30,\n \"output_tokens\": 7}\n}",
            "data:{\"response\":{\"usage\":null}}\n\ndata:{\"response\":{\"usage\":{\"input_tokens\":30,\
             \"input_tokens_details\":{\"cached_tokens\":20},\"output_tokens\":7,\"total_tokens\":37}}}",
            ": wait\n\ndata: {\"usage\":{\"prompt_tokens\":30,\"completion_tokens\":2,\"total_tokens\":37}}\n\ndata: [DONE]\n\n",
            "data: {\"usageMetadata\":{\"promptTokenCount\":30,\"candidatesTokenCount\":1}}\n\n\
             data: {\"usageMetadata\":{\"promptTokenCount\":30,\"candidatesTokenCount\":3,\"totalTokenCount\":37}}\n\n",
            "[{\"usageMetadata\":{\"promptTokenCount\":30}},\n{\"usageMetadata\":{\"candidatesTokenCount\":7}}]",
        ] {
            assert_eq!(tokens(reply), (30, 7), "{reply}");
        }
    }

    #[test]
    fn what_is_cut_off_or_has_no_count_is_estimated() {
        let text = format!("data: {}\n", "x".repeat(991));
        assert_eq!(tokens(&format!("{START}{text}")), (30, 251));
        assert_eq!(tokens(&text), (100, 249));
        assert_eq!(tokens(""), (100, 0));
        let said =
            r#"{"text": "{\"usage\": {\"input_tokens\": 1}}", "usage": {"input_tokens": 0}}"#;
        assert_eq!(tokens(said), (100, 19));
    }
}
