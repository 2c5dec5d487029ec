//! cordon lets an MCP client run commands and coding agents on a Linux machine, each in a fresh sandbox.
//!
//! This library exists for the binary and offers no stable Rust API. Imports point down this list.

#[cfg(any(test, fuzzing))]
pub mod properties;

mod cli;

mod admin;
mod mcp;

mod broker;

mod agents;
mod fleet;
mod host;
mod review;

mod egress;
mod redact;
mod store;

mod sandbox;

mod fileops;
mod policy;

mod plan;
mod wire;

pub use cli::main;
