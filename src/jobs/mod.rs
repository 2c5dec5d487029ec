//! The job table: a run that has a record, outlasts its call if need be, and can be read, waited
//! for and killed.
//!
//! A job is recorded before it is planned, and reaches a final state from every stage after that.

mod attachments;
mod capture;
mod early_denials;
mod following;
mod history;
mod input;
mod job;
mod keys;
mod line;
mod notifier;
mod screen;
mod slots;
mod streams;
mod table;
mod task;
mod terminal;

pub use attachments::Gesture;
pub use early_denials::report_denials;
pub use following::Awaited;
pub use history::{History, PAGE_JOBS, parse_signal};
pub use input::{Delivery, Input};
pub use job::{Extension, Job, NewJob};
pub use keys::Key;
pub use notifier::{Subject, notify_command};
#[cfg(any(test, fuzzing))]
pub use screen::Screen;
pub use slots::Slot;
pub use streams::{Arrival, Streams};
pub use table::Jobs;
pub use task::Task;
