//! The requests to which cordon adds a secret that the sandbox never holds.

pub mod budget;
pub mod endpoint;
pub mod git;
pub mod intercept;
pub mod mask;
mod onward;
pub mod providers;
pub mod relay;
pub mod signatures;
pub mod subscription;
pub mod upstream;
pub mod usage;
