//! What a run changed, and what became of it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::text::{PAGE, printable};
use super::{CheckpointId, JobId, Timestamp};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Review {
    #[default]
    Pending,
    Clean,
    Applied,
    Discarded,
    Undone,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Change {
    /// Relative to the workspace. A folder ends in a slash.
    pub path: String,
    pub kind: ChangeKind,
    /// The deleted file that this added one was moved from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// Whether a program on the host may run or obey this file without being asked. Read it before
    /// you apply it.
    pub runs_on_host: bool,
    /// True if what the run started from is not known, so that it can't be applied.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub conflict: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Changes {
    pub review: Review,
    pub changes: Vec<Change>,
    /// How many changes the list leaves out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub more_changes: Option<usize>,
    /// How many changed files git ignores. They are applied only when named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ignored_changes: Option<usize>,
    /// The ignored files and folders that hold those changes, 20 at most.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ignored_paths: Vec<String>,
    /// The files in which the host's changes and the view's have been merged.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub merged: Vec<String>,
    /// Where the commits that were made inside now are.
    #[serde(rename = "ref", skip_serializing_if = "Option::is_none")]
    pub reference: Option<String>,
    /// The workspace as it was before this undo. The operator can restore it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<CheckpointId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl Review {
    /// The state of two projects' views together.
    pub fn and(self, other: Self) -> Self {
        let order = [Self::Discarded, Self::Pending, Self::Undone, Self::Applied];
        let first = order.into_iter().find(|it| [self, other].contains(it));
        first.unwrap_or(Self::Clean)
    }
}

impl Changes {
    pub fn none() -> Self {
        Self {
            review: Review::Clean,
            ..Self::default()
        }
    }

    /// A line on the ignored files, if there are any.
    pub fn not_applied(&self) -> Option<String> {
        not_applied(self.ignored_changes, &self.ignored_paths)
    }
}

pub fn not_applied(ignored: Option<usize>, paths: &[String]) -> Option<String> {
    let files = if ignored? == 1 {
        "1 file".into()
    } else {
        format!("{} files", ignored?)
    };
    let paths = printable(&paths.join(", "), false);
    Some(format!(
        "not applied: {files} that git ignores; to have them, name: {paths}"
    ))
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct DiffPage {
    #[serde(flatten)]
    pub changes: Changes,
    #[schemars(extend("format" = PAGE))]
    pub diff: String,
    /// True if a secret has been replaced in this page, which is then no patch to apply.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub redacted: bool,
    /// The offset of the next page. Absent on the last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_offset: Option<u64>,
}

#[derive(Serialize)]
pub struct CheckpointSummary {
    pub id: CheckpointId,
    pub time: Timestamp,
    /// `None` for one that was taken before a file tool, an undo or a restore.
    pub job_id: Option<JobId>,
    /// The number of the agent's request to its model. 0 is before the job.
    pub step: u32,
    /// The job's command or prompt, or what else it was taken before.
    pub before: String,
    pub workspace: String,
}
