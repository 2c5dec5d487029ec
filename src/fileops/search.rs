//! Finding files by glob, and lines by pattern, with ripgrep's crates.
//!
//! Several threads search in no order. A page is the same each time, because they keep the matches
//! that sort first.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordon_policy::paths::as_meant;
use cordon_policy::redact::{RedactedLines, Redactor};
use encoding_rs_io::DecodeReaderBytesBuilder;
use grep_matcher::{LineTerminator, Matcher};
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{BinaryDetection, Searcher, SearcherBuilder, Sink, SinkContext, SinkMatch};
use ignore::overrides::{Override, OverrideBuilder};
use ignore::{DirEntry, WalkBuilder, WalkState};
use parking_lot::Mutex;
use rustix::fs::OFlags;
use unicode_normalization::UnicodeNormalization;

use super::open;
use super::skipped::Rules;
use crate::api::files::{Match, Matches, Search};
use crate::api::name::shown;
use crate::api::{Code, Context, Result};

/// A page ends at whichever of these comes first.
const PAGE_MATCHES: usize = 200;
const PAGE_BYTES: usize = 32 << 10;
const SHOWN_LINE_BYTES: usize = 300;
const MAX_LINE_BYTES: usize = 64 << 20;
const MAX_THREADS: usize = 8;

struct Hunt<'a> {
    search: &'a Search,
    top: &'a Path,
    matcher: Option<RegexMatcher>,
    glob: Override,
    /// `top`, and the literal start of the glob. No ignore rule skips it, or the way there.
    named: PathBuf,
    /// For each folder that is searched.
    rules: Mutex<HashMap<PathBuf, Arc<Rules>>>,
    redactor: Redactor,
    /// This page's matches, those before it, and one more.
    wanted: usize,
    found: Mutex<Found>,
}

#[derive(Default)]
struct Found {
    /// By path, and then by place among the file's matches.
    matches: BTreeMap<(PathBuf, usize), Match>,
    unfinished: Option<String>,
}

/// The lines of one file.
struct Lines<'a> {
    matcher: &'a RegexMatcher,
    wanted: usize,
    found: Vec<Match>,
    is_binary: bool,
}

pub fn run(top: &Path, search: &Search) -> Result<Matches> {
    let mut tops = [top].into_iter().chain(search.also.iter().map(Path::new));
    let found = tops.try_fold(Found::default(), |found, top| {
        add_matches(found, top, search)
    })?;
    Ok(found.page(search.offset))
}

