//! Getting a machine and its clients ready, and checking that they are.

mod allow;
mod certificates;
mod clients;
pub mod doctor;
mod edit;
mod setup;

pub use allow::allow;
pub use clients::{Client, Way};
pub use setup::{Prepared, Setup};
