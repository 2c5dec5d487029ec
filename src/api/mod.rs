//! Plain data that leaves cordon. MCP results and `--json` output are these same types.

mod audit;
mod cursor;
mod error;
pub mod files;
pub mod host;
mod id;
mod job;
pub mod json;
pub mod name;
mod review;
mod run;
pub mod text;
mod time;
mod units;

pub use audit::{AuditDetail, AuditRecord};
pub use cursor::Cursor;
pub use error::{Cause, Code, Context, Error, Result};
pub use id::{JobId, RequestId};
pub use job::*;
pub use name::Name;
pub use review::*;
pub use run::*;
pub use time::Timestamp;
pub use units::{ByteSize, Span, parse_scalar};
