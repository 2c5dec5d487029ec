//! Each subcommand has a file that parses, calls and prints.

pub mod agent;
pub mod allow;
mod attach;
pub mod audit;
pub mod cache;
pub mod checkpoint;
pub mod connect;
pub mod console;
pub mod doctor;
pub mod drain;
pub mod explain;
pub mod install;
pub mod job;
pub mod login;
pub mod manuals;
pub mod pkg;
pub mod profile;
pub mod request;
pub mod review;
pub mod run;
pub mod serve;
pub mod setup;
pub mod token;
pub mod uninstall;
