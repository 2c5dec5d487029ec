//! The ways out: the HTTP proxy, plain TCP, and what is refused.

pub mod divert;
pub mod fetch;
pub mod proxy;
mod records;
pub mod refusals;
