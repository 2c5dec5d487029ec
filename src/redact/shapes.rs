//! The shapes of well-known keys: a prefix, then enough characters of one kind.

use crate::fileops::MARGIN_BYTES;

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
    pub end: usize,
    pub is_key: bool,
    /// The input ended while it still fitted the shape.
    pub could_grow: bool,
}

const fn anywhere(prefix: &'static str, symbols: &'static [u8], shortest: usize) -> Shape {
    Shape { prefix, symbols, shortest, starts_word: false }
}

const fn word(prefix: &'static str, symbols: &'static [u8], shortest: usize) -> Shape {
    Shape { prefix, symbols, shortest, starts_word: true }
}

/// Base64 in lines, also where a JSON string spells the line ends.
const PEM: &[u8] = b"+/=\r\n\\ ";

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
    anywhere("-----BEGIN PRIVATE KEY-----", PEM, 48),
    anywhere("-----BEGIN RSA PRIVATE KEY-----", PEM, 48),
    anywhere("-----BEGIN EC PRIVATE KEY-----", PEM, 48),
    anywhere("-----BEGIN OPENSSH PRIVATE KEY-----", PEM, 48),
];

impl Shape {
    /// Judges what follows the prefix that was found at `start`.
    pub fn judge(&self, bytes: &[u8], start: usize) -> Verdict {
        let inside_word = match bytes[..start] {
            [.., b'\\', b'n' | b't' | b'r'] => false,
            [.., previous] => previous.is_ascii_alphanumeric(),
            [] => false,
        };
        if self.starts_word && inside_word {
            return Verdict { end: start, is_key: false, could_grow: false };
        }
        let body = start + self.prefix.len();
        let fits = |byte: &&u8| byte.is_ascii_alphanumeric() || self.symbols.contains(byte);
        let length = bytes[body..].iter().take(MARGIN_BYTES).take_while(fits).count();
        Verdict { end: body + length, is_key: length >= self.shortest, could_grow: body + length == bytes.len() }
    }
}