fn add_matches(found: Found, top: &Path, search: &Search) -> Result<Found> {
    open(top, OFlags::RDONLY).cannot(format_args!("search {}", top.display()))?;
    let line = search.glob.as_deref().map(|glob| as_ignore_line(glob, top));
    let hunt = Hunt {
        search,
        top,
        matcher: search
            .pattern
            .as_deref()
            .map(|pattern| matcher(pattern, search))
            .transpose()?,
        glob: glob(line.as_deref())?,
        named: as_meant(&top.join(literal_start(line.as_deref().unwrap_or_default()))),
        rules: Mutex::default(),
        redactor: Redactor::of_spellings(search.secrets.clone()),
        wanted: search.offset.saturating_add(PAGE_MATCHES + 1),
        found: found.into(),
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let walk = WalkBuilder::new(top)
        .standard_filters(false)
        .threads(cores.min(MAX_THREADS))
        .build_parallel();
    walk.run(|| {
        let hunt = &hunt;
        let mut searcher = searcher(search);
        let mut buffer = vec![0; 8 << 10];
        // A folder that can't be read is hidden, or is not the user's.
        Box::new(move |entry| {
            entry.map_or(WalkState::Continue, |entry| {
                hunt.visit(&entry, &mut searcher, &mut buffer)
            })
        })
    });
    Ok(hunt.found.into_inner())
}

fn matcher(pattern: &str, search: &Search) -> Result<RegexMatcher> {
    RegexMatcherBuilder::new()
        .case_insensitive(search.ignore_case)
        .multi_line(true)
        .crlf(true)
        .build(pattern)
        .map_err(|error| {
            Code::InvalidArgument
                .because(format_args!(
                    "`pattern` is no regular expression for one line: {error}"
                ))
                .fix("there is no look-around and no \\n; to find ( [ or { as it is, put a backslash before it")
        })
}

fn as_ignore_line(glob: &str, top: &Path) -> String {
    let glob: String = glob.trim().nfc().collect();
    let top = format!("{}/", top.display());
    match glob.strip_prefix("./").or(glob.strip_prefix(&top)) {
        Some(inner) => format!("/{inner}"),
        // It would be a comment.
        None if glob.starts_with('#') => format!("\\{glob}"),
        None => glob,
    }
}

/// The names before the first that has a wildcard.
fn literal_start(line: &str) -> PathBuf {
    let is_literal = |name: &&str| !name.contains(['*', '?', '[', '{', '\\']) && *name != "..";
    let names = line.split('/').filter(|_| !line.starts_with('!'));
    names.take_while(is_literal).collect()
}

fn glob(line: Option<&str>) -> Result<Override> {
    let mut builder = OverrideBuilder::new(".");
    let mut build = || {
        let Some(line) = line else {
            return builder.build();
        };
        builder.add(line)?;
        // A plain name may be a folder's.
        if !line.contains(['*', '?', '!']) {
            let folder = line.trim_end_matches('/');
            let anywhere = if folder.contains('/') { "" } else { "**/" };
            builder.add(&format!("{anywhere}{folder}/**"))?;
        }
        builder.build()
    };
    build().map_err(|error| Code::InvalidArgument.because(format_args!("`glob`: {error}")))
}

fn searcher(search: &Search) -> Searcher {
    SearcherBuilder::new()
        .line_terminator(LineTerminator::crlf())
        .before_context(search.context)
        .after_context(search.context)
        .binary_detection(BinaryDetection::quit(0))
        .heap_limit(Some(MAX_LINE_BYTES))
        // The text is decoded before it is redacted.
        .bom_sniffing(false)
        .build()
}

impl Hunt<'_> {
    fn visit(&self, entry: &DirEntry, searcher: &mut Searcher, buffer: &mut [u8]) -> WalkState {
        let path = entry.path();
        let Some(kind) = entry.file_type() else {
            return WalkState::Continue;
        };
        if entry.depth() > 0
            && (entry.file_name() == ".git" || self.is_left_out(path, kind.is_dir()))
        {
            return WalkState::Skip;
        }
        if self.is_past_the_page(path) || !self.admit(path, kind.is_dir()) {
            return WalkState::Skip;
        }
        // A hidden file can't be opened, and so is not even named.
        let file = kind.is_file().then(|| open(path, OFlags::RDONLY));
        let Some(Ok(file)) = file else {
            return WalkState::Continue;
        };
        let Some(matcher) = &self.matcher else {
            self.keep(path, vec![Match::default()]);
            return WalkState::Continue;
        };
        let mut lines = Lines {
            matcher,
            wanted: self.wanted,
            found: Vec::new(),
            is_binary: false,
        };
        let searched = DecodeReaderBytesBuilder::new()
            .encoding(Some(encoding_rs::UTF_8))
            .bom_override(true)
            .build_with_buffer(file, buffer)
            .and_then(|text| {
                searcher.search_reader(
                    matcher,
                    RedactedLines::new(text, &self.redactor),
                    &mut lines,
                )
            });
        if let Err(error) = searched {
            self.found.lock().unfinished = Some(format!("{}: {error}", self.name(path)));
        }
        if lines.is_binary && entry.depth() == 0 {
            self.found.lock().unfinished = Some(format!(
                "{}: it has a NUL byte, so it counts as binary",
                self.name(path)
            ));
        }
        self.keep(path, lines.found);
        WalkState::Continue
    }

    /// Applies the ignore rules. A folder's own are kept for what is in it.
    fn admit(&self, path: &Path, is_folder: bool) -> bool {
        let around = || self.rules.lock().get(path.parent()?).cloned();
        let is_named = self.named.starts_with(path);
        if !is_folder {
            return is_named || around().is_some_and(|rules| !rules.skip_file(path));
        }
        let rules = match is_named {
            true => Some(Rules::in_named(path)),
            false => around().and_then(|rules| rules.inside(path)),
        };
        rules
            .map(|rules| self.rules.lock().insert(path.to_owned(), rules.into()))
            .is_some()
    }

    fn is_left_out(&self, path: &Path, is_folder: bool) -> bool {
        if self.glob.is_empty() {
            return false;
        }
        let inner = path
            .strip_prefix(self.top)
            .unwrap_or(path)
            .to_string_lossy();
        let inner: String = self.redactor.text(&inner).nfc().collect();
        self.glob.matched(inner, is_folder).is_ignore()
    }

    fn is_past_the_page(&self, path: &Path) -> bool {
        let matches = &self.found.lock().matches;
        matches.len() == self.wanted
            && matches
                .last_key_value()
                .is_some_and(|((last, _), _)| path > last)
    }

    fn keep(&self, path: &Path, matches: Vec<Match>) {
        for (place, mut one) in matches.into_iter().enumerate() {
            one.path = self.name(path);
            let kept = &mut self.found.lock().matches;
            kept.insert((path.to_owned(), place), one);
            if kept.len() > self.wanted {
                kept.pop_last();
            }
        }
    }

    /// As another tool takes it, for which `~` is the home folder.
    fn name(&self, path: &Path) -> String {
        let inner = path.strip_prefix(&self.search.base).ok();
        shown(
            inner
                .filter(|inner| !inner.starts_with("~"))
                .unwrap_or(path),
        )
    }
}

