//! Takes terminal escape sequences out of a stream, and leaves every other byte alone.
//!
//! This comes before redaction: a colour code in the middle of a secret would hide it.

use std::borrow::Cow;

use anstyle_parse::state::{State, state_change};

const ESCAPE: u8 = 0x1b;

pub struct AnsiStripper {
    state: State,
    /// Whether the text is drawn on a screen, and not written line by line.
    pub has_moved_cursor: bool,
}

impl Default for AnsiStripper {
    fn default() -> Self {
        Self {
            state: State::Ground,
            has_moved_cursor: false,
        }
    }
}

impl AnsiStripper {
    pub fn push<'a>(&mut self, chunk: &'a [u8]) -> Cow<'a, [u8]> {
        // The first search asks the CPU for its features, which is slow in a VM.
        if chunk.is_empty()
            || (self.state == State::Ground && memchr::memchr(ESCAPE, chunk).is_none())
        {
            return chunk.into();
        }
        let mut plain = Vec::with_capacity(chunk.len());
        for &byte in chunk {
            // A sequence that is never finished must not swallow the rest of the output.
            if byte == b'\n' {
                self.state = State::Ground;
            }
            if self.state == State::Ground && byte != ESCAPE {
                plain.push(byte);
            } else if byte.is_ascii() {
                let is_in_sequence = matches!(self.state, State::CsiEntry | State::CsiParam);
                self.has_moved_cursor |= is_in_sequence && b"Hfd".contains(&byte);
                self.state = match state_change(self.state, byte).0 {
                    State::Anywhere => self.state,
                    next => next,
                };
            }
        }
        plain.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequences_go_even_when_split_and_other_bytes_stay() {
        let input = b"\x1b[1;31mred\x1b[0m\0\xff\t\x1b]0;title\x07\xc3\xa9\x1b]8;;x\x1b\\link\x1b]never ends\nnext";
        for size in 1..input.len() {
            let mut stripper = AnsiStripper::default();
            let output: Vec<u8> = input
                .chunks(size)
                .flat_map(|chunk| stripper.push(chunk).into_owned())
                .collect();
            assert_eq!(output, b"red\0\xff\t\xc3\xa9link\nnext");
        }
    }
}
