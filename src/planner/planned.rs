//! A finished plan, with what the planner has learnt on the way and the supervisor needs to know.

use std::path::PathBuf;
use std::sync::Arc;

use super::guards::Guards;
use super::hidden_in_git::TrackedHidden;
use crate::plan::Plan;
#[derive(Clone)]
pub struct Planned {
    pub plan: Arc<Plan>,
    /// The run's `$HOME`.
    pub home: PathBuf,
    pub guards: Guards,
    pub tracked_hidden: Vec<TrackedHidden>,
    /// What the caller should know of the plan.
    pub notes: Vec<String>,
}
