//! From the operator's files to a [`Plan`](cordon_sandbox::plan::Plan): what one run may see and do.
//!
//! [`config::Settings::load`] reads the config and the profiles, and [`planner::plan`] turns a
//! profile and the state of the host into mounts. Nothing here is async, or opens a database.
//!
//! It exists for cordon, and offers no stable Rust API. Imports point down this list, from one
//! group to a later one.

#![forbid(unsafe_code)]
#![cfg_attr(test, allow(clippy::disallowed_methods))]

pub mod planner;

pub mod config;

pub mod git;
pub mod redact;
pub mod tls;

pub mod paths;

#[allow(clippy::disallowed_methods)]
pub mod host;

pub mod api;
