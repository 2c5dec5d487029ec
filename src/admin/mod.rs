//! Getting a machine ready to serve.

mod allow;
mod certificates;
mod edit;
mod setup;

pub use allow::allow;
pub use setup::{Prepared, Setup};
