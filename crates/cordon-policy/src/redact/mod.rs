//! Takes secrets out of text: the configured ones, and whatever has the shape of a well-known key.

mod ansi;
mod effort;
mod shapes;
mod stream;
mod wide;
mod words;

use std::borrow::Cow;
use std::ops::Range;

use aho_corasick::{AhoCorasick, Input, MatchKind};
pub use ansi::AnsiStripper;
use bstr::ByteSlice;
#[cfg(any(feature = "testing", fuzzing))]
pub use effort::bytes_examined;
use serde_json::Value;
pub use shapes::TOKEN_PREFIX;
use shapes::{SHAPES, Verdict};
pub use stream::{RedactedLines, StreamRedactor};

pub const MARKER: &str = "[REDACTED]";
/// Takes the place of a secret in UTF-16.
const WIDE_MARKER: &str = "[\0R\0E\0D\0A\0C\0T\0E\0D\0]";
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
            for text in [secret, &with_lf, &crlf, &cr, &in_json[1..in_json.len() - 1]] {
                spellings.push(text.as_bytes().to_vec());
                spellings.extend(wide::spellings(text));
            }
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
        spellings.sort_unstable();
        spellings.dedup();
        let prefixes = SHAPES.iter().map(|shape| shape.prefix);
        Self {
            secret_finder: finder(&spellings, MatchKind::Standard),
            prefix_finder: finder(prefixes, MatchKind::LeftmostLongest),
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

    /// Searches from `start` on, in time that is linear in the length of `bytes`.
    fn scan(&self, bytes: &[u8], start: usize) -> Scan {
        let mut scan = self.scan_for_shapes(bytes, start);
        for run in wide::runs(bytes).filter(|run| run.end > start) {
            let narrow: Vec<_> = bytes[run.clone()].iter().step_by(2).copied().collect();
            let inner = self.scan_for_shapes(&narrow, start.saturating_sub(run.start).div_ceil(2));
            let place = |index| run.start + 2 * index;
            let widen = |range: Range<usize>| place(range.start)..place(range.end) - 1;
            scan.secrets.extend(inner.secrets.into_iter().map(widen));
            scan.reaches.extend(inner.reaches.into_iter().map(widen));
            if inner.undecided < narrow.len() && matches!(bytes[run.end..], [] | [0]) {
                scan.undecided = scan.undecided.min(place(inner.undecided));
            }
        }
        if !self.secrets.is_empty() {
            let input = Input::new(bytes).range(start..);
            for hit in self.secret_finder.find_overlapping_iter(input) {
                // One that overlaps itself can be found at every byte.
                match scan.secrets.last_mut() {
                    Some(last) if last.contains(&hit.start()) => last.end = last.end.max(hit.end()),
                    _ => scan.secrets.push(hit.range()),
                }
            }
        }
        Scan {
            secrets: merged(scan.secrets),
            ..scan
        }
    }

    /// What it finds may overlap.
    fn scan_for_shapes(&self, bytes: &[u8], start: usize) -> Scan {
        let mut secrets = Vec::new();
        let mut reaches = Vec::<Range<usize>>::new();
        let mut undecided = effort::examined(bytes.len());
        let mut position = start;
        while let Some(hit) = self.prefix_finder.find(Input::new(bytes).range(position..)) {
            let known = secrets.len();
            let ends_key = reaches
                .last()
                .is_some_and(|reach| reach.contains(&hit.start()));
            let Verdict { next, could_grow } =
                SHAPES[hit.pattern()].judge(bytes, hit.start(), ends_key, &mut secrets);
            reaches.extend(secrets[known..].last().map(|last| hit.start()..last.end));
            if could_grow {
                undecided = undecided.min(hit.start());
            }
            position = next;
        }
        Scan {
            secrets,
            reaches,
            undecided,
        }
    }
}

/// Whether `bytes` may have been redacted.
pub fn has_marker(bytes: &[u8]) -> bool {
    bytes.contains_str(MARKER) || bytes.contains_str(WIDE_MARKER)
}

fn finder(needles: impl IntoIterator<Item: AsRef<[u8]>>, kind: MatchKind) -> AhoCorasick {
    let finder = AhoCorasick::builder().match_kind(kind).build(needles);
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
        position = secret.end.min(part.end);
        if bytes[secret.clone()].contains(&0) {
            output.extend_from_slice(WIDE_MARKER.as_bytes());
            // What follows must start at a byte as even or odd as before.
            let replaced = position - secret.start.max(part.start);
            output.extend(replaced.is_multiple_of(2).then_some(0));
        } else {
            output.extend_from_slice(MARKER.as_bytes());
        }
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
            "highs_setDoubleOptionValueForTheSolver".into(),
            "highs_setInt32OptionValueForTheHTTPSolver2".into(),
            "laughs_whenthedoubleoptionvalueisoutofrange".into(),
            "ghs_setDoubleOptionValueForTheSolver".into(),
            "hf_convertCheckpointToSafetensorsFormat".into(),
            "npm_resolveWorkspaceDependenciesBeforeInstalling".into(),
            "task-ant-generateDocumentationForRelease17".into(),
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

    #[test]
    fn random_keys_are_not_taken_for_names() {
        use proptest::prelude::*;
        use proptest::strategy::ValueTree;

        let redactor = redactor();
        let mut runner = proptest::test_runner::TestRunner::deterministic();
        let mut missed = |pattern: &str| {
            let keys = proptest::string::string_regex(pattern).unwrap();
            let mut key = || keys.new_tree(&mut runner).unwrap().current();
            (0..5000)
                .filter(|_| !redactor.finds_any(key().as_bytes()))
                .count()
        };
        assert_eq!(missed("hf_[A-Za-z]{34}"), 0);
        assert_eq!(missed("ghs_[A-Za-z0-9]{36}"), 0);
        assert_eq!(missed("%3Dglpat-[A-Za-z0-9_-]{20}"), 0);
        assert!(missed("tokenghs_[A-Za-z0-9]{36}") < 50);
    }

    #[test]
    fn utf_16_is_redacted_in_either_order_and_stays_utf_16() {
        let redactor = Redactor::new(["hunter2", "pässwörd"]);
        let key = format!("ghp_{}", "A1".repeat(18));
        let text = format!("\u{feff}日本 a={key}\r\nb=hunter2 c=pässwörd 語 {key}");
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            let wide = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(order));
            let bytes = wide(&text);
            let wanted = wide(&redactor.text(&text));
            assert_eq!(redactor.part(&bytes, 0..bytes.len()), wanted);
            assert!(has_marker(&wanted) && !has_marker(&bytes));
        }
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
