//! The one way to start and watch a sandbox.
//!
//! ```text
//! RunSpec ── plan ──> PlannedRun ── prepare ──> Prepared ── start ──> Running ── supervise ──> Outcome
//!  what is wanted      frozen                    leases, sockets,                 time-out, signals,
//!                                                a warm sandbox                   limits
//! ```
//!
//! `exec`, agents, file tools, git helpers, `cordon run`, logins and `doctor` differ only in their
//! [`RunSpec`]. A [`Supervisor`] is in charge from the first step on, so a run can be ended at any
//! of them.

mod build;
mod conclude;
mod disk;
mod excerpt;
mod git_copies;
mod pool;
mod prepare;
mod safeguards;
mod spec;
mod stdio;
mod supervise;

pub use conclude::Outcome;
pub use excerpt::{Excerpt, read_chunk};
pub use prepare::{Runner, Running};
pub use spec::{PlannedRun, ProgramSpec, RunSpec, SharedMount, Work};
pub use stdio::{CommandOutput, Pipes, ShortRun};
pub use supervise::{Controller, Event, Failure, Stop, Supervisor};
