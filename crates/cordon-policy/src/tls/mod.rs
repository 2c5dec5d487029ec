//! Certificates: whom cordon trusts, and the authority that it is to its runs.

mod authority;
mod parameters;
mod trust;

pub use authority::Authority;
pub use parameters::{authority_parameters, server_parameters};
pub use trust::Trust;
