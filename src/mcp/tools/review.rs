//! The tools that deal with what a review run changed.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Effect, Tool};
use crate::broker::Call;
use crate::policy::AccessLevel;
use crate::wire::{Changes, DiffPage, JobId, Result};

/// Shows what review runs changed on their view, as a unified diff, 32 KiB a call. The first page lists the changes.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Diff {
    /// Any job that worked on the view.
    job_id: JobId,
    /// Only this file or folder, relative to the workspace. Files that git ignores show only when named.
    path: Option<String>,
    /// In bytes. Pass the last page's next_offset to go on.
    offset: Option<u64>,
}

impl Tool for Diff {
    type Output = DiffPage;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<DiffPage> {
        call.diff(self.job_id, self.path.as_deref(), self.offset.unwrap_or(0)).await
    }
}

/// Copies a view's changes into the real workspace, wholly or not at all. job_undo takes that back.
///
/// If one of the paths has changed on the host since the run began, the error is conflict and nothing changes.
/// Commits that were made inside arrive as the git ref in ref, and no branch moves.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Apply {
    /// Any job that worked on the view.
    job_id: JobId,
    /// Only these files or folders, relative to the workspace. Default: all but what git ignores.
    paths: Option<Vec<String>>,
}

impl Tool for Apply {
    type Output = Changes;
    const LEVEL: AccessLevel = AccessLevel::Exec;
    const EFFECT: Effect = Effect::Changes;

    async fn act(self, call: &mut Call) -> Result<Changes> {
        call.apply(self.job_id, self.paths).await
    }
}

/// Restores what job_apply replaced. If one of those paths has changed since, nothing changes.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Undo {
    /// Any job that worked on the view.
    job_id: JobId,
}

impl Tool for Undo {
    type Output = Changes;
    const LEVEL: AccessLevel = AccessLevel::Exec;
    const EFFECT: Effect = Effect::Changes;

    async fn act(self, call: &mut Call) -> Result<Changes> {
        call.undo(self.job_id).await
    }
}

/// Drops a view, and those of its changes that are not applied, for good. Until then they are kept.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Discard {
    /// Any job that worked on the view.
    job_id: JobId,
}

impl Tool for Discard {
    type Output = Changes;
    const IS_WAY_OUT: bool = true;
    const LEVEL: AccessLevel = AccessLevel::Exec;
    const EFFECT: Effect = Effect::Changes;

    async fn act(self, call: &mut Call) -> Result<Changes> {
        call.discard(self.job_id).await
    }
}
