//! Redacts text that comes in pieces. It holds back only what might be the beginning of a secret.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::LazyLock;

use super::shapes::SHAPES;
use super::{MARKER, Redactor, Scan, merged, replace, wide};

/// A shape looks this far back, to see whether it starts a word: three characters of UTF-16.
const LOOKBEHIND: usize = 6;
/// A secret that overlaps itself can be repeated without end. Past this it is passed on in pieces.
const MOST_HELD: usize = 1 << 20;
/// More than this is searched again only once it has doubled, which keeps the work linear however
/// small the pieces are.
const ALWAYS_SEARCHED: usize = 512;
/// A word of this length that begins like a key does not give the key away.
const HARMLESS_WORD_BYTES: usize = 12;

/// How keys begin, also in UTF-16.
static PREFIXES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let spell = |prefix: &str| {
        let [wide, _] = wide::spellings(prefix);
        [prefix.into(), wide]
    };
    SHAPES
        .iter()
        .flat_map(|shape| spell(shape.prefix))
        .collect()
});

#[derive(Default)]
pub struct StreamRedactor {
    /// A little of what has been decided already, then what has not.
    buffer: Vec<u8>,
    decided: usize,
    /// How much of `buffer` has been passed on. After a pause, that can be more than is decided.
    passed: usize,
    /// How much was left in `buffer` by the last search.
    held: usize,
    /// Whether a secret leaves its line breaks behind.
    keeps_lines: bool,
    /// Whether it has met a secret.
    pub has_found: bool,
}

impl StreamRedactor {
    pub fn push(&mut self, redactor: &Redactor, chunk: &[u8]) -> Vec<u8> {
        self.buffer.extend_from_slice(chunk);
        if self.held > ALWAYS_SEARCHED && self.buffer.len() < 2 * self.held {
            return Vec::new();
        }
        let Scan {
            secrets,
            reaches,
            undecided,
        } = redactor.scan(&self.buffer, self.decided);
        let needles = redactor.secrets.iter().chain(&*PREFIXES);
        let begun = needles
            .map(|needle| self.overlap(needle))
            .max()
            .unwrap_or(0);
        let undecided = undecided.min(self.buffer.len() - begun);
        let mut wholes = merged([&secrets[..], &reaches].concat()).into_iter();
        let straddling = wholes.find(|whole| whole.contains(&undecided) && whole.len() < MOST_HELD);
        let decided = straddling.map_or(undecided, |whole| whole.start);
        let output = self.pass(&secrets, decided);

        self.decided = decided.min(LOOKBEHIND);
        self.buffer.drain(..decided - self.decided);
        self.passed -= decided - self.decided;
        self.held = self.buffer.len();
        output
    }

    /// Whether a pause could pass more on.
    pub fn holds_back(&self) -> bool {
        self.passed < self.buffer.len()
    }

    /// For a program that has stopped writing, and may be waiting at a prompt. This passes on what
    /// is held back, unless that is much of a secret. If the rest follows, it is still redacted.
    pub fn pause(&mut self, redactor: &Redactor) -> Vec<u8> {
        let scan = redactor.scan(&self.buffer, self.decided);
        let of_secret = |secret: &Vec<u8>| {
            let harmless = HARMLESS_WORD_BYTES.min(secret.len() / 3);
            Some(self.overlap(secret)).filter(|length| *length > harmless)
        };
        let open_shape = self.buffer[scan.undecided..].iter().rev();
        let word = open_shape
            .take_while(|byte| !byte.is_ascii_whitespace())
            .count();
        let of_key = Some(word).filter(|length| *length > HARMLESS_WORD_BYTES);
        let held = redactor
            .secrets
            .iter()
            .filter_map(of_secret)
            .chain(of_key)
            .max();
        self.pass(&scan.secrets, self.buffer.len() - held.unwrap_or(0))
    }

    pub fn finish(&mut self, redactor: &Redactor) -> Vec<u8> {
        let secrets = redactor.scan(&self.buffer, self.decided).secrets;
        let output = self.pass(&secrets, self.buffer.len());
        self.buffer.clear();
        self.decided = 0;
        self.passed = 0;
        self.held = 0;
        output
    }

