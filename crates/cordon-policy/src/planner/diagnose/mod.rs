//! Explains what a plan allows, and why it has denied something.

pub mod denials;
pub mod explain;
mod facilities;
pub mod hints;
mod packages;
