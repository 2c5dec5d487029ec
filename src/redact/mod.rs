//! Takes secrets out of text: the configured ones, and whatever has the shape of a well-known key.

mod ansi;
mod shapes;
mod stream;
mod typed;

use std::borrow::Cow;
use std::ops::Range;

use aho_corasick::{AhoCorasick, Input, MatchKind};
pub use ansi::AnsiStripper;
use serde_json::Value;
pub use shapes::TOKEN_PREFIX;
use shapes::{SHAPES, Verdict};
pub use stream::{RedactedLines, StreamRedactor};
pub use typed::Redacted;

pub const MARKER: &str = "[REDACTED]";
/// How much is read on each side of a page. It bounds the length of a secret that can be redacted.
pub const MARGIN_BYTES: usize = 16 << 10;
/// Anything shorter is in too many innocent words.
const SHORTEST_SECRET: usize = 4;

pub struct Redactor {
    secrets: Vec<Vec<u8>>,
    secret_finder: AhoCorasick,
    prefix_finder: AhoCorasick,
}

struct Scan {
    /// In order, and not overlapping.
    secrets: Vec<Range<usize>>,
    /// From each prefix to the last secret that it gives away. Cut off from its heading, a key's
    /// line is just text.
    reaches: Vec<Range<usize>>,
    /// From here on, more input could change what is made of a shape.
    undecided: usize,
}

impl Redactor {
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        let mut spellings = Vec::new();
        for secret in secrets
            .into_iter()
            .filter(|secret| secret.len() >= SHORTEST_SECRET)
        {
            let in_json = Value::from(secret).to_string();
            // A key of several lines is the same key with other line ends.
            let with_lf = secret.replace("\r\n", "\n");
            let [crlf, cr] = ["\r\n", "\r"].map(|end| with_lf.replace('\n', end));
            spellings.extend(
                [secret, &with_lf, &crlf, &cr, &in_json[1..in_json.len() - 1]]
                    .map(|spelling| spelling.as_bytes().to_vec()),
            );
        }
        Self::of_spellings(spellings)
    }

    /// One that knows these secrets as well.
    pub fn with<'a>(&self, secrets: impl IntoIterator<Item = &'a str>) -> Self {
        Self::of_spellings([self.secrets.clone(), Self::new(secrets).secrets].concat())
    }

    /// For [`Self::of_spellings`], in another process.
    pub fn spellings(&self) -> Vec<Vec<u8>> {
        self.secrets.clone()
    }

    pub fn of_spellings(mut spellings: Vec<Vec<u8>>) -> Self {
        spellings.dedup();
        Self {
            secret_finder: finder(&spellings),
            prefix_finder: finder(SHAPES.iter().map(|shape| shape.prefix)),
            secrets: spellings,
        }
    }

    pub fn finds_any(&self, bytes: &[u8]) -> bool {
        !self.scan(bytes, 0).secrets.is_empty()
    }

    pub fn text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        match self.scan(text.as_bytes(), 0).secrets {
            secrets if secrets.is_empty() => text.into(),
            secrets => String::from_utf8_lossy(&replace(text.as_bytes(), &secrets, 0..text.len()))
                .into_owned()
                .into(),
        }
    }

    /// Redacts `window[part]`, including its share of a secret that begins or ends outside it.
    pub fn part(&self, window: &[u8], part: Range<usize>) -> Vec<u8> {
        replace(window, &self.scan(window, 0).secrets, part)
    }

    fn scan(&self, bytes: &[u8], start: usize) -> Scan {
        let mut found = Vec::new();
        let mut reaches = Vec::<Range<usize>>::new();
        let mut undecided = bytes.len();

        // Going on from just after each start finds secrets that overlap.
        let mut position = start;
        while let Some(hit) = self
            .secrets
            .first()
            .and_then(|_| self.secret_finder.find(Input::new(bytes).range(position..)))
        {
            found.push(hit.range());
            position = hit.start() + 1;
        }
        let mut position = start;
        while let Some(hit) = self.prefix_finder.find(Input::new(bytes).range(position..)) {
            let known = found.len();
            let ends_key = reaches
                .last()
                .is_some_and(|reach| reach.contains(&hit.start()));
            let Verdict { next, could_grow } =
                SHAPES[hit.pattern()].judge(bytes, hit.start(), ends_key, &mut found);
            reaches.extend(found[known..].last().map(|last| hit.start()..last.end));
            if could_grow {
                undecided = undecided.min(hit.start());
            }
            position = next;
        }
        Scan {
            secrets: merged(found),
            reaches,
            undecided,
        }
    }
}

fn finder(needles: impl IntoIterator<Item: AsRef<[u8]>>) -> AhoCorasick {
    let finder = AhoCorasick::builder()
        .match_kind(MatchKind::LeftmostLongest)
        .build(needles);
    finder.expect("secrets are far smaller than an automaton's limit")
}

/// Sorts `ranges`, and joins those that overlap.
fn merged(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let overlaps = next.start < kept.end;
        if overlaps {
            kept.end = kept.end.max(next.end);
        }
        overlaps
    });
    ranges
}