    /// Returns what has not been passed on yet, up to `end`.
    fn pass(&mut self, secrets: &[Range<usize>], end: usize) -> Vec<u8> {
        if end <= self.passed {
            return Vec::new();
        }
        let mut start = std::mem::replace(&mut self.passed, end);
        self.has_found |= secrets.iter().any(|secret| secret.start < end);
        if !self.keeps_lines {
            return replace(&self.buffer, secrets, start..end);
        }
        let mut output = Vec::with_capacity(end - start);
        for secret in secrets.iter().filter(|secret| secret.start < end) {
            output.extend_from_slice(&self.buffer[start..secret.start.max(start)]);
            output.extend_from_slice(MARKER.as_bytes());
            output.extend(
                self.buffer[secret.clone()]
                    .iter()
                    .filter(|byte| **byte == b'\n'),
            );
            start = secret.end.min(end);
        }
        output.extend_from_slice(&self.buffer[start..end]);
        output
    }

    /// The length of the longest beginning of `needle` that the buffer ends with, short of all.
    fn overlap(&self, needle: &[u8]) -> usize {
        let open = &self.buffer[self.decided..];
        let (Some(last), Some((_, beginning))) = (open.last(), needle.split_last()) else {
            return 0;
        };
        memchr::memrchr_iter(*last, beginning)
            .find(|end| open.ends_with(&needle[..=*end]))
            .map_or(0, |end| end + 1)
    }
}

/// Reads text with its secrets replaced. Every line keeps its number.
pub struct RedactedLines<'a, R> {
    text: R,
    redactor: &'a Redactor,
    stream: StreamRedactor,
    ready: io::Cursor<Vec<u8>>,
    has_ended: bool,
}

impl<'a, R> RedactedLines<'a, R> {
    pub fn new(text: R, redactor: &'a Redactor) -> Self {
        Self {
            text,
            redactor,
            stream: StreamRedactor {
                keeps_lines: true,
                ..StreamRedactor::default()
            },
            ready: io::Cursor::default(),
            has_ended: false,
        }
    }
}

impl<R: Read> Read for RedactedLines<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let length = self.ready.read(buffer)?;
            if length > 0 || self.has_ended || buffer.is_empty() {
                return Ok(length);
            }
            let length = self.text.read(buffer)?;
            self.has_ended = length == 0;
            self.ready = io::Cursor::new(match length {
                0 => self.stream.finish(self.redactor),
                _ => self.stream.push(self.redactor, &buffer[..length]),
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is shown after each piece, if the program pauses there.
    fn paused(pieces: &[&str]) -> Vec<String> {
        let redactor = Redactor::new(["password-for-the-database"]);
        let mut stream = StreamRedactor::default();
        let show = |piece: &&str| {
            [
                stream.push(&redactor, piece.as_bytes()),
                stream.pause(&redactor),
            ]
            .concat()
        };
        pieces
            .iter()
            .map(show)
            .map(|bytes| String::from_utf8(bytes).unwrap())
            .collect()
    }

    #[test]
    fn a_secret_of_several_lines_is_found_with_any_line_ends() {
        for own in ["first-line\nsecond-line", "first-line\r\nsecond-line"] {
            for end in ["\n", "\r\n", "\r"] {
                let text = format!("a first-line{end}second-line b");
                assert_eq!(Redactor::new([own]).text(&text), "a [REDACTED] b");
            }
        }
    }

    #[test]
    fn a_pause_shows_a_prompt_but_no_secret() {
        for prompt in [
            "Your name",
            "Enter a password",
            "Paste it from BEGIN PRIVATE KEY----- on: ",
        ] {
            assert_eq!(paused(&[prompt, "!\n"]), [prompt, "!\n"]);
        }
        assert_eq!(
            paused(&["a pass", "word-for-the-database\n"]),
            ["a pass", "[REDACTED]\n"]
        );
        assert_eq!(
            paused(&["a password-for-the", "-database\n"]),
            ["a ", "[REDACTED]\n"]
        );
        let half = "A1".repeat(10);
        assert_eq!(
            paused(&[&format!("a ghp_{half}"), &half, "\n"]),
            ["a ", "", "[REDACTED]\n"]
        );
    }

    #[test]
    fn lines_keep_their_numbers() {
        let redactor = Redactor::new(["two\nlines"]);
        let text = io::read_to_string(RedactedLines::new(&b"a two\nlines b\nc"[..], &redactor));
        assert_eq!(text.unwrap(), "a [REDACTED]\n b\nc");
    }
}
