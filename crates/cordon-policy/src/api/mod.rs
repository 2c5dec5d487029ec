//! The plain data that both the planner and its callers hand to users: errors, denials, names and
//! units.

mod denial;
mod error;
pub mod name;
pub mod text;
mod units;

pub use denial::{Denial, DenialKind};
pub use error::{Cause, Code, Context, Error, Result};
pub use units::{ByteSize, Span, parse_scalar};
