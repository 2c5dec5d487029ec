//! The job table: a run that has a record, outlasts its call if need be, and can be read, waited
//! for and killed.
//!
//! A job is recorded before it is planned, and reaches a final state from every stage after that.

mod capture;
mod early_denials;
mod history;
mod job;
mod slots;
mod table;
mod task;

pub use early_denials::report_denials;
pub use history::{History, parse_signal};
pub use job::{Extension, Job, NewJob};
pub use table::Jobs;
pub use task::Task;
