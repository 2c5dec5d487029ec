//! The limits on one message, which hold before it is parsed.

use crate::wire::{Code, Result};

pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// Once parsed, a value of two bytes takes hundreds.
const MAX_VALUES: usize = 100_000;

pub fn check(message: &[u8]) -> Result<()> {
    if message.len() > MAX_MESSAGE_BYTES {
        return Err(Code::TooLarge.because("the message is larger than the limit of 16 MiB"));
    }
    if count_values(message) > MAX_VALUES {
        return Err(
            Code::TooLarge.because("the message has more than the limit of 100,000 JSON values")
        );
    }
    Ok(())
}

/// Each value but the outermost follows a comma or an opening bracket.
fn count_values(json: &[u8]) -> usize {
    let mut bytes = json.iter();
    let mut in_string = false;
    let mut count = 0;
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => in_string = !in_string,
            b',' | b'[' | b'{' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_a_string_holds_is_not_counted() {
        assert_eq!(
            super::count_values(br#"{"a,[": [1, "\",{\\", 3], "b": 4}"#),
            5
        );
    }
}
