//! The tables of the database, and the thread that writes them.

pub mod audit;
pub mod checkpoints;
pub mod jobs;
pub mod oauth;
pub mod schema;
mod search;
pub mod sign_ins;
mod spending;
pub mod tokens;
pub mod writer;
