//! Stripping and redacting output.

use std::sync::LazyLock;

use cordon_policy::redact::{AnsiStripper, Redactor, StreamRedactor, bytes_examined};

use super::{SEPARATOR, spell};

/// They overlap themselves and each other.
const SECRETS: [&str; 3] = ["hunter2 \"two\"", "abcabc", "bcxy"];
const WORDS: &[&str] = &[
    "abc",
    "abc",
    "xy",
    "a",
    "hunter2 ",
    "\"two\"",
    "\\n",
    "\n",
    "\n",
    " ",
    "sk-",
    "ant-",
    "ghp_",
    "AKIA",
    "%3D",
    "setDoubleOption",
    "\x1b[1m",
    "\x1b]",
    "\x07",
    "A1B2C3D4E5F6G7H8",
    "Zm9vZm9vZm9vZm9vZm9vZm9vZm9vZm9vZm9vZm9v",
    "-----BEGIN PRIVATE KEY-----",
    "-----",
    "-",
];

const LONG_BYTES: usize = 1 << 15;
const PIECE_BYTES: usize = 256;
/// At each byte. Work that grows with the square of the length takes hundreds.
const MOST_LOOKS: usize = 60;

static REDACTOR: LazyLock<Redactor> = LazyLock::new(|| Redactor::new(SECRETS));

/// However output is cut into chunks, it is redacted like the whole, and no page of it shows a
/// secret. Returns whether there was one.
pub fn redaction(input: &[u8]) -> bool {
    let (sizes, text) = input.split_at(
        input
            .iter()
            .position(|byte| *byte == SEPARATOR)
            .unwrap_or(0),
    );
    let mut raw = spell(text, WORDS);
    if sizes.len() % 3 == 1 {
        // As in UTF-16.
        raw = raw.into_iter().flat_map(|byte| [byte, 0]).collect();
    }
    let plain = AnsiStripper::default().push(&raw).into_owned();
    let whole = REDACTOR.part(&plain, 0..plain.len());

    let mut stripper = AnsiStripper::default();
    let mut stream = StreamRedactor::default();
    let mut streamed = Vec::new();
    let mut sizes = sizes.iter().chain(&[0]).cycle();
    let mut rest = &raw[..];
    while !rest.is_empty() {
        let chunk = rest
            .split_off(..rest.len().min(1 + usize::from(sizes.next().unwrap() % 48)))
            .unwrap();
        streamed.extend(stream.push(&REDACTOR, &stripper.push(chunk)));
    }
    streamed.extend(stream.finish(&REDACTOR));
    assert_eq!(
        streamed.escape_ascii().to_string(),
        whole.escape_ascii().to_string(),
        "{}",
        raw.escape_ascii()
    );

    let cut = usize::from(*sizes.next().unwrap()) % (plain.len() + 1);
    let pages = [
        REDACTOR.part(&plain, 0..cut),
        REDACTOR.part(&plain, cut..plain.len()),
    ]
    .concat();
    for output in [&whole, &pages] {
        assert!(!output.contains(&0x1b));
        assert!(
            SECRETS
                .iter()
                .all(|secret| memchr::memmem::find(output, secret.as_bytes()).is_none())
        );
    }
    if cut % 16 == 0 {
        assert_linear(&plain);
    }
    whole != plain
}

/// However often `text` is repeated, the work for each byte is bounded.
fn assert_linear(text: &[u8]) {
    let long = text.repeat(LONG_BYTES / text.len().max(1));
    let mut stream = StreamRedactor::default();
    let before = bytes_examined();
    for chunk in long.chunks(PIECE_BYTES) {
        stream.push(&REDACTOR, chunk);
    }
    stream.finish(&REDACTOR);
    let examined = bytes_examined() - before;
    assert!(
        examined <= MOST_LOOKS * long.len(),
        "{examined} for {}",
        text.escape_ascii()
    );
}

#[test]
fn any_two_words_repeated_take_linear_time() {
    let words = || {
        WORDS
            .iter()
            .chain(&["task-ant-", "highs_", "sk-ant-", "BEGIN PRIVATE KEY-----"])
    };
    for (one, other) in words().flat_map(|one| words().map(move |other| (one, other))) {
        assert_linear(format!("{one}{other}").as_bytes());
    }
}
