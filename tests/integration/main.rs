//! Black-box tests of the real binary on the real kernel. They need only a C compiler and git.
#![allow(clippy::unwrap_used)]

mod agents;
mod bounds;
mod caches;
mod confinement;
mod connect;
mod denials;
mod doctor;
mod drop_ins;
mod explain;
mod file_tools;
mod git;
mod hosts;
mod http;
mod install;
mod jobs;
mod lifetime;
mod limits;
mod logins;
mod network;
mod observe;
mod profiles;
mod publish;
mod remotes;
mod review;
mod review_faults;
mod run;
mod server;
mod soak;
mod spares;
mod stalls;
mod support;
mod terminal;
