//! The file operations that init can run, and what they answer.

use std::path::{Path, PathBuf};

use cordon_sandbox::any_path;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Debug, Serialize, Deserialize)]
pub struct FileOp {
    /// Absolute, with every link already resolved. A link met on the way is an error.
    #[serde(with = "any_path")]
    pub path: PathBuf,
    pub action: FileAction,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FileAction {
    /// Answers with a [`Page`].
    Read(Reading),
    /// Answers with [`Matches`].
    Search(Search),
    /// Writes the file to the data channel, and answers with nothing.
    Send,
    /// Replaces the file with what comes on the data channel, and answers with nothing. That is
    /// pieces, each after its length as a big-endian `u32`. Only an empty one completes the file.
    Receive,
    /// Answers with the whole of a file that is small enough to edit.
    Load,
    /// Answers with the last bytes of a file: a page, and a margin before it.
    Tail,
    /// Answers with a [`ProcessList`](super::host::ProcessList) of the `/proc` at the path, without
    /// user names.
    Processes { broker: u32 },
    /// Answers with a [`Listing`].
    List { offset: usize },
    /// Answers with an [`Entry`].
    Stat,
    /// Answers with nothing.
    Write {
        content: Vec<u8>,
        /// Whether the caller gave it as text, and not as exact bytes.
        is_text: bool,
        mode: WriteMode,
        permissions: Option<u32>,
    },
    /// Answers with the number of replacements.
    Edit { old: String, new: String, all: bool },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Reading {
    pub part: Part,
    pub max_bytes: usize,
    /// Whether the page is turned into UTF-8. Offsets and sizes are still the file's.
    pub as_text: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Part {
    Lines { offset: u64, limit: u64 },
    Bytes { offset: u64 },
}

#[derive(Serialize, Deserialize)]
pub struct Search {
    /// Without one, the files themselves are the matches.
    pub pattern: Option<String>,
    pub glob: Option<String>,
    pub ignore_case: bool,
    pub context: usize,
    pub offset: usize,
    /// Paths beneath this folder are given relative to it.
    #[serde(with = "any_path")]
    pub base: PathBuf,
    /// Further folders to search.
    pub also: Vec<std::ffi::OsString>,
    /// What to redact before matching. Otherwise a pattern could be used to guess a secret.
    pub secrets: Vec<Vec<u8>>,
}

impl std::fmt::Debug for Search {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Search").finish_non_exhaustive()
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Matches {
    pub matches: Vec<Match>,
    pub truncated: bool,
    /// One of the files that could not be read to their end.
    pub unfinished: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Match {
    pub path: String,
    /// Its number and its text.
    pub line: Option<(u64, String)>,
    /// It does not match, but is near a line that does.
    pub is_context: bool,
}

impl FileOp {
    pub fn new(path: &Path, action: FileAction) -> Self {
        let path = path.to_owned();
        Self { path, action }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WriteMode {
    #[default]
    Overwrite,
    Append,
}

/// Some lines of a file, with the bytes around them: a secret can start or end beyond the page.
#[derive(Debug, Serialize, Deserialize)]
pub struct Page {
    pub window: Vec<u8>,
    /// Where the lines lie in `window`.
    pub lines: std::ops::Range<usize>,
    pub returned_lines: u64,
    pub total_lines: Option<u64>,
    pub size: u64,
    /// The offset of the byte after the page.
    pub end: u64,
    pub truncated: bool,
    /// The page is the start of one long line.
    pub line_cut: bool,
    /// The media type, if the page is a whole image.
    pub image: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Listing {
    pub entries: Vec<Entry>,
    /// How many entries this page holds.
    pub count: usize,
    /// Whether more follow. Ask again with offset + count.
    pub truncated: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Entry {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: EntryKind,
    pub size: u64,
    /// Permission bits in octal, such as 0644.
    #[schemars(extend("format" = super::text::KEYWORD))]
    pub mode: String,
    /// Seconds since 1970.
    #[schemars(with = "i64")]
    pub mtime: FileTime,
}

/// Clients get the whole seconds. The binary form, between cordon's own processes, is exact.
#[derive(Clone, Copy, Debug)]
pub struct FileTime {
    pub seconds: i64,
    pub nanoseconds: u32,
}

impl FileTime {
    pub fn as_f64(self) -> f64 {
        self.seconds as f64 + f64::from(self.nanoseconds) * 1e-9
    }
}

impl Serialize for FileTime {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            self.seconds.serialize(serializer)
        } else {
            (self.seconds, self.nanoseconds).serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for FileTime {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (seconds, nanoseconds) = if deserializer.is_human_readable() {
            (i64::deserialize(deserializer)?, 0)
        } else {
            Deserialize::deserialize(deserializer)?
        };
        Ok(Self {
            seconds,
            nanoseconds,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EntryKind {
    File,
    Dir,
    Symlink,
    Other,
}
