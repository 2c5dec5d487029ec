//! JSON as JavaScript writes it. When that cuts a text inside an emoji, it leaves half a surrogate
//! pair, which no Rust string can hold.

use serde_json::Value;

const ESCAPE_BYTES: usize = br"\u0000".len();

/// Reads each half pair as U+FFFD.
pub fn parse_lossy(json: &[u8]) -> serde_json::Result<Value> {
    serde_json::from_slice(json).or_else(|_| serde_json::from_slice(&without_half_pairs(json)))
}

fn without_half_pairs(json: &[u8]) -> Vec<u8> {
    let unit_at = |start: usize| {
        let digits = json
            .get(start..start + ESCAPE_BYTES)?
            .strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut mended = json.to_vec();
    let mut next = 0;
    for start in memchr::memchr_iter(b'\\', json) {
        if start < next {
            continue;
        }
        next = start + 2;
        match (unit_at(start), unit_at(start + ESCAPE_BYTES)) {
            (Some(0xD800..0xDC00), Some(0xDC00..0xE000)) => next = start + 2 * ESCAPE_BYTES,
            (Some(0xD800..0xE000), _) => {
                mended[start..][..ESCAPE_BYTES].copy_from_slice(br"\uFFFD")
            }
            _ => {}
        }
    }
    mended
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn half_pairs_are_replaced_as_by_the_standard_library(
            units in prop::collection::vec(prop::sample::select(&[0xD83D, 0xDE00, 0x41_u16][..]), 0..8),
        ) {
            let escapes: String = units.iter().map(|unit| format!(r"\u{unit:04x}")).collect();
            let message = super::parse_lossy(format!(r#"{{"a": "\\ud83d{escapes}"}}"#).as_bytes())?;
            let wanted = format!(r"\ud83d{}", String::from_utf16_lossy(&units));
            prop_assert_eq!(&message["a"], &wanted);
        }
    }
}
