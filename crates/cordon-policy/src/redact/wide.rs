//! Secrets in UTF-16, where a NUL stands between any two ASCII characters.
//!
//! Output and pages have no byte-order mark, and may start at an odd byte. Leaving out the NUL at
//! either end makes both byte orders look the same.

use std::ops::Range;

/// No key's prefix is shorter.
const SHORTEST_RUN_BYTES: usize = "s\0k\0-".len();

/// `text` in little-endian and in big-endian order.
pub fn spellings(text: &str) -> [Vec<u8>; 2] {
    [u16::to_le_bytes, u16::to_be_bytes].map(|order| {
        let mut bytes: Vec<_> = text.encode_utf16().flat_map(order).collect();
        bytes.pop_if(|last| *last == 0);
        bytes.split_off(usize::from(bytes.starts_with(b"\0")))
    })
}

/// Each stretch of `bytes` that goes character, NUL, character, from its first to its last.
pub fn runs(bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let mut position = 0;
    let all = std::iter::from_fn(move || {
        let start = position + memchr::memchr(0, bytes.get(position + 1..)?)?;
        if bytes[start] == 0 {
            position = start + bytes[start..].iter().position(|byte| *byte != 0)?;
            return Some(0..0);
        }
        let pairs = bytes[start + 1..].chunks_exact(2);
        let more = pairs
            .take_while(|pair| matches!(pair, [0, 1..=u8::MAX]))
            .count();
        position = start + 1 + 2 * more;
        Some(start..position)
    });
    all.filter(|run| run.len() >= SHORTEST_RUN_BYTES)
}
