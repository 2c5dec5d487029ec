//! What the tools that observe the machine answer.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::text::{KEYWORD, PAGE};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ProcessList {
    pub processes: Vec<Process>,
    pub truncated: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Process {
    pub pid: u32,
    pub ppid: u32,
    pub user: String,
    /// As ps has it: R is running, S sleeping, Z a zombie.
    pub state: String,
    pub elapsed_s: u64,
    pub cpu_s: u64,
    pub memory_bytes: u64,
    pub command: String,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Unit {
    pub name: String,
    pub description: String,
    /// Such as loaded or masked.
    #[schemars(extend("format" = KEYWORD))]
    pub load_state: String,
    /// Such as active, inactive or failed.
    #[schemars(extend("format" = KEYWORD))]
    pub active_state: String,
    /// Such as running or exited.
    #[schemars(extend("format" = KEYWORD))]
    pub sub_state: String,
    /// Such as enabled or disabled.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("format" = KEYWORD))]
    pub unit_file_state: Option<String>,
    /// When active_state last changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<String>,
    /// How its last run went, such as success or exit-code.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("format" = KEYWORD))]
    pub result: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub main_pid: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restarts: Option<u64>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Log {
    #[schemars(extend("format" = PAGE))]
    pub content: String,
    pub returned_lines: usize,
    /// True if the lines were too long for a page of 256 KiB, so that there are fewer.
    pub truncated: bool,
    /// What may be missing, and why.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}
