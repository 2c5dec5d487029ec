//! Black-box tests of the real binary on the real kernel. They need only a C compiler and git.
#![allow(clippy::unwrap_used)]

mod agents;
mod caches;
mod confinement;
mod denials;
mod explain;
mod file_tools;
mod git;
mod http;
mod jobs;
mod lifetime;
mod limits;
mod logins;
mod network;
mod profiles;
mod publish;
mod remotes;
mod review;
mod review_faults;
mod run;
mod server;
mod support;
mod terminal;