impl Found {
    fn page(self, offset: usize) -> Matches {
        let total = self.matches.len();
        let mut bytes = 0;
        let fits = |one: &Match| {
            bytes += one.path.len() + one.line.as_ref().map_or(0, |(_, text)| text.len());
            bytes <= PAGE_BYTES
        };
        let rest = self.matches.into_values().skip(offset);
        let matches: Vec<_> = rest.take(PAGE_MATCHES).take_while(fits).collect();
        Matches {
            truncated: offset.saturating_add(matches.len()) < total,
            matches,
            unfinished: self.unfinished,
        }
    }
}

impl Lines<'_> {
    /// Returns whether more are wanted.
    fn add(&mut self, number: Option<u64>, line: &[u8], is_context: bool) -> bool {
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        // Of a long line, the part around the match is shown.
        let hit = self
            .matcher
            .find(line)
            .ok()
            .flatten()
            .map_or(0, |hit| hit.start());
        let start = hit
            .saturating_sub(SHOWN_LINE_BYTES / 3)
            .min(line.len().saturating_sub(SHOWN_LINE_BYTES));
        let end = line.len().min(start + SHOWN_LINE_BYTES);
        let mut text = String::from_utf8_lossy(&line[start..end]).into_owned();
        if start > 0 {
            text = format!("…{}", text.trim_start_matches(char::REPLACEMENT_CHARACTER));
        }
        if end < line.len() {
            text = format!("{}…", text.trim_end_matches(char::REPLACEMENT_CHARACTER));
        }
        self.found.push(Match {
            path: String::new(),
            line: number.map(|number| (number, text)),
            is_context,
        });
        self.found.len() < self.wanted
    }
}

impl Sink for Lines<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, line: &SinkMatch<'_>) -> io::Result<bool> {
        Ok(self.add(line.line_number(), line.bytes(), false))
    }

    fn context(&mut self, _: &Searcher, line: &SinkContext<'_>) -> io::Result<bool> {
        Ok(self.add(line.line_number(), line.bytes(), true))
    }

    fn binary_data(&mut self, _: &Searcher, _: u64) -> io::Result<bool> {
        self.found.clear();
        self.is_binary = true;
        Ok(false)
    }
}
