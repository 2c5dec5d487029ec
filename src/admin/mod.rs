//! Getting a machine and its clients ready, and checking that they are.

mod certificates;
mod clients;
pub mod doctor;
pub mod search_path;
mod selftest;
mod setup;

pub use clients::needed_variables;
pub use clients::{Client, ClientTransport};
pub use setup::{Prepared, Setup};
