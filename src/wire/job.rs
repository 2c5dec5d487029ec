//! Jobs: their names, and how they are listed.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::text::{KEYWORD, PAGE};

/// `j-` and eight hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(into = "String", try_from = "String")]
#[schemars(extend("format" = KEYWORD))]
pub struct JobId(#[schemars(with = "String")] pub u32);

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "j-{:08x}", self.0)
    }
}

impl FromStr for JobId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        lower
            .strip_prefix("j-")
            .filter(|digits| digits.len() == 8)
            .and_then(|digits| u32::from_str_radix(digits, 16).ok())
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a job id; they look like j-3fa91c07"))
    }
}

impl TryFrom<String> for JobId {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<JobId> for String {
    fn from(id: JobId) -> Self {
        id.to_string()
    }
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct JobSummary {
    pub job_id: JobId,
    pub state: super::State,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    #[schemars(extend("format" = KEYWORD))]
    pub client: String,
    #[schemars(extend("format" = KEYWORD))]
    pub tool: String,
    /// The start of the command or prompt.
    pub command: String,
    pub cwd: String,
    pub started: super::Timestamp,
    pub duration_ms: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub review: Option<super::Review>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct JobList {
    /// Newest first.
    pub jobs: Vec<JobSummary>,
    /// Whether older ones follow. Ask again with a higher offset.
    pub truncated: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    #[default]
    Stdout,
    Stderr,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct OutputPage {
    #[schemars(extend("format" = PAGE))]
    pub content: String,
    /// The offset of the next page.
    pub next_offset: u64,
    /// How many bytes the stream has had so far.
    pub size: u64,
    /// Whether more follows this page already.
    pub truncated: bool,
    /// Bytes just before this page that were dropped to stay within the output limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skipped_bytes: Option<u64>,
}
