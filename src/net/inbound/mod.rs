//! The ports that lead to a run: a service's, and those that it publishes.

pub mod ports;
pub mod publish;
