//! The shapes of well-known keys: a prefix, then enough characters of one kind.

use std::ops::Range;

use super::MARGIN_BYTES;
use super::effort::examined;
use super::words::Words;

/// How cordon's own bearer tokens begin.
pub const TOKEN_PREFIX: &str = "cordon_";

pub struct Shape {
    pub prefix: &'static str,
    /// What the rest may hold besides letters and digits.
    symbols: &'static [u8],
    shortest: usize,
    /// The prefix also occurs inside ordinary words, where it means nothing.
    starts_word: bool,
}

pub struct Verdict {
    /// Where the search goes on.
    pub next: usize,
    /// The input ended while it still fitted the shape.
    pub could_grow: bool,
}

const fn anywhere(prefix: &'static str, symbols: &'static [u8], shortest: usize) -> Shape {
    Shape {
        prefix,
        symbols,
        shortest,
        starts_word: false,
    }
}

const fn word(prefix: &'static str, symbols: &'static [u8], shortest: usize) -> Shape {
    Shape {
        prefix,
        symbols,
        shortest,
        starts_word: true,
    }
}

const LONGEST_PREFIX: usize = "BEGIN ENCRYPTED PRIVATE KEY-----".len();
/// So much of what follows a prefix decides whether it is a key. No shape's `shortest` is more.
/// With a bound, text that is full of prefixes is still searched in linear time.
const DECIDING_BYTES: usize = 64;
/// A line of a private key is at least this long, but for the last.
const KEY_LINE_BYTES: usize = 40;
/// Lines of other text that may stand between the heading of a private key and its first line.
const KEY_PREAMBLE_LINES: usize = 5;

/// Stands for the heading of a private key, whose lines follow.
const fn heading(prefix: &'static str) -> Shape {
    anywhere(prefix, b"", 0)
}

pub const SHAPES: &[Shape] = &[
    anywhere(TOKEN_PREFIX, b"", 64),
    // Anthropic, OpenAI, OpenRouter, xAI, Google, Hugging Face
    anywhere("sk-ant-", b"_-", 20),
    word("sk-proj-", b"_-", 20),
    word("sk-svcacct-", b"_-", 20),
    word("sk-or-v1-", b"", 32),
    word("sk-", b"", 32),
    word("xai-", b"", 32),
    word("AIza", b"_-", 35),
    word("hf_", b"", 30),
    // GitHub, GitLab, npm, PyPI
    anywhere("ghp_", b"", 30),
    anywhere("gho_", b"", 30),
    anywhere("ghu_", b"", 30),
    anywhere("ghs_", b"", 30),
    anywhere("ghr_", b"", 30),
    anywhere("github_pat_", b"_", 30),
    anywhere("glpat-", b"_-", 20),
    word("npm_", b"", 36),
    anywhere("pypi-AgE", b"_-", 40),
    // AWS, Slack, Stripe, and JSON Web Tokens
    word("AKIA", b"", 16),
    word("xoxb-", b"-", 20),
    word("xoxp-", b"-", 20),
    word("sk_live_", b"", 20),
    word("eyJhbGci", b"_-.", 40),
    heading("BEGIN PRIVATE KEY-----"),
    heading("BEGIN RSA PRIVATE KEY-----"),
    heading("BEGIN DSA PRIVATE KEY-----"),
    heading("BEGIN EC PRIVATE KEY-----"),
    heading("BEGIN ENCRYPTED PRIVATE KEY-----"),
    heading("BEGIN OPENSSH PRIVATE KEY-----"),
    heading("BEGIN PGP PRIVATE KEY BLOCK-----"),
];

impl Shape {
    /// Judges what follows the prefix that was found at `start`, and adds what is secret to
    /// `found`. A prefix that `ends_key` was taken for the end of another key, which is no word.
    pub fn judge(
        &self,
        bytes: &[u8],
        start: usize,
        ends_key: bool,
        found: &mut Vec<Range<usize>>,
    ) -> Verdict {
        let inside_word = match bytes[..start] {
            // An escape, in a string or in a URL.
            [.., b'\\', b'n' | b't' | b'r'] | [.., b'%', _, _] => false,
            [.., previous] => previous.is_ascii_alphanumeric(),
            [] => false,
        };
        let body = start + self.prefix.len();
        if self.shortest == 0 {
            return Verdict {
                next: body,
                could_grow: private_key(bytes, body, found),
            };
        }
        if self.starts_word && inside_word && !ends_key {
            return Verdict {
                next: start + 1,
                could_grow: false,
            };
        }
        let fits = |byte: &&u8| byte.is_ascii_alphanumeric() || self.symbols.contains(byte);
        let end_within =
            |most| body + examined(bytes[body..].iter().take(most).take_while(fits).count());
        let sample = &bytes[body..end_within(DECIDING_BYTES)];
        let is_key = sample.len() >= self.shortest
            && match inside_word && !ends_key {
                true => Words::of(sample).look_random(),
                false => !Words::of(sample).make_a_name(),
            };
        if !is_key {
            return Verdict {
                next: start + 1,
                could_grow: body + sample.len() == bytes.len(),
            };
        }
        let end = end_within(MARGIN_BYTES);
        found.push(start..end);
        Verdict {
            // The end of one key may be the beginning of the next, as when files without a last
            // newline are joined.
            next: body.max(end.saturating_sub(LONGEST_PREFIX)),
            could_grow: end == bytes.len(),
        }
    }
}

/// Finds the base64 of each line after a heading, whatever stands before it, such as a line number.
/// Nothing else is taken, so a made-up heading can't hide a command. Returns whether more could
/// follow.
fn private_key(bytes: &[u8], body: usize, found: &mut Vec<Range<usize>>) -> bool {
    let end = bytes.len().min(body + MARGIN_BYTES);
    let mut position = body;
    let mut began = false;
    let mut other_lines = 0;
    // Within the current line: where the latest run of base64 lies, and whether any was long.
    let mut last_run = None;
    let mut has_long_run = false;
    while position < end {
        let rest = &bytes[position..end];
        let run = rest
            .iter()
            .take_while(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(byte))
            .count();
        let step = match rest {
            _ if rest.starts_with(b"-----") => return false,
            [b'\\', b'r' | b'n', ..] => 2,
            _ => run.max(1),
        };
        if run >= KEY_LINE_BYTES {
            found.push(position..position + run);
            began = true;
            has_long_run = true;
        } else if run > 0 {
            last_run = Some(position..position + run);
        }
        if rest.starts_with(b"\n") || rest.starts_with(b"\\n") {
            other_lines += usize::from(!has_long_run);
            if !has_long_run && (began || other_lines > KEY_PREAMBLE_LINES) {
                found.extend(last_run.filter(|_| began));
                return false;
            }
            last_run = None;
            has_long_run = false;
        }
        position += examined(step);
    }
    found.extend(last_run.filter(|run| began && run.end == end));
    end == bytes.len()
}
