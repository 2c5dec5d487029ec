//! Plain data that leaves cordon. MCP results and `--json` output are these same types.

mod audit;
mod cursor;
pub mod files;
pub mod host;
mod id;
mod job;
pub mod json;
mod prefix;
mod redacted;
mod review;
mod run;
mod time;

pub use audit::{AuditDetail, AuditRecord};
pub use cordon_policy::api::name::Name;
pub use cordon_policy::api::*;
pub use cursor::Cursor;
pub use id::{CheckpointId, JobId, RequestId};
pub use job::*;
pub use prefix::Prefix;
pub use redacted::Redacted;
pub use review::*;
pub use run::*;
pub use time::Timestamp;
