//! cordon lets an MCP client run commands and coding agents on a Linux machine, each in a fresh
//! sandbox.
//!
//! This library exists for the binary and offers no stable Rust API. `docs/architecture.md` says
//! what each module is for. Imports point down this list, from one group to a later one.

#![forbid(unsafe_code)]

#[cfg(any(test, fuzzing))]
pub mod properties;

mod cli;

mod admin;

mod server;

mod console;
mod mcp;

mod operator;

mod tools;

mod mcp_servers;

mod broker;

mod agents;
mod fleet;
mod review;
mod system;

mod jobs;

mod packages;

mod run;

mod workspace;

mod net;

mod signing;

mod store;

mod sandbox;

mod fileops;

mod attributes;
mod blocking;

mod api;

pub use cli::main;
