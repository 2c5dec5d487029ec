//! How the processes that share a state reach each other.

mod attach;
pub mod control;
pub mod drain;
