//! What cordon itself writes to standard output and standard error.

pub mod diff;
pub mod log;
pub mod print;
