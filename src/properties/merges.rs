//! Merging a run's change to a text with the user's.

use bstr::ByteSlice;

use super::{SEPARATOR, spell};
use crate::review::merge_text;

const LINES: &[&str] = &["a\n", "b\n", "c\n", "d\r\n", "\n"];

/// A change that only one side has made is the result. Of two, no line is invented and no new line
/// is lost. Returns whether two were merged.
pub fn merges(input: &[u8]) -> bool {
    let mut fields = input.split(|byte| *byte == SEPARATOR);
    let [start, end, our_start, their_end] =
        [LINES; 4].map(|words| spell(fields.next().unwrap_or_default(), words).replace("\0", ""));
    let text = |start: &[u8], end: &[u8]| [start, b"middle\n", end].concat();
    let (base, ours, theirs) = (
        text(&start, &end),
        text(&our_start, &end),
        text(&start, &their_end),
    );
    for [one, other] in [[&base, &ours], [&ours, &base], [&ours, &ours]] {
        assert_eq!(merge_text(&base, one, other).as_ref(), Some(&ours));
    }
    holds(&start, &our_start, &their_end) | holds(&base, &ours, &theirs)
}

fn holds(base: &[u8], ours: &[u8], theirs: &[u8]) -> bool {
    let Some(merged) = merge_text(base, ours, theirs) else {
        return false;
    };
    let lines = |text| Vec::from_iter(<[u8]>::split_inclusive(text, |byte| *byte == b'\n'));
    let (old, new, result) = (
        lines(base),
        [lines(ours), lines(theirs)].concat(),
        lines(&merged),
    );
    assert!(
        result.iter().all(|line| new.contains(line)),
        "{:?}",
        merged.as_bstr()
    );
    assert!(
        new.iter()
            .all(|line| old.contains(line) || result.contains(line)),
        "{:?}",
        merged.as_bstr()
    );
    base != ours && base != theirs
}
