//! Counting the tokens in an API's reply.

use super::{SEPARATOR, spell};
use crate::net::Usage;

const WORDS: &[&str] = &[
    "data: {\"usage\":{\"input_tokens\":3,\"output_tokens\":7}}\n",
    "data: {\"usageMetadata\":{\"totalTokenCount\":18446744073709551615}}\r\n",
    "data: {\"usage\":",
    "{\"usage\":{\"prompt_tokens\":",
    "1",
    "}}",
    "[",
    "]",
    "\n",
    " ",
];

/// The count is the same wherever the reply is cut, and no request is free. Returns whether the API
/// had counted.
pub fn token_counts(input: &[u8]) -> bool {
    let pieces = Vec::from_iter(
        input
            .split(|byte| *byte == SEPARATOR)
            .map(|it| spell(it, WORDS)),
    );
    let whole = pieces.concat();
    let count = |pieces: Vec<&[u8]>| {
        let mut usage = Usage::default();
        pieces.into_iter().for_each(|piece| usage.push(piece));
        (usage.finish(0), usage.counted)
    };
    let (tokens, counted) = count(vec![&whole]);
    assert_eq!(count(pieces.iter().map(Vec::as_slice).collect()).0, tokens);
    assert_eq!(count(whole.chunks(3).collect()).0, tokens);
    assert!(tokens.input >= counted.input.max(1) && tokens.output >= counted.output);
    counted.total() > 0
}
