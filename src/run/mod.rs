//! The one way to start and watch a sandbox.
//!
//! ```text
//! RunSpec ── plan ──> PlannedRun ── start ──> Running ── supervise ──> Outcome
//!  what is wanted      frozen                  a sandbox, with its time-out, signals and limits
//! ```
//!
//! `exec`, agents, file tools, git helpers, `cordon run`, logins and `doctor` differ only in their
//! [`RunSpec`]. A [`Supervisor`] is in charge from the first step on, so a run can be ended at any
//! of them.

mod build;
mod cache_bound;
mod conclude;
mod disk;
mod excerpt;
mod git_copies;
mod pool;
mod runner;
mod running;
mod safeguards;
mod shared_view;
mod spec;
mod stdio;
mod supervise;

pub use conclude::Outcome;
pub use excerpt::{Excerpt, read_chunk};
pub use runner::Runner;
pub use running::Running;
pub use shared_view::SharedView;
pub use spec::{PlannedRun, ProgramSpec, RunSpec, Work};
pub use stdio::{CommandOutput, Pipes, ShortRun};
pub use supervise::{Controller, Event, Failure, Stop, Supervisor};