fn replace(bytes: &[u8], secrets: &[Range<usize>], part: Range<usize>) -> Vec<u8> {
    let mut output = Vec::with_capacity(part.len());
    let mut position = part.start;
    for secret in secrets
        .iter()
        .filter(|secret| secret.start < part.end && secret.end > part.start)
    {
        output.extend_from_slice(&bytes[position..secret.start.max(position)]);
        output.extend_from_slice(MARKER.as_bytes());
        position = secret.end.min(part.end);
    }
    output.extend_from_slice(&bytes[position..part.end]);
    output
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redactor() -> Redactor {
        Redactor::new(["hunter2 \"two\"", "abcabc", "bcxy"])
    }

    #[test]
    fn secrets_and_key_shapes_go_and_ordinary_words_stay() {
        let body = "A1".repeat(40);
        for key in [
            format!("sk-ant-{body}"),
            format!("ghp_{body}"),
            format!("sk-{body}"),
            "abcabcxy".into(),
            r#"hunter2 \"two\""#.into(),
        ] {
            assert_eq!(
                redactor().text(&format!("<{key}>")),
                "<[REDACTED]>",
                "{key}"
            );
        }
        for text in [
            format!("task-{body}"),
            "sk-ant-short".into(),
            "task-ant-build-configuration-step".into(),
            "mask-ant-internationalization-v2-Options".into(),
            "my_helpglpat-some-long-identifier-name".into(),
            "npm_config_cache".into(),
            "\"-----BEGIN PRIVATE KEY-----\"".into(),
        ] {
            assert_eq!(redactor().text(&text), text);
        }
    }

    #[test]
    fn a_private_key_goes_line_by_line_and_hides_nothing_else() {
        let line = "Zm9v".repeat(16);
        let key = |lines: [&str; 3]| {
            format!(
                "1 -----BEGIN EC PRIVATE KEY-----\r\n2 {}\r\n3 {}\\n4:{}\n5 -----END",
                lines[0], lines[1], lines[2]
            )
        };
        let text = key([&line, &line, "YQ=="]);
        assert_eq!(redactor().text(&text), key([MARKER; 3]));
        let redactor = redactor();
        let mut stream = StreamRedactor::default();
        let streamed: Vec<u8> = text
            .bytes()
            .flat_map(|byte| stream.push(&redactor, &[byte]))
            .collect();
        assert_eq!(streamed, key([MARKER; 3]).as_bytes());

        let script = format!(
            "# -----BEGIN PRIVATE KEY-----\ntouch unseen{}\n",
            " ".repeat(50)
        );
        assert_eq!(redactor.text(&script), script);
    }

    #[test]
    fn a_key_that_runs_into_the_next_shows_neither() {
        let body = "A1".repeat(20);
        let heading = "-----BEGIN PRIVATE KEY-----\n";
        for text in [
            format!("ghp_{body}ghp_{body}"),
            format!("ghp_{body}hf_{body}"),
            format!("sk-ant-{body}{heading}{body}\n"),
            format!("{heading}{body}sk-ant-{body}-----and so on"),
        ] {
            let redactor = redactor();
            let mut stream = StreamRedactor::default();
            let mut streamed: Vec<u8> = text
                .bytes()
                .flat_map(|byte| stream.push(&redactor, &[byte]))
                .collect();
            streamed.extend(stream.finish(&redactor));
            assert_eq!(str::from_utf8(&streamed).unwrap(), redactor.text(&text));
            assert!(!redactor.text(&text).contains("A1"), "{text}");
        }
    }

    #[test]
    fn a_page_that_holds_part_of_a_secret_shows_none_of_it() {
        assert_eq!(redactor().part(b"one abcabc two", 0..6), b"one [REDACTED]");
        assert_eq!(redactor().part(b"one abcabc two", 6..14), b"[REDACTED] two");
    }

    #[test]
    fn a_key_that_follows_a_letter_goes_too() {
        let key = format!("sk-ant-api03-{}", "Zq7".repeat(30));
        assert_eq!(
            redactor().text(&format!("key%3D{key}&")),
            "key%3D[REDACTED]&"
        );
    }

    /// The only matches are the made-up and published keys in their tests and examples.
    #[test]
    #[ignore = "needs cargo, and the sources of the dependencies"]
    fn the_sources_of_the_dependencies_come_back_whole() {
        let arguments = [
            "metadata",
            "--locked",
            "--format-version=1",
            "--filter-platform=host-tuple",
        ];
        let metadata = std::process::Command::new(env!("CARGO"))
            .args(arguments)
            .output()
            .unwrap();
        let metadata: Value = serde_json::from_slice(&metadata.stdout).unwrap();
        let dependencies = metadata["packages"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|package| !package["source"].is_null());
        let folders = dependencies.map(|package| {
            package["manifest_path"]
                .as_str()
                .unwrap()
                .trim_end_matches("Cargo.toml")
        });
        let redactor = Redactor::new([]);
        let mut files = 0;
        let mut bytes = 0;
        let mut with_keys = 0;
        for file in folders
            .flat_map(walkdir::WalkDir::new)
            .flatten()
            .filter(|entry| entry.file_type().is_file())
        {
            let Ok(text) = std::fs::read_to_string(file.path()) else {
                continue;
            };
            files += 1;
            bytes += text.len();
            let found = redactor.scan(text.as_bytes(), 0).secrets;
            with_keys += usize::from(!found.is_empty());
            for range in found {
                let is_in_pem = text[..range.start]
                    .rfind("PRIVATE KEY")
                    .is_some_and(|heading| !text[heading..range.start].contains("-----END"));
                let is_web_token = text[range.clone()].starts_with("eyJhbGci");
                assert!(
                    is_in_pem || is_web_token,
                    "{}: {}",
                    file.path().display(),
                    &text[range]
                );
            }
        }
        println!("{files} files, {bytes} bytes, {with_keys} with keys");
        assert!(files > 5000);
    }

    #[test]
    fn harmless_output_is_not_held_back() {
        assert_eq!(
            StreamRedactor::default().push(&redactor(), b"Continue? "),
            b"Continue? "
        );
    }
}
