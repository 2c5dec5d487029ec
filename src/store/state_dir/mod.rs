//! The plain files beside the database.

pub mod files;
pub mod holds;
pub mod logins;
pub mod notices;
pub mod output;
pub mod retention_limits;
pub mod staging;
