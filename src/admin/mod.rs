//! Getting a machine ready to serve.

mod certificates;
mod setup;

pub use setup::{Prepared, Setup};
