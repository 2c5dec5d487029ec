//! What a sandbox may reach, and with which secret.

pub mod credentials;
pub mod gate;
pub mod health;
pub mod names;
pub mod questions;
