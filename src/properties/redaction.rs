//! Stripping and redacting output.

use std::sync::LazyLock;

use super::{SEPARATOR, spell};
use crate::redact::{AnsiStripper, Redactor, StreamRedactor};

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
    "\x1b[1m",
    "\x1b]",
    "\x07",
    "A1B2C3D4E5F6G7H8",
    "Zm9vZm9vZm9vZm9vZm9vZm9vZm9vZm9vZm9vZm9v",
    "-----BEGIN PRIVATE KEY-----",
    "-----",
    "-",
];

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
    let raw = spell(text, WORDS);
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
    whole != plain
}
