//! How the processes that share a state reach each other.

pub mod control;
pub mod drain;
