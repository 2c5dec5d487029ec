//! Getting a machine and its clients ready, and checking that they are.

mod allow;
mod certificates;
mod clients;
pub mod doctor;
mod edit;
pub mod requests;
pub mod search_path;
mod selftest;
mod setup;

pub use allow::allow;
pub use clients::needed_variables;
pub use clients::{Client, ClientTransport};
pub use setup::{Prepared, Setup};
