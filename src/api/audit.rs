//! The audit record of one call.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::text::KEYWORD;
use super::{JobId, Timestamp};

#[derive(Debug, Serialize, JsonSchema)]
pub struct AuditRecord {
    pub id: i64,
    pub time: Timestamp,
    #[schemars(extend("format" = KEYWORD))]
    pub client: String,
    #[schemars(extend("format" = KEYWORD))]
    pub tool: String,
    /// Redacted, and cut short where long.
    pub arguments: serde_json::Value,
    #[serde(flatten)]
    pub detail: AuditDetail,
}

/// What becomes known as the call goes on.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AuditDetail {
    /// `running`, `ok`, `asked`, the final state of the call's job, or an error code.
    #[schemars(extend("format" = KEYWORD))]
    pub outcome: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("format" = KEYWORD))]
    pub profile: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job_id: Option<JobId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hosts_reached: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hosts_refused: Vec<String>,
}

impl AuditDetail {
    const RUNNING: &str = "running";

    /// That of a call which has just been recorded.
    pub fn running() -> Self {
        Self::with_outcome(Self::RUNNING)
    }

    pub fn with_outcome(outcome: &str) -> Self {
        Self {
            outcome: outcome.into(),
            ..Self::default()
        }
    }

    pub fn is_running(&self) -> bool {
        self.outcome == Self::RUNNING
    }
}
