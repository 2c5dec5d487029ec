//! Jobs and their output, as they are listed.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::JobId;
use super::text::{KEYWORD, PAGE};

#[derive(Debug, Serialize, JsonSchema)]
pub struct JobSummary {
    pub job_id: JobId,
    pub state: super::State,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("format" = KEYWORD))]
    pub signal: Option<String>,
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
    /// In and out, of an agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<u64>,
    /// What it waits for the operator to allow.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub requests: Vec<super::HostRequest>,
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
